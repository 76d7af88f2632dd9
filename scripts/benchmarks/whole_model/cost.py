"""What `verify` costs once the engine has started: time on SmolLM2, and memory as layers grow."""

import statistics
import tempfile
from pathlib import Path

import torch
import transformers as tf

import vllm_toy
from scripts.benchmarks.measuring import (
    interleave,
    peak_extra_mib,
    print_hardware,
    print_table,
    ratio,
)
from tests.support import checkpoints
from tests.support.engines import offline
from tests.support.in_process import in_process
from vllm_toy.results.report import Report

_ROUNDS = 3
_WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64}
_DEPTHS = (2, 20)


def _passing(llm: object) -> Report:
    found = vllm_toy.verify(llm)
    if any(part.finding.verdict != "rounding" for part in found.parts) or not found.parts:
        raise SystemExit(f"The cost of this run would mean nothing:\n{found}")
    return found


@torch.inference_mode()
def _plain_pass(model: tf.PreTrainedModel, found: Report) -> None:
    """Requests of the same lengths, with logits only where they were judged."""
    for request in found.requests:
        scored = torch.tensor(request.positions)
        tokens = torch.arange(int(scored.max()) + 1)
        model(tokens[None], use_cache=False, logits_to_keep=scored)


def _print_time() -> None:
    model = tf.AutoModelForCausalLM.from_pretrained(checkpoints.SMOLLM, dtype=torch.float32)
    with offline(checkpoints.SMOLLM, dtype="bfloat16", enforce_eager=True) as llm:
        found: list[Report] = []
        work = {
            "verify": lambda: found.append(_passing(llm)),
            "pass": lambda: _plain_pass(model, found[0]),
        }
        seconds = interleave(work, _ROUNDS)
    first = seconds["verify"][0]
    rows = [
        ["Seconds, first run", f"{first:.0f}", "90"],
        ["Seconds, median", f"{statistics.median(seconds['verify']):.0f}", "90"],
        ["Over one plain pass", ratio(seconds["verify"], seconds["pass"]), "20"],
    ]
    print_table(["SmolLM2-135M in bfloat16", "Measured", "At most"], rows)


def _memory_row(folder: Path, num_layers: int) -> list[str]:
    """The engine shares this process, so what its taps hold counts too."""
    checkpoints.write_decoder(folder, "qwen3", num_hidden_layers=num_layers, **_WIDE)
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(folder))
    engine = in_process(folder, dtype="bfloat16", enforce_eager=True)
    with engine as llm, peak_extra_mib() as extra:
        _passing(llm)
    sizes = (extra[0], 2 * _float32_mib(model.model.layers[0]), _float32_mib(model))
    return [str(num_layers), *(f"{size:,.0f}" for size in sizes)]


def _float32_mib(module: torch.nn.Module) -> float:
    return 4 * sum(weight.numel() for weight in module.parameters()) / 2**20


def main() -> None:
    print_hardware()
    _print_time()
    rows = []
    for num_layers in _DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_memory_row(Path(folder), num_layers))
    print_table(["Layers", "Peak extra MiB", "Two layers in float32", "The whole model"], rows)


if __name__ == "__main__":
    main()
