"""Changes those of vLLM's settings that would bypass the plugin, and no others.

What must change depends on the model and on vLLM's defaults, so the configuration is first built
as the user asked. The changes go into the arguments, and vLLM builds and validates it again.
"""

import copy

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from vllm_toy.integration import coverage, graphs
from vllm_toy.integration.engine import (
    Build,
    EngineArgs,
    VllmConfig,
    change_arguments,
    changed_compilation,
)
from vllm_toy.integration.towers import has_known_tower
from vllm_toy.log import logger
from vllm_toy.settings import Settings

_UNBUDGETED = "The shadow budget does not include this slowdown."


def _for_parity(engine_args: EngineArgs) -> None:
    reasons = {
        "async_scheduling": "rows are filed under their tokens, which must be known",
        "mm_device_do_normalize": "images are recognised by their normalised pixels",
    }
    for name, reason in reasons.items():
        if hasattr(engine_args, name):
            if getattr(engine_args, name):
                logger.warning("Parity mode turns off %s: %s.", name, reason)
            change_arguments(engine_args, **{name: False})


def _why_graphs_must_go(config: VllmConfig, settings: Settings) -> str | None:
    if not settings.shadow_graphs:
        return "--no-toy-shadow-graphs keeps its taps out of graphs"
    return graphs.why_not_in_graphs(config, keeps_all=settings.shadow_budget == "all")


def _for_hpu(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if settings.shadow is None or config.model_config.enforce_eager:
        return {}
    if coverage.why_decoder_unchecked(config) and not coverage.may_have_tower(config):
        return {}
    reason = _why_graphs_must_go(config, settings)
    if reason is None:
        return {}
    logger.warning("Shadow mode turns on --enforce-eager: %s. %s", reason, _UNBUDGETED)
    return {"enforce_eager": True}


def _for_encoder(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if not coverage.may_have_tower(config):
        return {}
    if settings.shadow is None and not has_known_tower(config.model_config):
        return {}
    bypassed = "shadow mode's taps" if settings.shadow else "the replaced attention"
    changes: dict[str, object] = {}
    for name in ("compile_mm_encoder", "cudagraph_mm_encoder"):
        if getattr(config.compilation_config, name, False):
            logger.warning("vllm_toy turns off %s, which would bypass %s.", name, bypassed)
            changes[name] = False
    return changes


def _for_graphs(config: VllmConfig, settings: Settings) -> dict[str, object]:
    if settings.shadow is None or coverage.why_decoder_unchecked(config):
        return {}
    compilation = config.compilation_config
    if not coverage.graphs_hold_attention(compilation):
        return {}
    reason = _why_graphs_must_go(config, settings)
    if reason is None:
        return {}
    # For an encoder-decoder model, vLLM would turn piecewise graphs back into full ones.
    can_break = coverage.breaks_at_attention(compilation)
    can_break = can_break and not config.model_config.is_encoder_decoder
    mode = CUDAGraphMode.PIECEWISE if can_break else CUDAGraphMode.NONE
    logger.warning(
        "Shadow mode sets cudagraph_mode to %s instead of %s: %s. %s",
        mode.name,
        compilation.cudagraph_mode.name,
        reason,
        _UNBUDGETED,
    )
    return {"cudagraph_mode": mode}


def build_config(build: Build, engine_args: EngineArgs, settings: Settings) -> VllmConfig:
    if settings.shadow is not None and settings.shadow_parity:
        _for_parity(engine_args)
    untouched = copy.copy(engine_args)  # Building fills in defaults.
    config = build(engine_args)
    changes = _for_hpu(config, settings) if current_platform.device_type == "hpu" else {}
    in_compilation = _for_encoder(config, settings) | _for_graphs(config, settings)
    if in_compilation:
        changes["compilation_config"] = changed_compilation(engine_args, in_compilation)
    if not changes:
        return config
    change_arguments(untouched, **changes)
    return build(untouched)
