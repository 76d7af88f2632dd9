"""Whether, and by which method, an engine's whole model can be checked."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from torch import nn

from vllm_toy.errors import ToyError
from vllm_toy.integration import coverage, model_map
from vllm_toy.integration.checkpoint_facts import formats_of, source_of, why_no_reference
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import calls_every_module
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.verify_calls import describe
from vllm_toy.reference.layout import EngineModules
from vllm_toy.reference.refusal import NoReference
from vllm_toy.settings import Settings
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.model.messages import ReferenceSetup
from vllm_toy.shadow.survey import Discovery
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
