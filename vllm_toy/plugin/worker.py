"""In each worker: replaces layers once the model has loaded, and starts the shadow."""

import os
from collections.abc import Callable
from typing import Any

from vllm_toy.integration.patching import wrap
from vllm_toy.integration.towers import pixtral
from vllm_toy.log import logger
from vllm_toy.ops.interface import backend_for
from vllm_toy.plugin import config
from vllm_toy.settings import Settings


def _replace(worker: Any) -> None:
    from vllm.platforms import current_platform

    model, replaced = worker.get_model(), []
    towers = dict(pixtral.find_towers(model))
    for name, tower in towers.items():
        from vllm_toy.models.pixtral import replace_tower

        replace_tower(tower)
        replaced.append(
            f"Pixtral's vision attention in {name} ({len(tower.transformer.layers)} layers)"
        )
    if type(current_platform).__module__ == "vllm_toy.host.platform":
        from vllm_toy.models.encoder import replace_encoder_attention

        if count := replace_encoder_attention(model):
            replaced.append(f"vLLM's encoder attention ({count} layers)")
    if not replaced:
        logger.warning("vllm_toy replaced nothing: %s has no Pixtral tower.", type(model).__name__)
        return
    device = next(model.parameters()).device
    logger.info(
        "vllm_toy replaced %s with its %s back end (%s), because the weights are on %s.",
        " and ".join(replaced),
        device.type.upper(),
        backend_for(device).DESCRIPTION,
        device,
    )
    for name in ("mm_encoder_attn_backend", "mm_encoder_attn_dtype"):
        if getattr(worker.model_config.multimodal_config, name, None):
            logger.warning("%s has no effect on the layers that vllm_toy replaced.", name)
    # vllm-gaudi's own switch.
    if os.environ.get("VLLM_SKIP_WARMUP", "").lower() not in ("true", "1"):
        for tower in towers.values():
            if tower.pads_images:
                tower.warm_up()


def init_device(original: Callable[[Any], None], wrapper: Any) -> None:
    original(wrapper)
    settings = Settings(**config.overrides(wrapper.vllm_config))
    if settings.replace:

        def load_model(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            load(*args, **kwargs)
            _replace(wrapper.worker)

        wrap(wrapper.worker, "load_model", load_model)
    if settings.shadow is not None:
        from vllm_toy.shadow.session import attach

        attach(wrapper, settings)
