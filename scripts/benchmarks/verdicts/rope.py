"""How often `check_rope` names a wrong table of angles, and whether it accuses a sound one.

    python -m scripts.benchmarks.verdicts.rope [CASES [SEED]]

The kernel is transformers' own rotary layer, built from a configuration that a fault has altered.
"""

import copy
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, Qwen2VLTextConfig, Qwen3VLTextConfig, logging
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

from vllm_toy import check_rope
from vllm_toy.oracle.finding import Finding

SCALED = ("linear", "dynamic", "llama3", "yarn", "longrope")
KINDS = ("default", *SCALED, "mrope")
_DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Call:
    parameters: dict[str, Any]
    head_size: int
    max_length: int
    positions: Tensor  # [N], or [3, N]
    dtype: torch.dtype
    gain_power: int = 1  # How many times the kernel applies the attention factor.

    def config(self) -> Any:
        kind: Any = LlamaConfig
        if "mrope_section" in self.parameters:
            kind = Qwen3VLTextConfig if self.parameters["mrope_interleaved"] else Qwen2VLTextConfig
        return kind(
            hidden_size=4 * self.head_size,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=self.head_size,
            max_position_embeddings=self.max_length,
            rope_parameters=copy.deepcopy(self.parameters),
            bos_token_id=0,
            eos_token_id=0,
        )

    def changed(self, **parameters: object) -> "Call":
        return replace(self, parameters=self.parameters | parameters)

    def rotate(self, query: Tensor, key: Tensor) -> list[Tensor]:
        """Each is `[N, H, D]`."""
        config = self.config()
        layer = {
            LlamaConfig: LlamaRotaryEmbedding,
            Qwen2VLTextConfig: Qwen2VLRotaryEmbedding,
            Qwen3VLTextConfig: Qwen3VLTextRotaryEmbedding,
        }[type(config)](config)
        layer.attention_scaling **= self.gain_power
        cos, sin = layer(query, self.positions.unsqueeze(-2))
        if cos.ndim == 4:  # Older Qwen2-VL keeps a table for each axis until it rotates.
            axes = torch.repeat_interleave(torch.tensor(self.parameters["mrope_section"])).repeat(2)
            cos, sin = (x.gather(0, axes.expand_as(x[:1]))[0] for x in (cos, sin))
        rotated = apply_rotary_pos_emb(query[None], key[None], cos, sin, unsqueeze_dim=2)
        return [x[0] for x in rotated]


def _image_positions(start: int, rng: random.Random) -> Tensor:
    frames, rows, columns = (torch.arange(rng.randint(*n)) for n in ((1, 2), (3, 8), (3, 8)))
    return start + torch.cartesian_prod(frames, rows, columns).T


def random_call(kind: str, rng: random.Random) -> Call:
    head_size = rng.choice((32, 64, 80, 128))
    pairs = head_size // 2
    original = rng.choice((512, 2048, 8192))
    factor = rng.choice((2.0, 4.0, 8.0, 16.0))
    max_length = int(original * factor)
    parameters = {"rope_type": kind, "rope_theta": rng.choice((1e4, 1e5, 5e5, 1e6))}
    if kind in SCALED:
        parameters["factor"] = factor
    if kind in ("llama3", "yarn", "longrope"):
        parameters["original_max_position_embeddings"] = original
    if kind == "llama3":
        parameters |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if kind == "longrope":
        parameters["short_factor"] = sorted(rng.uniform(1, 2) for _ in range(pairs))
        parameters["long_factor"] = sorted(rng.uniform(1, 2 * factor) for _ in range(pairs))
    start = rng.choice((0, rng.randrange(original), rng.randrange(original, max_length)))
    positions = start + torch.arange(rng.choice((1, 8, 40)))
    if kind == "mrope":
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        parameters |= {"rope_type": "default", "mrope_section": sections}
        parameters["mrope_interleaved"] = rng.random() < 0.5
        positions = _image_positions(start, rng)
    if kind == "dynamic":
        max_length = original
    return Call(parameters, head_size, max_length, positions, rng.choice(_DTYPES))


Plant = Callable[[Call, random.Random], Call]


def _times(name: str, *multipliers: float) -> Plant:
    def plant(call: Call, rng: random.Random) -> Call:
        value = call.parameters[name]
        return call.changed(**{name: type(value)(value * rng.choice(multipliers))})

    return plant


def _dropped(call: Call, rng: random.Random) -> Call:
    theta = call.parameters["rope_theta"]
    return replace(call, parameters={"rope_type": "default", "rope_theta": theta})


def _other_factors(call: Call, rng: random.Random) -> Call:
    given = call.parameters
    return call.changed(short_factor=given["long_factor"], long_factor=given["short_factor"])


def _other_sections(call: Call, rng: random.Random) -> Call:
    time, height, width = call.parameters["mrope_section"]
    return call.changed(mrope_section=[time + height - 1, 1, width])


@dataclass(frozen=True)
class Fault:
    cause: str
    kinds: tuple[str, ...]
    plant: Plant


FAULTS = {
    "theta": Fault("rope_scaling", KINDS, _times("rope_theta", 0.01, 0.1, 0.5, 1.1, 2, 50)),
    "factor": Fault("rope_scaling", SCALED[:4], _times("factor", 0.5, 1.25, 2, 4)),
    "original length": Fault(
        "rope_scaling", ("llama3", "yarn"), _times("original_max_position_embeddings", 0.5, 2, 4)
    ),
    "scaling dropped": Fault("rope_scaling", SCALED, _dropped),
    "scaling dropped, default theta": Fault(
        "rope_scaling", SCALED, lambda call, rng: _dropped(call, rng).changed(rope_theta=1e4)
    ),
    "attention factor twice": Fault(
        "rope_scaling", ("yarn", "longrope"), lambda call, rng: replace(call, gain_power=2)
    ),
    "attention factor missing": Fault(
        "rope_scaling", ("yarn", "longrope"), lambda call, rng: replace(call, gain_power=0)
    ),
    "LongRoPE's other factors": Fault("rope_scaling", ("longrope",), _other_factors),
    "YaRN's betas": Fault(
        "rope_scaling", ("yarn",), lambda call, rng: call.changed(beta_fast=8, beta_slow=2)
    ),
    "section layout": Fault(
        "rope_grid",
        ("mrope",),
        lambda call, rng: call.changed(mrope_interleaved=not call.parameters["mrope_interleaved"]),
    ),
    "section sizes": Fault("rope_grid", ("mrope",), _other_sections),
    "height and width swapped": Fault(
        "rope_grid",
        ("mrope",),
        lambda call, rng: replace(call, positions=call.positions[[0, 2, 1]]),
    ),
}


def _inputs(call: Call) -> list[Tensor]:
    num_rows = call.positions.shape[-1]
    return [torch.randn(num_rows, heads, call.head_size).to(call.dtype) for heads in (4, 2)]


def judge(intended: Call, computed: Call) -> Finding:
    query, key = _inputs(intended)
    rotated = computed.rotate(query, key)
    return check_rope(query, key, *rotated, positions=intended.positions, config=intended.config())


def is_visible(intended: Call, computed: Call) -> bool:
    """Whether the fault moves some row by 3%, which is beyond any dtype's rounding."""
    query, key = (x.float() for x in _inputs(intended))
    right = intended.rotate(query, key)[0]
    change = computed.rotate(query, key)[0] - right
    return bool((change.norm(dim=-1) > 0.03 * right.norm(dim=-1)).any())


def main(num_cases: int = 50, seed: int = 0) -> None:
    logging.set_verbosity_error()  # It objects to some of the faults.
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sound: Counter[str] = Counter()
    for kind in KINDS * num_cases:
        call = random_call(kind, rng)
        sound[judge(call, call).verdict.value] += 1
    print(f"sound: {dict(sound)}")

    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for name, fault in FAULTS.items():
        while tallies[name]["cases"] < num_cases:
            intended = random_call(rng.choice(fault.kinds), rng)
            computed = fault.plant(intended, rng)
            if is_visible(intended, computed):
                finding = judge(intended, computed)
                is_caught = finding.verdict == "bug"
                is_named = is_caught and fault.cause in finding.causes[:2]
                tallies[name].update(cases=1, caught=int(is_caught), named=int(is_named))
        print(f"{name}: {dict(tallies[name])}", flush=True)
    print(f"all faults: {dict(sum(tallies.values(), Counter()))}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
