"""`verify` without a reference: false alarms on sound engines, and faults that are caught.

The host's prefill and decode round almost alike, so every engine here is made to round differently
in each step. With a float8 cache, decode also gets float8's error once more, as it does where only
decode reads the cache.
"""

import argparse
import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from safetensors.torch import load_file, save_file

import vllm_toy
from scripts.benchmarks.measuring import print_hardware, print_table
from tests.support.chatglm import write_chatglm
from tests.support.checkpoints import SMOLLM, write_decoder
from tests.support.in_process import in_process
from tests.verify import inconsistent
from vllm_toy.results.report import Report
from vllm_toy.results.skipped import Reason
from vllm_toy.verification.workload import plan

FAULTS = ("in_decode", "in_the_cache", "in_the_batch")


class Model(NamedTuple):
    family: str
    layers: int = 2
    dtype: str = "bfloat16"
    cache: str = "auto"
    sharpness: float = 1.0  # A gain on the queries. Sharp attention makes a deep model chaotic.
    experts_per_token: int | None = None


SETS = {
    "development": [
        Model("mixtral", 4),
        Model("mixtral", 4, experts_per_token=1),
        Model("deepseek_v3", 4),
        Model("chatglm"),
        Model("chatglm", cache="fp8"),
        Model("llama", 8),
        Model("llama", 8, sharpness=2),
        Model("llama", 8, sharpness=4),
        Model("llama", sharpness=16),
    ],
    "held-out": [
        Model("qwen3_moe", 4),
        Model("qwen3_moe", experts_per_token=1),
        Model("qwen3_moe", dtype="float16", cache="fp8"),
        Model("qwen3_next", 4),
        Model("qwen3", dtype="float16"),
        Model("qwen2", 4, cache="fp8"),
        Model("qwen2", 6, sharpness=3),
        Model("granite_scaled", 4, sharpness=4),
        Model("gemma3", 4),
        Model("opt", dtype="float32"),
    ],
    "trained": [Model(SMOLLM)],
}


def written(model: Model, folder: Path) -> Path | str:
    if model.family == SMOLLM:
        return SMOLLM
    if model.family == "chatglm":
        return write_chatglm(folder, num_layers=model.layers)
    experts = {"num_experts_per_tok": model.experts_per_token} if model.experts_per_token else {}
    write_decoder(folder, model.family, num_hidden_layers=model.layers, **experts)
    path = folder / "model.safetensors"
    weights = load_file(path)
    save_file({n: x * model.sharpness if "q_proj" in n else x for n, x in weights.items()}, path)
    return folder


def runs_of(
    llm: Any, model: Model, fault: str, seeds: int, quick: bool
) -> Iterator[tuple[str, Report]]:
    for seed in range(seeds):
        with inconsistent.rounding_differently(llm, seed, model.cache == "fp8"):
            yield "sound", vllm_toy.verify(llm, reference=False, quick=quick)
    if layers := inconsistent.attention_layers(llm):
        with contextlib.ExitStack() as planted:
            planted.enter_context(inconsistent.rounding_differently(llm, 0, model.cache == "fp8"))
            for layer in layers:  # A kernel's fault is in every layer.
                planted.enter_context(getattr(inconsistent, fault)(layer))
            yield fault, vllm_toy.verify(llm, reference=False, quick=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), metavar="SET")
    parser.add_argument("--seeds", type=int, default=1, help="sound runs of each model")
    parser.add_argument("--quick", action="store_true", help="sound runs send the small workload")
    args = parser.parse_args()
    print_hardware()
    rows = []
    for name in args.sets:
        counts: Counter[tuple[bool, str]] = Counter()
        for model, fault in zip(SETS[name], itertools.cycle(FAULTS)):
            options = {"dtype": model.dtype, "kv_cache_dtype": model.cache, "enforce_eager": True}
            with (
                tempfile.TemporaryDirectory() as folder,
                # These requests get no twins.
                mock.patch.multiple(plan, sampling_steps=lambda _: (), text_steps=lambda _: ()),
                in_process(written(model, Path(folder)), max_model_len=512, **options) as llm,
            ):
                for run, found in runs_of(llm, model, fault, args.seeds, args.quick):
                    result = "bug" if found.outputs.verdict == "bug" else "agrees"
                    result = "too noisy" if found.skipped_for(Reason.TOO_NOISY) else result
                    counts[run == "sound", result] += 1
                    print("Run:", *model, run, result, "|", *found.outputs.evidence, flush=True)
        for is_sound, kind in ((True, "sound"), (False, "faulty")):
            results = (counts[is_sound, x] for x in ("bug", "agrees", "too noisy"))
            rows.append([name, kind, *map(str, results)])
    print_table(["Models", "Runs", "`bug`", "Agrees", "Too noisy"], rows)


if __name__ == "__main__":
    main()
