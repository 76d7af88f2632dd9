"""In each worker: replaces layers once the model has loaded, and starts the shadow."""

import os
from collections.abc import Iterable

from torch import nn

from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.towers import find_towers
from vllm_toy.integration.verify_calls import answer_verify
from vllm_toy.integration.worker import after_loading
from vllm_toy.log import logger
from vllm_toy.models.replacements import REPLACEMENTS, replace
from vllm_toy.models.tower import Tower
from vllm_toy.ops.interface import backend_for
from vllm_toy.plugin import config
from vllm_toy.settings import Settings


def _replace_encoders(model: nn.Module) -> int:
    """Only on the host platform. Return how many layers were replaced."""
    from vllm.platforms import current_platform

    if type(current_platform).__module__ != "vllm_toy.host.platform":
        return 0
    from vllm_toy.models.encoder import replace_encoder_attention

    return replace_encoder_attention(model)


def _announce(worker: Worker, replaced: list[str]) -> None:
    model = worker.get_model()
    if not replaced:
        families = " or ".join(REPLACEMENTS)
        name = type(model).__name__
        logger.warning("vllm_toy replaced nothing: %s has no %s tower.", name, families)
        return
    device = next(model.parameters()).device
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


def _warm_up(towers: Iterable[Tower]) -> None:
    # vllm-gaudi's own switch.
    if os.environ.get("VLLM_SKIP_WARMUP", "").lower() in ("true", "1"):
        return
    for tower in towers:
        if tower.pads_images:
            tower.warm_up()


def _replace(worker: Worker) -> None:
    model = worker.get_model()
    stock = [tower for tower in find_towers(model) if tower.family in REPLACEMENTS]
    ours = [replace(tower) for tower in stock]
    replaced = [
        f"{tower.family}'s vision attention in {tower.name} ({len(tower.layers())} layers)"
        for tower in stock
    ]
    num_encoders = _replace_encoders(model)
    if num_encoders:
        replaced.append(f"vLLM's encoder attention ({num_encoders} layers)")
    _announce(worker, replaced)
    _warm_up(ours)


def prepare(worker: Worker) -> None:
    settings = Settings(**config.overrides(worker.vllm_config))
    answer_verify(worker)
    if settings.replace:
        after_loading(worker, lambda: _replace(worker))
    if settings.shadow is not None:
        from vllm_toy.shadow.session import attach

        attach(worker, settings)
