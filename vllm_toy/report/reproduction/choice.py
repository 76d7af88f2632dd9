"""Picks the failure of a trace to reproduce, and says where a case was found."""

from pathlib import Path

from vllm_toy.errors import InputError
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.reproduction.folder import EXTRACTS
from vllm_toy.results.summary import summarise
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import MANIFEST


def first_case(trace: Trace, request: str | None = None) -> Path:
    """Of the first layer with a bug that has one. Without any bug, of lost precision."""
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
    raise InputError(
        f"no {verdict} of {subject} has a saved case of attention or RoPE; vllm-toy report has "
        "what is known of it"
    )


def origin_of(case: Path) -> list[str]:
    """What a run knows of one of its files. It leaves out the model's path and the request."""
    if not (case.parent / MANIFEST).exists() or not case.name.endswith("-case.safetensors"):
        return []
    run = WorkerRun.open(case.parent)
    manifest = run.manifest
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    places = [f"In {each.layer}, {each.phase}." for each in run.records() if each.case == case.name]
    machine = f"Found on {manifest.device}, in {manifest.dtype}"
    return [f"{machine}, with {versions}." if versions else f"{machine}.", *places[:1]]
