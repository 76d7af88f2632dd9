"""What the reference costs, beside one plain float32 pass of transformers over the same tokens.

    python -m scripts.benchmarks.whole_model.cost [smollm] [granite] [long] [large]

The engine records once and is gone. Judging then takes turns with the plain pass, whose weights
are in memory and which computes logits only where they were judged.
"""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers as tf

from scripts.benchmarks.measuring import (
    interleave,
    peak_extra_mib,
    print_hardware,
    print_table,
    ratio,
)
from tests.support import checkpoints
from tests.support.in_process import in_process
from vllm_toy.integration.frontends import OfflineFrontend
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.results.report import Report
from vllm_toy.trace.engine_runs import RecordedRun, new_run_folder
from vllm_toy.verification.asking import EngineAsker
from vllm_toy.verification.estimate import ModelSize, RequestSize, estimate
from vllm_toy.verification.exchange import Watchdog
from vllm_toy.verification.forecast import size_of
from vllm_toy.verification.judge_run import judge_run
from vllm_toy.verification.machine import capacity_of
from vllm_toy.verification.workload.builder import prose

_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CONTEXT = 32768
# Four query heads to a KV head, as in Llama 3 8B.
_GROUPED = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8}
_GROUPED |= {"num_key_value_heads": 2, "max_position_embeddings": 2 * _CONTEXT}
_LIKE_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_LIKE_8B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256}
# From their published configurations.
_LARGE = {
    "Llama 3 8B": ModelSize(
        32, 4096, 4096, 1024, 128256, 6_980_000_000, 6_980_000_000, 872_000_000
    ),
    "Llama 3 70B": ModelSize(
        80, 8192, 8192, 1024, 128256, 68_450_000_000, 68_450_000_000, 3_423_000_000
    ),
    "DeepSeek V3, 671B": ModelSize(
        61, 7168, 16384, 576, 129280, 669_200_000_000, 35_700_000_000, 2_334_000_000
    ),
}


@contextlib.contextmanager
def recorded(
    model: object, prompts: Sequence[object] | None, context: int | None = None, **options: object
) -> Iterator[RecordedRun]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = new_run_folder(Path(scratch), 1)
        with in_process(model, dtype="bfloat16", enforce_eager=True, **options) as llm:
            asker = EngineAsker(OfflineFrontend(llm), Watchdog(3600))
            run = asker.ask(folder, prompts, (), False, context, quick=False)
        del llm, asker
        yield RecordedRun(run, folder)


def passing(run: RecordedRun) -> Report:
    found = judge_run(run, None)
    if found.verdict != "rounding" or found.parts_checked < len(found.parts):
        raise SystemExit(f"The cost of this run would mean nothing:\n{found}")
    return found


def _timed(run: RecordedRun, rounds: int) -> tuple[list[float], list[float]]:
    """Return the seconds of judging, and of the plain pass, in each round."""
    model = tf.AutoModelForCausalLM.from_pretrained(run.run.model, dtype=torch.float32)
    found: list[Report] = []

    @torch.inference_mode()
    def plain_pass() -> None:
        for answer, request in zip(run.run.answers, found[0].requests, strict=True):
            tokens = torch.tensor([[*answer.prompt, *answer.generated[:-1]]])
            model(tokens, use_cache=False, logits_to_keep=torch.tensor(request.positions))

    seconds = interleave({"judge": lambda: found.append(passing(run)), "pass": plain_pass}, rounds)
    return seconds["judge"], seconds["pass"]


def _disk(run: RecordedRun) -> int:
    return sum(path.stat().st_size for path in run.folder.iterdir())


def _trained(name: str, rounds: int) -> None:
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(prose(256, str(seed)))[:256] for seed in range(8)]
    with recorded(name, prompts) as run:
        judging, plain = _timed(run, rounds)
    row = [name, f"{statistics.median(judging):.1f}", ratio(judging, plain)]
    print_table(["8 prompts of 256 tokens", "Seconds", "Over one plain pass (at most 4)"], [row])


def _long(rounds: int) -> None:
    """The peer for the disk keeps every row, here of a shorter prompt, and is scaled up."""
    short = 2048
    options = {"max_model_len": _CONTEXT + 64, "max_num_batched_tokens": short}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_decoder(Path(folder), "llama", **_GROUPED)
        tokens = [token % 256 + 16 for token in prose(_CONTEXT, "long").encode()[:_CONTEXT]]
        with recorded(folder, [tokens[:short]], **options) as run:
            all_rows = _disk(run) * _CONTEXT / short
        with recorded(folder, [tokens], **options) as run:
            with peak_extra_mib() as extra:
                passing(run)
            judging, plain = _timed(run, rounds)
            disk = _disk(run)
    rows = [
        ["Time over one plain pass", ratio(judging, plain), "0.5"],
        ["Disk over that of all rows", f"{disk / all_rows:.3f}", "0.1"],
        ["Peak extra MiB", f"{extra[0]:,.0f}", ""],
    ]
    print_table([f"{_CONTEXT:,} tokens", "Measured", "At most"], rows)


def _large(num_layers: int) -> None:
    """Measure the built-in workload on layers of an 8B model, and estimate it for whole ones."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_decoder(Path(folder), "llama", num_hidden_layers=num_layers, **_LIKE_8B)
        with recorded(folder, None) as run, peak_extra_mib() as extra:
            (seconds,) = interleave({"judge": lambda: passing(run)}, 1)["judge"]
            disk = _disk(run)
        stored = run.run.checkpoint
        assert stored is not None
        size = size_of(ReferenceModel(Checkpoint(stored.source), stored.formats), has_path=True)
    requests = [RequestSize(len(x.prompt), len(x.generated), x.depth) for x in run.run.answers]
    rate = capacity_of(torch.device("cpu")).flops
    name = f"{num_layers} layers of an 8B model"
    rows = [[f"{name}, measured", f"{seconds / 60:.1f}", f"{extra[0] / 1024:.1f}", _gib(disk)]]
    for title, model in {name: size, **_LARGE}.items():
        cost = estimate(model, requests, is_eager=True, flops=rate)
        rows.append([title, f"{cost.seconds / 60:.1f}", _gib(cost.memory), _gib(cost.disk)])
    print(f"{sum(map(sum, requests))} tokens; {rate / 1e9:.0f} GFLOP/s")
    print_table(["The built-in workload", "Minutes", "Memory, GiB", "Disk, GiB"], rows)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["smollm", "granite", "long", "large"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=4, help="of the 8B model")
    args = parser.parse_args()
    print_hardware()
    parts = {
        "smollm": lambda: _trained(checkpoints.SMOLLM, args.rounds),
        "granite": lambda: _trained(_GRANITE, args.rounds),
        "long": lambda: _long(args.rounds),
        "large": lambda: _large(args.layers),
    }
    for name in args.parts:
        parts[name]()


if __name__ == "__main__":
    main()
