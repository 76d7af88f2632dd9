"""`vllm-toy demo`: serves two small models, plants a fault in each, and shows both caught."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from vllm_toy.cli.output import print_json
from vllm_toy.cli.request_files import open_picture
from vllm_toy.demo import scenes
from vllm_toy.demo.inputs import house
from vllm_toy.errors import UnsupportedError
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.json_output import as_json
from vllm_toy.report.terminal import print_view, say
from vllm_toy.report.trace_view import TraceView
from vllm_toy.report.verify_view import VerifyView
from vllm_toy.results.report import ExitCode, Report, conclude
from vllm_toy.results.summary import Summary, summarise
from vllm_toy.trace.engine_runs import from_line
from vllm_toy.trace.reader import load_trace


def run(args: argparse.Namespace) -> int:
    """Exit with 0 if the sound runs pass, and each planted fault is blamed in its place alone."""
    picture = house() if args.image is None else open_picture(args.image)
    folder = Path(tempfile.mkdtemp(prefix="vllm-toy-demo-"))
    picture.save(folder / scenes.PICTURE)
    summaries: dict[str, Summary] = {}

    def show(trace: str, *introduction: str) -> None:
        summary = summarise(load_trace(folder / trace))
        summaries[trace] = summary
        if not args.json:
            say(*introduction, "")
            print_view(_view(summary))
            say("")

    _run_scene("smolvlm", folder, f"1/4 Serving {scenes.SMOLVLM} (a first run downloads 0.5 GB)")
    answer = (folder / scenes.ANSWER).read_text("utf-8").strip()
    show("smolvlm", f"Question: {scenes.QUESTION}", f"Answer: {answer}")
    found = from_line((folder / scenes.VERIFICATION).read_bytes(), Report)
    verified = VerifyView(found, conclude(found))
    if not args.json:
        say(f"2/4 The same engine, with a fault PLANTED ON PURPOSE in {scenes.FAULTY_MLP}:")
        say(f"its output is {scenes.MLP_GAIN - 1:.0%} too large. `verify` looks at every part.", "")
        print_view(verified)
        say("")
    _run_scene("pixtral", folder, "3/4 Serving a small generated Pixtral")
    show("pixtral", "Its weights are random, so it has nothing to say, but its attention is sharp.")
    show(
        "planted",
        f"4/4 The same engine, with a fault PLANTED ON PURPOSE in {scenes.FAULTY_LAYER}:",
        "patches there attend across image boundaries.",
    )

    caught = _blames_the_planted_mlp(found) and _blames_the_planted_fault(summaries["planted"])
    sound = _passes(summaries["smolvlm"]) and _passes(summaries["pixtral"])
    if args.json:
        reports = {name: as_json(_view(each)) for name, each in summaries.items()}
        reports["verified"] = as_json(verified)
        print_json({"answer": answer, "caught": caught, "traces": str(folder), **reports})
    else:
        if caught:
            say("Both planted faults were caught, each in its own place alone.")
        else:
            say("A planted fault was NOT blamed correctly.")
        say(f"The traces and vLLM's logs are in {folder}")
    return ExitCode.PASSED if caught and sound else ExitCode.FAILED


def _run_scene(scene: str, folder: Path, title: str) -> None:
    """Run a scene in a process of its own, whose logs go to a file."""
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    log = folder / f"{scene}.log"
    start = time.monotonic()
    console.print(f"{title} ...")
    with (
        log.open("wb") as output,
        console.status("Starting vLLM and generating; this takes about a minute"),
    ):
        command = [sys.executable, "-m", scenes.__name__, scene, str(folder)]
        failed = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT).returncode
    if failed:
        errors = [line for line in log.read_text(errors="replace").splitlines() if "Error" in line]
        reason = errors[-1].strip() if errors else "no reason given"
        raise UnsupportedError(f"vLLM stopped: {reason} (the log is {log})")
    console.print(f"Done in {time.monotonic() - start:.0f} s.\n")


def _blames_the_planted_fault(summary: Summary) -> bool:
    blamed = {each.layer.name: each.causes[0] for each in summary.layers_with(Verdict.BUG)}
    return blamed == {scenes.FAULTY_LAYER: "mask_dropped"}


def _blames_the_planted_mlp(found: Report) -> bool:
    blamed = [part.name for part in found.parts if part.finding.verdict == Verdict.BUG]
    return blamed == [scenes.FAULTY_MLP]


def _passes(summary: Summary) -> bool:
    return conclude(summary.report).exit_code == ExitCode.PASSED


def _view(summary: Summary) -> TraceView:
    return TraceView(summary, conclude(summary.report))
