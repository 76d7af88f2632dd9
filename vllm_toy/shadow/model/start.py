"""Puts a worker's watch over the whole model together, or records why there is none."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from vllm_toy.errors import ToyError
from vllm_toy.integration import coverage
from vllm_toy.integration import taps as model_map
from vllm_toy.integration.checkpoint import (
    checkpoint_change,
    formats_of,
    source_of,
    why_no_reference,
)
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.taps import follow_logits
from vllm_toy.integration.verify_calls import describe, has_new_weights
from vllm_toy.log import logger
from vllm_toy.reference.layout import EngineModules
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import NoReference, OwnError
from vllm_toy.settings import Settings
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.discovery import Discovery
from vllm_toy.shadow.model.check import Equipment, FollowerCheck, LeaderCheck, ModelCheck, PassSize
from vllm_toy.shadow.model.messages import ReferenceSetup
from vllm_toy.shadow.model.ranks import RankExchange
from vllm_toy.shadow.model.results import LiveResults
from vllm_toy.shadow.model.sample import SampleSink
from vllm_toy.shadow.model.selection import SAMPLED_TOKENS, TokenSelector
from vllm_toy.shadow.model.sender import ReferenceProcess, Sender
from vllm_toy.trace.parts import Method

_NO_PATH = (
    "compilation hides the modules, and a token's path needs plain attention in every layer; "
    "--enforce-eager lets it be checked part by part"
)
_TOWER = (
    "Of the vision tower only attention is checked. Its other parts and the projector are not "
    "checked or counted, and an image's tokens are left out."
)
_DRAFTS = "Logits are left out in steps with draft tokens."


def why_not(config: VllmConfig, settings: Settings) -> str | None:
    """What the configuration alone rules out."""
    if not settings.shadow_model:
        return "--no-toy-shadow-model turns the check of the whole model off"
    reasons = {
        "pipeline parallelism splits the layers": config.parallel_config.pipeline_parallel_size > 1,
        "its ranks are on several machines": config.parallel_config.nnodes_within_dp > 1,
        "some layers skip tokens": config.cache_config.kv_sharing_fast_prefill,
    }
    found = next((reason for reason, applies in reasons.items() if applies), None)
    found = found or why_no_reference(config, has_new_weights=False)
    unchecked = coverage.why_decoder_unchecked(config)
    return found or (None if unchecked == coverage.STATE_SPACE else unchecked)


@dataclass(frozen=True)
class ModelDiscovery:
    method: Method
    kernels: list[DecoderTap]
    modules: dict[str, nn.Module]
    engine: EngineModules
    notes: tuple[str, ...]

    @classmethod
    def of(cls, worker: Worker, survey: Discovery) -> "ModelDiscovery":
        config = worker.vllm_config
        layers = [layer for layer in survey.layers if layer.kind == "decoder"]
        per_depth = Counter(tap.layer.index for tap in survey.decoder)
        plain = [tap for tap in survey.decoder if type(tap) is DecoderTap]
        kernels = [tap for tap in plain if per_depth[tap.layer.index] == 1]
        notes = {_TOWER: len(layers) < len(survey.layers), _DRAFTS: config.speculative_config}
        applying = tuple(note for note, applies in notes.items() if applies)
        if not calls_every_module(config):
            depths = {tap.layer.index for tap in kernels}
            if not kernels or depths != {layer.index for layer in layers}:
                raise NoReference(_NO_PATH)
            return cls(Method.BY_PATH, kernels, {}, EngineModules("", [], set(), []), applying)

        modules, engine = model_map.text_parts(worker.get_model(), config)
        return cls(Method.BY_PART, kernels, modules, engine, applying)

    def setup(self, worker: Worker, settings: Settings) -> ReferenceSetup:
        config = worker.vllm_config
        try:
            source = source_of(config.model_config, config.load_config.download_dir)
        except ToyError as error:
            raise NoReference(str(error)) from None
        # What attention does with its cache is the device's, and checked elsewhere.
        formats = dataclasses.replace(formats_of(config, describe(worker)), kv_cache=None)
        scales = {tap.layer.index: tap.formula.built.scale or 1.0 for tap in self.kernels}
        return ReferenceSetup(source, formats, self.engine, scales, settings.shadow_max_memory)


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
