"""Decides whether and how an engine's whole model can be checked, and builds that check."""

import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from vllm_toy.errors import ToyError
from vllm_toy.integration import coverage
from vllm_toy.integration.attention import kv_head_copies
from vllm_toy.integration.checkpoint import formats_of, source_of, why_no_reference
from vllm_toy.integration.checkpoint_watch import checkpoint_change
from vllm_toy.integration.coverage import first_reason
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.taps import EngineLayout, ModuleTap
from vllm_toy.integration.towers import vision_config_in
from vllm_toy.integration.verify_calls import describe
from vllm_toy.log import logger
from vllm_toy.reference.layout import EngineModules
from vllm_toy.reference.noise import allowed_noise
from vllm_toy.reference.source import NoReference, OwnError, Source
from vllm_toy.settings import Settings
from vllm_toy.shadow.context import Context
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.discovery import Discovery
from vllm_toy.shadow.model.check import FollowerCheck, LeaderCheck, ModelCheck, PassSize
from vllm_toy.shadow.model.launcher import ReferenceProcess, take_started
from vllm_toy.shadow.model.messages import ReferenceSetup
from vllm_toy.shadow.model.ranks import RankExchange
from vllm_toy.shadow.model.results import LiveResults
from vllm_toy.shadow.model.sample import SampleSink
from vllm_toy.shadow.model.selection import SAMPLED_TOKENS, TokenSelector
from vllm_toy.shadow.model.sender import Sender
from vllm_toy.trace.parts import Method

_NO_PATH = (
    "compilation hides the modules, and a token's path needs plain attention in every layer; "
    "--enforce-eager lets it be checked part by part"
)
_TOWER = (
    "Of the vision tower only attention is checked. Its other parts and the projector are not "
    "checked or counted, and an image's tokens are left out."
)
_ENCODERS = (
    "Of the model's encoders only attention is checked. Their other parts and the projector are "
    "not checked or counted, and the tokens that they supply are left out."
)
_DRAFTS = "Logits are left out in steps with draft tokens."
_READY_SECONDS = 90.0
# Along a path a small fault shows only across tokens, which are also cheaper to copy.
_PASS_SIZES = {Method.BY_PART: PassSize(SAMPLED_TOKENS, 4), Method.BY_PATH: PassSize(32, 16)}
_TOKENS_PER_STEP = 256
_BYTES_PER_STEP = 2**27
_COPIES_PER_LAYER = 14


def _why_unchecked(config: VllmConfig, settings: Settings) -> str | None:
    """Why the configuration alone rules the check out, if it does."""
    if not settings.shadow_model:
        return "--no-toy-shadow-model turns the check of the whole model off"
    reasons = {
        "pipeline parallelism splits the layers": config.parallel_config.pipeline_parallel_size > 1,
        "its ranks are on several machines": config.parallel_config.nnodes_within_dp > 1,
        "some layers skip tokens": config.cache_config.kv_sharing_fast_prefill,
    }
    found = first_reason(reasons) or why_no_reference(config, has_new_weights=False)
    unchecked = coverage.why_decoder_unchecked(config)
    return found or (None if unchecked == coverage.STATE_SPACE else unchecked)


@dataclass(frozen=True)
class ModelDiscovery:
    """The method of the check, and the kernels and modules that it taps.

    An eager model is checked part by part. A compiled model has no module hooks, so each sampled
    token is replayed from one attention layer to the next.
    """

    method: Method
    kernels: list[DecoderTap]
    modules: list[ModuleTap]
    engine: EngineModules
    notes: tuple[str, ...]

    @classmethod
    def of(cls, worker: Worker, discovery: Discovery) -> "ModelDiscovery":
        config = worker.vllm_config
        layers = [layer for layer in discovery.layers if layer.kind == "decoder"]
        per_depth = Counter(tap.layer.index for tap in discovery.decoder)
        plain = [tap for tap in discovery.decoder if type(tap) is DecoderTap]
        kernels = [tap for tap in plain if per_depth[tap.layer.index] == 1]
        has_vision = vision_config_in(config.model_config.hf_config) is not None
        notes = {
            _TOWER if has_vision else _ENCODERS: len(layers) < len(discovery.layers),
            _DRAFTS: config.speculative_config,
        }
        applying = tuple(note for note, applies in notes.items() if applies)
        if not calls_every_module(config):
            depths = {tap.layer.index for tap in kernels}
            if not kernels or depths != {layer.index for layer in layers}:
                raise NoReference(_NO_PATH)
            return cls(Method.BY_PATH, kernels, [], EngineModules("", [], set(), []), applying)

        engine = EngineLayout(worker.get_model(), config)
        modules = engine.decoder_taps()
        return cls(Method.BY_PART, kernels, modules, engine.describe(modules), applying)

    def setup(self, worker: Worker, settings: Settings) -> ReferenceSetup:
        """What the reference's process needs to know of this engine."""
        scales = {tap.layer.index: tap.formula.built.scale or 1.0 for tap in self.kernels}
        setup = _setup_of_weights(worker, settings)
        return dataclasses.replace(setup, engine=self.engine, scales=scales)


def _setup_of_weights(worker: Worker, settings: Settings) -> ReferenceSetup:
    """The setup without the engine's modules. Until the model is built, its formats are a guess."""
    config = worker.vllm_config
    try:
        source = source_of(config.model_config, config.load_config.download_dir)
    except ToyError as error:
        raise NoReference(str(error)) from None
    # What attention does with its cache is the device's, and checked elsewhere.
    formats = dataclasses.replace(formats_of(config, describe(worker)), kv_cache=None)
    return ReferenceSetup(source, formats, settings.shadow_max_memory)


def _is_on_disk(source: Source) -> bool:
    """Whether the checkpoint is a folder, or one file in the Hub's cache."""
    if Path(source.model).is_dir():
        return True
    cached = try_to_load_from_cache(
        source.model, "model.safetensors", source.download_dir, source.revision
    )
    return isinstance(cached, str)


def is_first_rank() -> bool:
    """Whether this worker is first in both tensor and pipeline parallelism."""
    return get_tensor_model_parallel_rank() == 0 and get_pp_group().is_first_rank


class ModelCheckBuilder:
    """Builds a worker's `ModelCheck` in stages, or records why there is none.

    Make it before the model loads, so that the reference's process starts meanwhile.
    """

    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker = worker
        self._settings = settings
        self._process: ReferenceProcess | None = None
        self._found: ModelDiscovery | None = None
        self._reason = _why_unchecked(worker.vllm_config, settings)
        self._start_error: OSError | None = None
        started = take_started()
        if self._reason is None and is_first_rank():
            try:
                self._process = started or ReferenceProcess(settings.shadow_max_memory)
            except OSError as error:
                self._start_error = OSError(f"its reference's process cannot start: {error}")
            else:
                self._preload(self._process)
        elif started is not None:
            started.stop()

    def _preload(self, process: ReferenceProcess) -> None:
        """Let the reference read its weights while the engine does. Downloading is the engine's."""
        try:
            setup = _setup_of_weights(self._worker, self._settings)
            if _is_on_disk(setup.source):
                process.preload(setup)
        except ToyError:  # `build` meets it again, and reports it.
            pass
        except Exception:  # It costs only time, and must not keep the server from starting.
            logger.exception("Shadow mode's reference cannot read its weights early.")

    def discover(self, discovery: Discovery, runner: Runner | None) -> bool:
        """Look at the loaded model, and return whether all of it can be checked."""
        if runner is None:
            self._reason = self._reason or "this model runner's layout of a step is unknown"
        try:
            if self._reason is None:
                self._found = ModelDiscovery.of(self._worker, discovery)
        except ToyError as error:
            self._reason = str(error)
        return self._found is not None

    def build(
        self, runner: Runner | None, context: Context, is_paused: Callable[[], bool]
    ) -> ModelCheck | None:
        """Return the check. If there is none, stop the process and record the reason."""
        try:
            if self._found is None or runner is None:
                raise NoReference(self._reason)
            if self._start_error is not None:
                if (exchange := self._exchange()) is not None:
                    exchange.end()
                raise self._start_error
            return self._build(self._found, runner, context, is_paused)
        except (ToyError, OSError) as error:
            if self._process is not None:
                self._process.stop()
            if is_first_rank():
                self._give_up(context, error)
            return None

    def _give_up(self, context: Context, error: Exception) -> None:
        method = self._found.method if self._found else None
        change = checkpoint_change(self._worker) if method else None
        is_lost = change is not None or isinstance(error, OSError | OwnError)
        results = LiveResults(context.checker, self._worker.rank, method)
        results.give_up(change or str(error), is_lost)

    def _build(
        self, found: ModelDiscovery, runner: Runner, context: Context, is_paused: Callable[[], bool]
    ) -> ModelCheck:
        worker = self._worker
        setup = found.setup(worker, self._settings)
        exchange = self._exchange()
        keeps_all = self._settings.shadow_budget == "all"
        sink = SampleSink(runner, context, found.kernels, found.modules, keeps_all)
        config = worker.vllm_config
        selector = TokenSelector(
            config.model_config.uses_mrope, _max_tokens(config), self._settings.shadow_parity
        )
        if self._process is None:
            assert exchange is not None
            return FollowerCheck(worker, context, sink, selector, exchange)

        results = LiveResults(
            context.checker, worker.rank, found.method, found.notes, allowed_noise(setup.formats)
        )
        sender = Sender(
            self._process,
            setup,
            results,
            context,
            exchange,
            is_paused,
            lambda: checkpoint_change(worker),
        )
        if not sender.wait_until_ready(_READY_SECONDS):
            logger.info("Shadow mode's reference is not ready yet, and serving does not wait.")
        if not sender.has_ended:
            how = "part by part" if found.method == Method.BY_PART else "along a token's path"
            logger.info(
                "Shadow mode checks the whole model %s, in process %d.", how, sender.process.pid
            )
        return LeaderCheck(worker, context, sink, selector, sender, _PASS_SIZES[found.method])

    def _exchange(self) -> RankExchange | None:
        config = self._worker.vllm_config
        parallel = config.parallel_config
        size = parallel.tensor_parallel_size
        if size == 1:
            return None
        name = f"vllm-toy-ranks-{config.instance_id}-{parallel.data_parallel_rank}"
        folder = Path(tempfile.gettempdir(), name)
        return RankExchange(folder, get_tensor_model_parallel_rank(), size, kv_head_copies(config))


def _max_tokens(config: VllmConfig) -> int:
    """How many tokens a full check may copy in one step."""
    model = config.model_config
    num_layers = model.get_num_layers(config.parallel_config)
    width = _COPIES_PER_LAYER * num_layers * model.get_hidden_size() + model.get_vocab_size()
    fitting = _BYTES_PER_STEP // (width * model.dtype.itemsize)
    return max(SAMPLED_TOKENS, min(_TOKENS_PER_STEP, fitting))
