"""Puts a worker's watch over the whole model together, or records why there is none."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from vllm_toy.errors import ToyError
from vllm_toy.integration.checkpoint_watch import checkpoint_change
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.model_map import follow_logits
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.verify_calls import has_new_weights
from vllm_toy.log import logger
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.refusal import NoReference, OwnError
from vllm_toy.settings import Settings
from vllm_toy.shadow.model.child import ReferenceProcess
from vllm_toy.shadow.model.courier import Sender
from vllm_toy.shadow.model.ledger import LiveResults
from vllm_toy.shadow.model.picking import SAMPLED_TOKENS, TokenSelector
from vllm_toy.shadow.model.ranks import RankExchange
from vllm_toy.shadow.model.survey import ModelDiscovery, why_not
from vllm_toy.shadow.model.taps import SampleSink
from vllm_toy.shadow.model.watch import Equipment, FollowerCheck, LeaderCheck, ModelCheck, PassSize
from vllm_toy.shadow.survey import Discovery
from vllm_toy.shadow.tap import Context
from vllm_toy.trace.parts import Method

_READY_SECONDS = 90.0
# Along a path a small fault shows only across tokens, which are also cheaper to copy.
_PACES = {Method.BY_PART: PassSize(SAMPLED_TOKENS, 4), Method.BY_PATH: PassSize(32, 16)}
_TOKENS_PER_STEP = 256
_BYTES_PER_STEP = 2**27
_COPIES_PER_LAYER = 14


def is_first_rank() -> bool:
    return get_tensor_model_parallel_rank() == 0 and get_pp_group().is_first_rank


class ModelCheckBuilder:
    """Make it before the model loads, so that the reference's process starts meanwhile."""

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker = worker
        self._settings = settings
        self._child: ReferenceProcess | None = None
        self._found: ModelDiscovery | None = None
        self._reason = why_not(worker.vllm_config, settings)
        self._start_error: OSError | None = None
        if self._reason is None and is_first_rank():
            try:
                self._child = ReferenceProcess(settings.shadow_max_memory)
            except OSError as error:
                self._start_error = OSError(f"its reference's process cannot start: {error}")

    def survey(self, survey: Discovery, runner: Runner | None) -> bool:
        """Return whether the whole model can be checked."""
        if runner is None:
            self._reason = self._reason or "this model runner's layout of a step is unknown"
        try:
            if self._reason is None:
                self._found = ModelDiscovery.of(self._worker, survey)
        except ToyError as error:
            self._reason = str(error)
        return self._found is not None

    def watch(
        self, runner: Runner | None, context: Context, is_paused: Callable[[], bool]
    ) -> ModelCheck | None:
        try:
            if self._found is None or runner is None:
                raise NoReference(self._reason)
            if self._start_error is not None:
                if (meeting := self._meeting()) is not None:
                    meeting.end()
                raise self._start_error
            return self._watch(self._found, runner, context, is_paused)
        except (ToyError, OSError) as error:
            if self._child is not None:
                self._child.stop()
            if is_first_rank():
                self._give_up(context, error)
            return None

    def _give_up(self, context: Context, error: Exception) -> None:
        method = self._found.method if self._found else None
        change = checkpoint_change(self._worker) if method else None
        is_lost = change is not None or isinstance(error, OSError | OwnError)
        LiveResults(context.checker, self._worker.rank, method).give_up(
            change or str(error), is_lost
        )

    def _watch(
        self, found: ModelDiscovery, runner: Runner, context: Context, is_paused: Callable[[], bool]
    ) -> ModelCheck:
        worker = self._worker
        setup = found.setup(worker, self._settings)
        meeting = self._meeting()
        keeps_all = self._settings.shadow_budget == "all"
        taps = SampleSink(runner, context, found.kernels, found.modules, keeps_all)
        config = worker.vllm_config
        picker = TokenSelector(
            config.model_config.uses_mrope, _max_tokens(config), self._settings.shadow_parity
        )
        device: torch.device = next(worker.get_model().parameters()).device
        equipment = Equipment(
            taps, picker, context, device, meeting, lambda: has_new_weights(worker)
        )
        if self._child is None:
            assert meeting is not None
            return FollowerCheck(equipment, meeting)

        follow_logits(worker.model_runner, taps.on_logits)
        ledger = LiveResults(
            context.checker, worker.rank, found.method, found.notes, allowed_noise(setup.formats)
        )
        courier = Sender(
            self._child,
            setup,
            ledger,
            context,
            meeting,
            is_paused,
            lambda: checkpoint_change(worker),
        )
        if not courier.wait_until_ready(_READY_SECONDS):
            logger.info("Shadow mode's reference is not ready yet, and serving does not wait.")
        if not courier.has_ended:
            how = "part by part" if found.method == Method.BY_PART else "along a token's path"
            logger.info(
                "Shadow mode checks the whole model %s, in process %d.", how, courier.child.pid
            )
        depths = {tap.layer.index for tap in found.kernels}
        return LeaderCheck(equipment, courier, ledger, _PACES[found.method], depths)

    def _meeting(self) -> RankExchange | None:
        config = self._worker.vllm_config
        parallel = config.parallel_config
        size = parallel.tensor_parallel_size
        if size == 1:
            return None
        name = f"vllm-toy-ranks-{config.instance_id}-{parallel.data_parallel_rank}"
        folder = Path(tempfile.gettempdir(), name)
        kv_copies = max(1, size // config.model_config.get_total_num_kv_heads())
        return RankExchange(folder, get_tensor_model_parallel_rank(), size, kv_copies)


def _max_tokens(config: VllmConfig) -> int:
    model = config.model_config
    num_layers = model.get_num_layers(config.parallel_config)
    width = _COPIES_PER_LAYER * num_layers * model.get_hidden_size() + model.get_vocab_size()
    fitting = _BYTES_PER_STEP // (width * model.dtype.itemsize)
    return max(SAMPLED_TOKENS, min(_TOKENS_PER_STEP, fitting))
