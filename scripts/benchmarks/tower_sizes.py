"""The towers' released widths, at a depth that keeps the share of each kind of layer."""

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304}
RELEASED = {
    "qwen2_5": {  # Of 32 layers, every eighth sees the whole image.
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "depth": 8,
        "fullatt_block_indexes": [7],
    },
    "qwen3": _SIGLIP  # Of 27 layers, every ninth gives features of its own.
    | {
        "num_heads": 16,
        "out_hidden_size": 4096,
        "num_position_embeddings": 2304,
        "depth": 9,
        "deepstack_visual_indexes": [8],
    },
    "siglip": _SIGLIP | {"num_attention_heads": 16, "image_size": 896, "num_hidden_layers": 2},
    "idefics": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
        "num_hidden_layers": 4,
    },
}
NAMES = {"qwen2_5": "Qwen2.5-VL", "qwen3": "Qwen3-VL", "siglip": "Gemma 3", "idefics": "SmolVLM"}
PIXTRAL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "head_dim": 64,
    "hidden_act": "silu",
    "image_size": 1024,
    "patch_size": 16,
    "num_hidden_layers": 2,  # Of 24, which are all alike.
}
