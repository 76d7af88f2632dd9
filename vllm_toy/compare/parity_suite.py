"""Runs the cases of `vllm-toy parity` on a device, and has the oracle judge what they computed."""

import importlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.compare.parity_cases import THETA, ParityCase, prepare
from vllm_toy.errors import is_out_of_memory
from vllm_toy.ops import hpu
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.op import ROPE, rope_tensors
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.results.report import PartResult, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.settings import Settings
from vllm_toy.trace.parity import digest, image_rows
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Layer, Manifest, Record, RowKey, installed_versions
from vllm_toy.trace.writer import TraceWriter

_CHECKED_ROWS = 1024


@dataclass
class CaseResult:
    """The oracle's findings on one case, or the error that its kernel raised."""

    name: str
    seconds: float = 0.0  # Of the second run. The first may compile.
    findings: dict[str, Finding] = field(default_factory=dict)  # By the op's name.
    error: str | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = [finding.verdict for finding in self.findings.values()]
        # An op that could not be judged must not hide behind the other.
        if self.error or Verdict.UNCHECKED in verdicts:
            return Verdict.BUG
        return worst_of(verdicts)


class _TimedRun(NamedTuple):
    tensors: dict[str, Tensor]  # The intermediates by name, on the host.
    seconds: float


def why_absent(device: str) -> str | None:
    """Say why this machine cannot use a device, or None if it can."""
    if device == "cuda" and not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if device == "hpu":
        try:
            importlib.import_module("habana_frameworks.torch")
        except (ImportError, OSError) as error:
            return f"there is no HPU, because Habana's PyTorch bridge does not import ({error})"
        if not torch.get_device_module("hpu").is_available():
            return "Habana's PyTorch bridge finds no HPU"
    return None


def recorder_for(directory: str, device: torch.device, cases: Sequence[ParityCase]) -> Recorder:
    """Start a trace with a layer for each case, so that `diff` can compare two devices."""
    layers = [Layer(case.name, "vision", index, case.num_heads) for index, case in enumerate(cases)]
    manifest = Manifest(
        model="parity suite",
        device=_describe(device),
        dtype="several dtypes",
        layers=tuple(layers),
        versions=installed_versions(),
        started=time.time(),
    )
    return Recorder(TraceWriter(directory, manifest, Settings.shadow_max_size))


@torch.inference_mode()
def run_case(
    case: ParityCase, device: torch.device, recorder: Recorder | None = None
) -> CaseResult:
    """Run one case, judge its RoPE and its attention, and add both to `recorder`."""
    try:
        run = _run_timed(case, device)
    except Exception as error:  # One case that a kernel rejects should not hide the others.
        if is_out_of_memory(error):  # That says nothing about the kernel.
            raise
        return _raised(case, error, recorder)
    result = CaseResult(case.name, run.seconds)

    def judge(check: Case, parity: Mapping[int, RowKey] | None = None) -> None:
        finding = check.judge()
        result.findings[check.op.name] = finding
        if recorder is not None:
            recorder.add(_record(case, check, finding), check, parity=parity)

    judge(_rope_check(case, run.tensors))
    judge(_attention_check(case, run.tensors), parity=_row_keys(case))
    return result


def parity_report(device: torch.device, results: Sequence[CaseResult]) -> Report:
    """Report on the suite, with a part for each case."""
    beyond = (
        f"attention beyond a sample of {_CHECKED_ROWS:,} rows in each case",
        "vLLM's kernels, or any model",
    )
    return Report(
        device=_describe(device),
        parts=tuple(PartResult(each.name, "case", Finding(each.verdict)) for each in results),
        unchecked=tuple(Skipped(Reason.OUT_OF_SCOPE, what) for what in beyond),
    )


def _run_timed(case: ParityCase, device: torch.device) -> _TimedRun:
    compute = prepare(case, device)
    for _ in range(2):
        start = time.perf_counter()
        intermediates = compute()
        if device.type == "hpu":
            hpu.end_graph()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
    tensors = {name: x.cpu() for name, x in intermediates._asdict().items()}
    return _TimedRun(tensors, seconds)


def _rope_check(case: ParityCase, tensors: Mapping[str, Tensor]) -> Case[RopeSpec]:
    spec = RopeSpec(grids=case.grids, theta=THETA, interleaved=case.interleaved)
    return Case(ROPE, rope_tensors(tensors, case.num_patches), spec, Numbering())


def _attention_check(case: ParityCase, tensors: Mapping[str, Tensor]) -> Case[AttentionSpec]:
    # Padding is one more sequence, none of whose rows is checked.
    num_padding = len(tensors["query"]) - case.num_patches
    seq_lens = [*case.seq_lens, num_padding] if num_padding else case.seq_lens
    spec = AttentionSpec(
        layout="NHD",
        seq_lens=torch.tensor(seq_lens),
        rows=sample_rows(case.seq_lens, _CHECKED_ROWS),
    )
    return Case(ATTENTION, tensors, spec, Numbering())


def _row_keys(case: ParityCase) -> dict[int, RowKey]:
    """Key a case's rows for `diff`. Its name and an image's number stand in for pixels."""
    keys = [digest(f"{case.name} {image}".encode()) for image in range(len(case.grids))]
    return image_rows(zip(keys, case.seq_lens, strict=True))


def _record(case: ParityCase, check: Case, finding: Finding) -> Record:
    return Record(case.name, kind="vision", stage=check.op.name, phase="vision", finding=finding)


def _raised(case: ParityCase, error: Exception, recorder: Recorder | None) -> CaseResult:
    """Record a kernel's exception as a bug."""
    result = CaseResult(case.name, error=f"{type(error).__name__}: {error}")
    if recorder is not None:
        finding = Finding(Verdict.BUG, ("unexplained",), evidence=(f"It raised {result.error}",))
        empty = Case(ATTENTION, {}, AttentionSpec())
        recorder.add(_record(case, empty, finding), empty)
    return result


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    return f"{device.type} ({torch.get_device_module(device).get_device_name()})"
