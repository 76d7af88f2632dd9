"""What shadow mode adds to a short offline job, from the start of Python to its exit."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.measuring import interleave, print_hardware, print_table, ratio
from tests.support.checkpoints import SMOLLM
from tests.support.inputs import PROMPTS
from vllm_toy import load_trace
from vllm_toy.results.summary import summarise

JOB = f"""
import sys
import vllm_toy

vllm_toy.enable(shadow=sys.argv[1] or None)
from vllm import LLM, SamplingParams

llm = LLM({SMOLLM!r}, max_model_len=256)
prompts = [f"{{number}}. {{prompt}}" for number, prompt in enumerate(4 * {PROMPTS!r})]
llm.generate(prompts, SamplingParams(max_tokens=64, ignore_eos=True))
"""


def run_job(trace: Path | None) -> None:
    job = subprocess.run([sys.executable, "-c", JOB, trace or ""], capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"The job failed:\n{job.stdout[-3000:]}{job.stderr[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traces = (Path(folder, str(number)) for number in itertools.count())
        work = {"off": lambda: run_job(None), "on": lambda: run_job(next(traces))}
        seconds = interleave(work, args.rounds)
        found = [load_trace(path) for path in sorted(Path(folder).iterdir())]
        rows = [
            ("Time with shadow mode, over without", ratio(seconds["on"], seconds["off"])),
            *((f"Seconds, {x}", ", ".join(f"{y:.1f}" for y in seconds[x])) for x in seconds),
            ("Verdicts", ", ".join(str(summarise(trace).verdict) for trace in found)),
            (
                "Tokens checked through the whole model",
                ", ".join(str(trace.runs[0].status.part_tokens) for trace in found),
            ),
        ]
    print_hardware()
    print_table(["16 prompts, 64 tokens each", "SmolLM2"], rows)


if __name__ == "__main__":
    main()
