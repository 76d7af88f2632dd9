"""Finds a model's decoder layers, and makes a tap for each that can be checked."""

from typing import NamedTuple

from torch import nn
from vllm.distributed import get_tensor_model_parallel_rank

from vllm_toy.integration import attention, coverage
from vllm_toy.integration.arithmetic import design_of_decoder
from vllm_toy.integration.capture import capture_for
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.integration.rotary import Rotary, rotary_beside
from vllm_toy.integration.runners import Runner
from vllm_toy.shadow.decoder.rotary import RotaryTap
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import output_projection, parent_of
from vllm_toy.trace.schema import Layer

_IN_GRAPH = (
    "RoPE and projections run inside compiled graphs, out of reach; --enforce-eager exposes them"
)
_OTHER_ROPE = "RoPE, if any, is not checked: it is not vLLM's plain or Llama 3 rotary layer"
_OWN_HISTORY = (
    "this back end's cache layout is unknown: requests with a cached prefix are skipped and "
    "counted, and a cache fault shows as unexplained"
)
_MIXED = "RoPE is not checked in a model with unchecked layers"
_UNKNOWN_RUNNER = "this model runner's metadata layout is unknown"


class DecoderSurvey(NamedTuple):
    layers: list[Layer]
    taps: list[DecoderTap]
    rotary: RotaryTap | None


class _Found(NamedTuple):
    name: str
    depth: int
    module: DecoderAttention  # Unless it is unchecked.
    parent: nn.Module
    unchecked: str | None


def survey_decoder(model: nn.Module, config: VllmConfig, runner: Runner | None) -> DecoderSurvey:
    all_found = _find(model, config)
    # Rotations are matched to layers by their order, which an untapped layer would upset.
    is_mixed = any(found.unchecked for found in all_found)
    is_eager = coverage.runs_eagerly(config.compilation_config)
    layers = []
    taps = []
    rotaries: dict[DecoderTap, Rotary] = {}
    for found in all_found:
        if found.unchecked is not None or runner is None:
            reason = found.unchecked or _UNKNOWN_RUNNER
            layers.append(Layer(found.name, "decoder", found.depth, unchecked=reason))
            continue
        rotary = rotary_beside(found.parent, found.module.head_size) if is_eager else None
        possible_notes = {
            _IN_GRAPH: not is_eager,
            _OTHER_ROPE: is_eager and rotary is None,
            _OWN_HISTORY: runner.cache_layout(found.module) is None,
            _MIXED: is_mixed and rotary is not None,
        }
        notes = tuple(note for note, applies in possible_notes.items() if applies)
        projection = output_projection(found.parent) if is_eager else None
        tap = _tap(found, notes, projection, config, runner)
        layers.append(tap.layer)
        taps.append(tap)
        if rotary is not None and not is_mixed:
            rotaries[tap] = rotary
    return DecoderSurvey(layers, taps, RotaryTap(taps, rotaries) if rotaries else None)


def _find(model: nn.Module, config: VllmConfig) -> list[_Found]:
    paths = {module: name for name, module in model.named_modules()}
    found = []
    for count, (registered_name, module) in enumerate(attention.decoder_layers(config).items()):
        name = paths.get(module, registered_name)
        parent = parent_of(model, name) if module in paths else nn.Module()
        unchecked = attention.why_unchecked(module) or coverage.why_decoder_unchecked(config)
        found.append(_Found(name, _depth(name, count), module, parent, unchecked))
    return found


def _depth(name: str, otherwise: int) -> int:
    """The number in a module's path, which stays the same when a pipeline splits the layers."""
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    return numbers[0] if len(numbers) == 1 else otherwise


def _tap(
    found: _Found,
    notes: tuple[str, ...],
    projection: nn.Module | None,
    config: VllmConfig,
    runner: Runner,
) -> DecoderTap:
    module = found.module
    dtype = config.model_config.dtype
    design = design_of_decoder(module, dtype)
    rank = get_tensor_model_parallel_rank()
    num_ranks = config.parallel_config.tensor_parallel_size
    layer = Layer(
        name=found.name,
        kind="decoder",
        index=found.depth,
        num_heads=module.num_heads,
        first_head=rank * module.num_heads,
        total_heads=num_ranks * module.num_heads,
        notes=notes,
        design=design.description,
    )
    # With fewer KV heads than ranks, neighbouring ranks hold the same one.
    copies = max(1, num_ranks // config.model_config.get_total_num_kv_heads())
    first_kv_head = rank // copies * module.num_kv_heads
    formula = attention.formula(module, config.model_config, design)
    capture = capture_for(config)(module, dtype)
    return DecoderTap(module, layer, first_kv_head, formula, runner, capture, projection)
