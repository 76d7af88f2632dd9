"""Finds a loaded model's decoder attention layers, each with its depth."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from vllm_toy.integration import attention, coverage
from vllm_toy.integration.attention import LatentView
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.protocols import DecoderAttention
from vllm_toy.reference.layout import parent_of

DRAFT_MODEL = "it belongs to the draft model, whose tokens the scheduler does not list"


class FoundLayer(NamedTuple):
    name: str
    depth: int
    module: DecoderAttention  # Unless it is unchecked.
    parent: nn.Module
    unchecked: str | None


def find_decoder_layers(model: nn.Module, config: VllmConfig) -> list[FoundLayer]:
    # A compiled region puts a level of its own into the path.
    paths = {module: name.replace("._orig_mod", "") for name, module in model.named_modules()}
    found = []
    for count, (registered_name, module) in enumerate(attention.decoder_layers(config).items()):
        name = paths.get(module, registered_name)
        parent = model.get_submodule(parent_of(name)) if module in paths else nn.Module()
        is_draft = config.speculative_config and module not in paths and not _is_detached(name)
        unchecked = DRAFT_MODEL if is_draft else _why_unchecked(module, config)
        if unchecked is None and attention.is_latent(module):
            module = LatentView(module)
        found.append(FoundLayer(name, _depth(name, count), module, parent, unchecked))
    return found


def why_off_the_path(layers: Sequence[FoundLayer]) -> dict[FoundLayer, str | None]:
    """For each layer of the served model, why a token's path cannot lead through it, if so.

    A path needs one plain attention kernel at each depth.
    """
    served = [layer for layer in layers if layer.unchecked != DRAFT_MODEL]
    per_depth = Counter(layer.depth for layer in served)

    def why(layer: FoundLayer) -> str | None:
        reasons = {
            "MLA hands its kernel a latent": isinstance(layer.module, LatentView),
            "a layer attends more than once": per_depth[layer.depth] > 1,
        }
        return layer.unchecked or coverage.first_reason(reasons)

    return {layer: why(layer) for layer in served}


def _why_unchecked(module: nn.Module, config: VllmConfig) -> str | None:
    if attention.is_latent(module):
        reason = attention.why_latent_unchecked(module, config)
    else:
        reason = attention.why_unchecked(module)
    return reason or coverage.why_decoder_unchecked(config)


def _is_detached(name: str) -> bool:
    """Whether the Transformers back end keeps this layer outside the model's modules."""
    return re.fullmatch(r"\d+\.attn", name) is not None


def _depth(name: str, otherwise: int) -> int:
    """The number in a module's path, which stays the same when a pipeline splits the layers."""
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    return numbers[0] if len(numbers) == 1 else otherwise
