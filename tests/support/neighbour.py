"""A plugin that registers as vllm-gaudi does. Run as a program, it serves a Pixtral beside ours."""

import importlib.metadata
import json
import sys
from pathlib import Path

ENTRY_POINTS = """
[vllm.platform_plugins]
hpu = tests.support.neighbour:platform

[vllm.general_plugins]
02.hpu_custom_ops = tests.support.neighbour:register_ops
03.hpu_custom_models = tests.support.neighbour:register_models
"""


def install(folder):
    (info := folder / "neighbour-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: neighbour\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)


def platform():
    return "tests.support.neighbour_platform.NeighbourPlatform"


def register_ops():
    from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
    from vllm.model_executor.layers.attention import attention as home
    from vllm.model_executor.layers.conv import Conv2dLayer
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    for op in (RMSNorm, RotaryEmbedding, Conv2dLayer, MMEncoderAttention):
        op.register_oot(type(f"HPU{op.__name__}", (op,), {}))  # Asserts if the name is taken.

    def forward(self, query, key, value, output_shape=None):  # Never calls what it replaces.
        query, key, value = (x.view(len(x), -1, self.head_size) for x in (query, key, value))
        home.unified_kv_cache_update(key, value, self.layer_name)
        home.unified_attention_with_output(
            query, key, value, output := query.clone(), self.layer_name
        )
        return output.flatten(1)

    Attention.forward = forward


def register_models():
    from vllm import ModelRegistry
    from vllm.model_executor.models import pixtral

    class HPUVisionTransformer(pixtral.VisionTransformer):
        def forward(self, images):
            raise AssertionError("the neighbour's tower ran")

    class HPUPixtral(pixtral.PixtralForConditionalGeneration):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            self.vision_encoder = HPUVisionTransformer(self.vision_args, prefix="again")

    ModelRegistry.register_model("PixtralForConditionalGeneration", HPUPixtral)


def main(model, site, order, trace):
    sys.path.insert(0 if order == "first" else len(sys.path), site)
    from tests.support import gaudi
    from tests.support.engines import offline
    from tests.support.inputs import messages, noise_images

    toy = {"shadow": trace, "shadow_budget": "all"}
    with (
        gaudi.standin() as kernels,
        offline(model, toy, dtype="bfloat16", limit_mm_per_prompt={"image": 3}) as llm,
    ):
        from vllm import SamplingParams
        from vllm.platforms import current_platform

        warmed = sorted({call[2] for call in kernels.calls})
        llm.chat(messages(noise_images()), SamplingParams(max_tokens=2))
        facts = {
            "plugins": [
                entry.name
                for entry in importlib.metadata.entry_points(group="vllm.general_plugins")
            ],
            "platform": type(current_platform).__name__,
            "classes": llm.apply_model(
                lambda m: [type(x).__name__ for x in (m, m.vision_encoder, m.vision_encoder.ln_pre)]
            )[0],
            "warmed": warmed,
        }
    Path(site, "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
