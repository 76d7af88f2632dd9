"""Which models are tried, which faults go where, and which part must then be blamed."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The limits were set on the first group, and the second was kept aside.
DEVELOPMENT = (
    *("llama", "qwen3", "gemma3", "qwen3_moe"),
    *("mixtral", "deepseek_v3", "qwen3_next", "llava"),
)
HELD_OUT = (
    *("granite_scaled", "olmo2", "phi3", "qwen2"),
    *("gpt_neox", "cohere", "opt", "qwen2_moe"),
)
# These need an eager engine for their parts: MLA, linear attention and a tower.
WITHOUT_A_PATH = ("deepseek_v3", "qwen3_next", "llava")

_LAYER = r"(?!vision).*\.layers\.\d+\."
_TOWER_LAYER = r"vision_tower\..*\.layers\.\d+\."
_ANYWHERE = ("too_large", "too_small", "noisy", "offset", "zeroed")
_IN_DECODER = (*_ANYWHERE, "in_decode_only", "one_row_in_fifty")
_WITH_WEIGHTS = ("projection_not_loaded", "float8_inputs")


class Role(NamedTuple):
    paths: str  # A pattern for the engine's modules.
    always: Sequence[str]
    drawn_from: Sequence[str]
    num_drawn: int


_ROLES = (
    Role(r".*\.(embed_tokens|embed_in)", (), _IN_DECODER, 1),
    Role(_LAYER + r"\w*norm", (), (*_IN_DECODER, "norm_not_loaded"), 2),
    Role(
        _LAYER + r"(self_attn|attention)",
        ("softmax_scale_in_decode", "rope_in_decode"),
        (*_IN_DECODER, *_WITH_WEIGHTS, "softmax_scale", "key_and_value_swapped"),
        3,
    ),
    Role(
        _LAYER + r"(mlp|block_sparse_moe|fc2)",
        ("routed_scale_twice", "not_renormalised", "experts_swapped"),
        (*_IN_DECODER, *_WITH_WEIGHTS, "gate_and_up_swapped"),
        4,
    ),
    Role(_LAYER + "linear_attn", ("stale_state",), (*_IN_DECODER, *_WITH_WEIGHTS), 3),
    Role(r"(?!vision|multi|.*layers).*\.(norm|final_layer_norm)", ("norm_not_loaded",), (), 0),
    Role(r".*logits_processor", (), ("undivided", "too_large", "too_small", "noisy"), 1),
    Role(_TOWER_LAYER + "(attention|feed_forward|ffn_norm)", (), _ANYWHERE, 4),
    Role("multi_modal_projector", (), _ANYWHERE, 2),
    Role(r"(?!vision).*\.layers\.\d+", (), ("stream_too_large",), 1),
)
_GAIN = ("weights_too_large",)
_COMPILED_ROLES = (
    *[Role(_LAYER + r"\w*norm", (), _GAIN, 1)] * 2,
    *[Role(_LAYER + r"(self_attn|attention)", (), _GAIN, 1)] * 2,
    *[Role(_LAYER + r"(mlp|block_sparse_moe|fc2)", (), _GAIN, 1)] * 2,
    Role(r"(?!.*layers).*\.(norm|final_layer_norm)", _GAIN, (), 0),
    Role(r".*logits_processor", ("logits_too_large",), (), 0),
)
# From the engine's names to transformers'.
_RENAMED = {
    r".*logits_processor": "logits",
    r"block_sparse_moe": "mlp",
    r"^language_model\.model": "model.language_model",
    r"^(vision_tower|multi_modal_projector)": r"model.\1",
}


class Fault(NamedTuple):
    kind: str
    path: str  # In the engine.

    @property
    def part(self) -> str:
        name = self.path
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return name


def faults_for(paths: Sequence[str], seed: str, roles: Sequence[Role] = _ROLES) -> Iterator[Fault]:
    """Some will not apply to the module that is drawn for them."""
    generator = random.Random(seed)
    for role in roles:
        candidates = [path for path in paths if re.fullmatch(role.paths, path)]
        if not candidates:
            continue
        for kind in role.always:
            yield Fault(kind, candidates[-1])
        for kind in generator.sample(role.drawn_from, role.num_drawn):
            yield Fault(kind, generator.choice(candidates))


def compiled_faults_for(paths: Sequence[str], seed: str) -> list[Fault]:
    """Gains of 5%, without those that a norm on the branch takes out again."""
    faults = dict.fromkeys(faults_for(paths, seed, _COMPILED_ROLES))
    has_norms_on_branches = any(path.endswith("post_feedforward_layernorm") for path in paths)
    return [x for x in faults if not (has_norms_on_branches and x.path.endswith(("attn", "mlp")))]
