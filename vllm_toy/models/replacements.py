"""Lists the towers that have a replacement, and decides when one is used."""

import pkgutil

from vllm_toy.integration import towers
from vllm_toy.integration.engine import VllmConfig
from vllm_toy.models.base import Replacement
from vllm_toy.ops.hpu import bucket_for

# By family: the function that turns a tower into ours. Its module imports vLLM's model, which
# other models need not pay for.
REPLACEMENTS = {
    "Pixtral": "vllm_toy.models.pixtral:replace_tower",
    "Qwen2.5-VL": "vllm_toy.models.qwen2_5:replace_tower",
    "Qwen3-VL": "vllm_toy.models.qwen3:replace_tower",
    "SigLIP": "vllm_toy.models.siglip:replace_tower",
}


def why_left(tower: towers.Tower, model: object, config: VllmConfig) -> str | None:
    """The reason to leave a tower as it is, if there is one."""
    if type(model).__name__ == "HpuGemma3ForConditionalGeneration":
        return "vllm-gaudi already runs it on FusedSDPA, without a mask, in batches of fixed sizes"
    if getattr(config.lora_config, "enable_tower_connector_lora", False):
        return "its LoRA adapters expect all images in one pass"
    for name in ("compile_mm_encoder", "cudagraph_mm_encoder"):
        if getattr(config.compilation_config, name, False):
            return f"{name} is on"
    merged = getattr(tower.module, "spatial_merge_size", 1) ** 2
    if bucket_for(1) % merged:
        return f"it merges {merged} patches into a token, which does not divide our buckets"
    return None


def replace(tower: towers.Tower) -> Replacement:
    """Turn a tower into ours, in place."""
    replace_tower = pkgutil.resolve_name(REPLACEMENTS[tower.family])
    return replace_tower(tower.module)
