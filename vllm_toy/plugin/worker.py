"""Prepares each worker: replaces layers once the model has loaded, and starts shadow mode."""

import os

from torch import nn

from vllm_toy.integration.checkpoint_watch import watch_checkpoint
from vllm_toy.integration.coverage import splits_images
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.graphs import why_not_in_graphs
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.towers import Tower, find_towers
from vllm_toy.integration.towers.patches import (
    keep_on_host,
    leave_towers_uncompiled,
    max_image_tokens,
)
from vllm_toy.integration.verify_calls import answer_verify
from vllm_toy.integration.worker import after_first_warm_up, after_loading, device_of
from vllm_toy.log import logger
from vllm_toy.models.base import Replacement
from vllm_toy.models.replacements import REPLACEMENTS, replace, why_left
from vllm_toy.ops.interface import backend_for
from vllm_toy.plugin import config
from vllm_toy.settings import Settings


def start_reference(vllm_config: VllmConfig, rank: int) -> None:
    """Give the process of shadow mode's reference a head start, since the engine waits for it."""
    settings = Settings(**config.overrides(vllm_config))
    if settings.shadow is not None and settings.shadow_model and rank == 0:
        from vllm_toy.shadow.model.launcher import start_early

        start_early(settings.shadow_max_memory)


def prepare(worker: Worker) -> None:
    """Add the plugin's hooks to a worker that has its device and has not built its model yet."""
    from vllm_toy.integration.attention import remember_arguments  # It needs the platform.

    settings = Settings(**config.overrides(worker.vllm_config))
    if settings.shadow is not None:
        leave_towers_uncompiled(worker)
    remember_arguments()
    watch_checkpoint(worker)
    answer_verify(worker)
    if settings.replace:
        after_loading(worker, lambda: _replace(worker))
    if settings.shadow is not None:
        from vllm_toy.shadow.start import attach

        attach(worker, settings)
    elif settings.capture:
        after_loading(worker, lambda: _capture_in_graphs(worker))


def _capture_in_graphs(worker: Worker) -> None:
    """Let `verify` see into the graphs. It says so itself if they cannot hold the taps."""
    from vllm_toy.integration.capture import prepare_graphs

    if why_not_in_graphs(worker.vllm_config, keeps_all=False) is None:
        replays = prepare_graphs(worker, keeps_all=True)
        if replays is not None:  # The recorder's listeners contain their own errors.
            after_first_warm_up(worker, lambda: replays.follow(lambda hook: hook))


def _replace(worker: Worker) -> None:
    model = worker.get_model()
    known = [tower for tower in find_towers(model) if tower.family in REPLACEMENTS]
    stock = [tower for tower in known if _is_worth_replacing(worker, tower)]
    ours = [replace(tower) for tower in stock]
    replaced = [
        f"{tower.family}'s vision attention in {tower.name} ({len(tower.layers())} layers)"
        for tower in stock
    ]
    num_encoders = _replace_encoders(model)
    if num_encoders:
        replaced.append(f"vLLM's encoder attention ({num_encoders} layers)")
    if replaced:
        _announce(worker, replaced)
    elif not known:
        families = ", ".join(REPLACEMENTS)
        name = type(model).__name__
        logger.warning("vllm_toy replaced nothing: %s has no known tower (%s).", name, families)
    for tower in ours:
        if tower.has_static_shapes:
            _make_static(worker, tower)


def _replace_encoders(model: nn.Module) -> int:
    """Replace vLLM's encoder attention on the host platform, and return the number of layers."""
    from vllm.platforms import current_platform

    if type(current_platform).__module__ != "vllm_toy.host.platform":
        return 0
    from vllm_toy.models.generic import replace_encoder_attention

    return replace_encoder_attention(model)


def _announce(worker: Worker, replaced: list[str]) -> None:
    device = device_of(worker)
    logger.info(
        "vllm_toy replaced %s with its %s back end (%s), because the weights are on %s.",
        " and ".join(replaced),
        device.type.upper(),
        backend_for(device).DESCRIPTION,
        device,
    )
    multimodal = worker.vllm_config.model_config.multimodal_config
    for name in ("mm_encoder_attn_backend", "mm_encoder_attn_dtype"):
        if getattr(multimodal, name, None):
            logger.warning("%s has no effect on the layers that vllm_toy replaced.", name)


def _make_static(worker: Worker, tower: Replacement) -> None:
    """Prepare a tower that pads its images to fixed shapes, and warm those shapes up."""
    # vLLM deals images out to the ranks on the device of their pixels.
    if tower.pixel_inputs and not splits_images(worker.vllm_config):
        keep_on_host(worker, tower.pixel_inputs)
    # vllm-gaudi's own switch.
    if os.environ.get("VLLM_SKIP_WARMUP", "").lower() not in ("true", "1"):
        tower.warm_up(lambda: max_image_tokens(worker.vllm_config))


def _is_worth_replacing(worker: Worker, tower: Tower) -> bool:
    reason = why_left(tower, worker.get_model(), worker.vllm_config)
    if reason is not None:
        logger.warning("vllm_toy leaves %s's tower in %s: %s.", tower.family, tower.name, reason)
    return reason is None
