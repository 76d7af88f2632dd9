"""`vllm-toy reproduce`: picks a failure, and writes it as a script with its tensors."""

import argparse
import shlex
from pathlib import Path

from vllm_toy.cli.check import spec_flags
from vllm_toy.cli.output import print_json, progress
from vllm_toy.cli.tensor_files import open_case
from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.reproduction.folder import (
    EXTRACTS,
    SCRIPT,
    require_reproducible,
    write_reproduction,
)
from vllm_toy.report.terminal import say
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import Trace, file_of, load_trace
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import MANIFEST

_PRIVACY = "It holds no prompt text or token id, but activations can still reveal a prompt."


def run(args: argparse.Namespace) -> int:
    path = args.source.expanduser()
    if path.is_dir():
        path = _first_case(load_trace(path), args.request)
    elif args.request is not None:
        raise InputError(f"--request is for a trace, and {path} is not a directory")
    case = open_case(path, spec_flags(args), args.ignore).case
    require_reproducible(case)
    with progress("Checking") as update:
        finding = case.judge(update)
    folder = args.out.expanduser()
    write_reproduction(case, finding, folder, _origin_of(path))
    script = str(folder / SCRIPT)
    if args.json:
        found = {"verdict": finding.verdict, "causes": finding.causes}
        print_json({"folder": str(folder), "script": script, "case": str(path), **found})
    else:
        say(f"From {path}:")
        say(str(finding).partition("\n")[0], verdict=finding.verdict)
        say(f"Wrote {folder}. With torch and safetensors, run: python {shlex.quote(script)}")
        say(_PRIVACY)
    return 0


def _first_case(trace: Trace, request: str | None = None) -> Path:
    """Find the saved case of the first layer with a bug, or else with a loss of precision."""
    summary = summarise(trace, request=request)
    verdict = summary.verdict
    failures = [failure for layer in summary.layers for failure in layer.failures]
    for failure in failures:
        record = failure.example
        if failure.verdict == verdict and record.case and record.stage in EXTRACTS:
            return file_of(record, record.case)
    subject = trace.path if request is None else f"request {request}"
    if verdict not in (Verdict.BUG, Verdict.PRECISION_LOSS):
        raise InputError(f"{subject} has no failure to reproduce")
    if summary.whole_model.parts_with(verdict) and not summary.layers_with(verdict):
        raise InputError(
            f"{subject} has a {verdict} in parts of the model, and none in attention or RoPE; "
            "vllm-toy verify saves the case of a part"
        )
    if summary.parts_with(verdict) and not summary.layers_with(verdict):
        raise InputError(
            f"{subject} has a {verdict} only in the sampler, of which no case is saved, since a "
            "trace holds no token id"
        )
    raise InputError(
        f"no {verdict} of {subject} has a saved case of attention or RoPE; vllm-toy report has "
        "what is known of it"
    )


def _origin_of(case: Path) -> list[str]:
    """Say where a run found this case, without the model's path or the request."""
    if not (case.parent / MANIFEST).exists() or not case.name.endswith("-case.safetensors"):
        return []
    run = WorkerRun.open(case.parent)
    manifest = run.manifest
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    places = [f"In {each.layer}, {each.phase}." for each in run.records() if each.case == case.name]
    machine = f"Found on {manifest.device}, in {manifest.dtype}"
    return [f"{machine}, with {versions}." if versions else f"{machine}.", *places[:1]]
