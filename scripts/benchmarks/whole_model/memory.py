"""How far `verify` raises the memory of its process with ten times the experts, layers or prompts.

The engine shares this process, so what its taps hold counts too. Arguments choose the rows.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as tf

import vllm_toy
from scripts.benchmarks.measuring import peak_extra_mib, print_hardware, print_table
from tests.support import checkpoints
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens

_WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}
_ROUTED = {"hidden_size": 512, "moe_intermediate_size": 1024}


class _Case(NamedTuple):
    family: str
    settings: dict[str, int]
    num_prompts: int = 4
    prompt_length: int = 64


_CASES = {
    "experts": {n: _Case("qwen3_moe", _ROUTED | {"num_experts": n}) for n in (8, 80)},
    "layers": {n: _Case("qwen3", _WIDE | {"num_hidden_layers": n}, 2) for n in (2, 20)},
    "prompts": {n: _Case("qwen3_moe", _ROUTED, n, 256) for n in (8, 80)},
    "short-prompts": {n: _Case("qwen3_moe", _ROUTED, n) for n in (4, 40)},
}


def _write(folder: Path, case: _Case) -> float:
    """Write the model in bfloat16, as models are released. Return its MiB in float32."""
    checkpoints.write_decoder(folder, case.family, **case.settings)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return 4 * model.num_parameters() / 2**20


def _measure(case: _Case) -> tuple[float, float]:
    """Return the peak of extra MiB, and the model's MiB in float32."""
    prompts = [random_tokens(case.prompt_length, seed=seed) for seed in range(case.num_prompts)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = _write(folder, case)
        with in_process(folder, dtype="bfloat16", enforce_eager=True) as llm:
            vllm_toy.verify(llm, [prompts[0][:4]])  # Or imports would count against the first case.
            with peak_extra_mib() as extra:
                found = vllm_toy.verify(llm, prompts)
    if {part.finding.verdict for part in found.parts} != {"rounding"}:
        raise SystemExit(f"The memory of this run would mean nothing:\n{found}")
    return extra[0], size


def main() -> None:
    chosen = sys.argv[1:] or list(_CASES)
    if not set(chosen) <= _CASES.keys():
        raise SystemExit(f"The rows are {', '.join(_CASES)}.")
    print_hardware()
    rows = []
    for what in chosen:
        few, many = _CASES[what]
        extras, sizes = zip(*map(_measure, _CASES[what].values()), strict=True)
        pairs = [" and ".join(f"{x:,.0f}" for x in pair) for pair in (sizes, extras)]
        rows.append([f"{few} and {many} {what}", *pairs, f"{extras[1] / extras[0]:.2f}"])
    print_table(["With", "The model in float32, MiB", "Peak extra MiB", "Ratio"], rows)


if __name__ == "__main__":
    main()
