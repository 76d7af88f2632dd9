"""The commands' time and memory at their largest: a million findings, and `inspect`."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.benchmarks.measuring import print_hardware, print_table
from tests.support.checkpoints import SMOLLM
from vllm_toy.oracle.finding import Finding, Location, Verdict
from vllm_toy.trace.schema import RECORDS, Layer, Manifest, Record, to_line
from vllm_toy.trace.writer import TraceWriter

# A child of this large process would inherit its peak memory, so a small one does the measuring.
_MEASURE = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
sys.exit(code)
"""


def write_trace(folder: Path, copies: int) -> Path:
    """`copies` times 10,000 sampled checks of 80 layers with 64 heads."""
    layers = tuple(Layer(f"model.layers.{n}.self_attn.attn", "decoder", n, 64) for n in range(80))
    run, draw = (
        TraceWriter(folder, Manifest("large", "cpu", "bfloat16", layers), 2**40).path,
        random.Random(0),
    )
    lines = []
    for n in range(10_000):
        first, ratios = n // 80 % 8 * 8, tuple(draw.random() / 2 for _ in range(8))
        finding = Finding(
            Verdict.ROUNDING,
            worst=Location(0, first, 2 ** draw.randrange(17)),
            rows=8,
            head_ratios=ratios,
        )
        lines.append(
            to_line(Record(layers[n % 80].name, "decoder", "attention", "decode", finding, first))
        )
    with (run / RECORDS).open("wb") as file:
        for _ in range(copies):
            file.writelines(lines)
    return folder


def command(name: str, *arguments: object) -> list[str]:
    start = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-c", _MEASURE, sys.executable, "-m", "vllm_toy.cli", *map(str, arguments)]
    )
    return [name, f"{time.perf_counter() - start:.2f}", f"{int(peak):,}"]


def seconds_to_open(page: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("#detail h2")
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, page = Path(name), Path(name, "page.html")
        rows = [
            command("`--help`", "--help"),
            command("`report`, 10,000 findings", "report", write_trace(folder / "small", 1)),
            command("`report`, a million findings", "report", write_trace(folder / "large", 100)),
            command("The same with `--html`", "report", folder / "large", "--html", page),
            command(
                "`inspect`, SmolLM2 on 128 tokens",
                "inspect",
                SMOLLM,
                "--prompt",
                " the" * 128,
                "--save",
                folder / "inspect",
            ),
        ]
        print_hardware()
        print_table(["Command", "Seconds", "Peak MiB"], rows)
        print(f"The page has {os.path.getsize(page) / 1e6:.1f} MB.")
        if shutil.which("chromium"):
            print(f"Chromium opens it in {seconds_to_open(page):.2f} s.")


if __name__ == "__main__":
    main()
