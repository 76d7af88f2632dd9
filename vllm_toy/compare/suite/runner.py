"""Times a case on a device, and has the oracle judge what it computed."""

import importlib
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_toy.compare.suite.cases import CASES, THETA, ParityCase
from vllm_toy.compare.suite.routes import prepare
from vllm_toy.ops import hpu
from vllm_toy.oracle.attention.problem import sample_rows
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.settings import Settings
from vllm_toy.trace.cases import Case, rope_tensors
from vllm_toy.trace.parity import digest, image_rows
from vllm_toy.trace.recorder import Recorder, installed_versions
from vllm_toy.trace.schema import Layer, Manifest, Record, Stage
from vllm_toy.trace.writer import TraceWriter

_CHECKED_ROWS = 1024


@dataclass
class Result:
    name: str
    seconds: float = 0.0  # Of the second run. The first may compile.
    findings: dict[Stage, Finding] = field(default_factory=dict)
    error: str | None = None

    @property
    def verdict(self) -> Verdict:
        # A stage that could not be judged must not hide behind the other.
        verdicts = [finding.verdict for finding in self.findings.values()]
        return Verdict.BUG if self.error or Verdict.UNCHECKED in verdicts else worst_of(verdicts)


def why_absent(device: str) -> str | None:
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


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    return f"{device.type} ({torch.get_device_module(device).get_device_name()})"


def recorder_for(directory: str, device: torch.device) -> Recorder:
    layers = tuple(
        Layer(case.name, "vision", index, case.num_heads) for index, case in enumerate(CASES)
    )
    manifest = Manifest(
        "parity suite",
        describe(device),
        "several dtypes",
        layers,
        versions=installed_versions(),
        started=time.time(),
    )
    return Recorder(TraceWriter(directory, manifest, Settings.shadow_max_size))


def _timed(case: ParityCase, device: torch.device) -> tuple[dict[str, Tensor], float]:
    compute = prepare(case, device)
    for _ in range(2):
        start = time.perf_counter()
        tensors = compute()
        if device.type == "hpu":
            hpu.end_graph()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
    return {name: x.cpu() for name, x in tensors.items()}, seconds


@torch.inference_mode()
def run_case(case: ParityCase, device: torch.device, recorder: Recorder | None = None) -> Result:
    try:
        tensors, seconds = _timed(case, device)
    except Exception as error:  # One case that a kernel rejects should not hide the others.
        result = Result(case.name, error=f"{type(error).__name__}: {error}")
        if recorder is not None:
            finding = Finding(
                Verdict.BUG, ("unexplained",), evidence=(f"It raised {result.error}",)
            )
            recorder.add(
                Record(case.name, "vision", "attention", "vision", finding), Case("attention", {})
            )
        return result
    lengths = case.seq_lens
    padding = len(tensors["query"]) - sum(lengths)
    rope = {"grids": case.grids, "theta": THETA, "interleaved": case.interleaved}
    spec = {
        "seq_lens": torch.tensor([*lengths, padding] if padding else lengths),
        "rows": sample_rows(lengths, _CHECKED_ROWS),
    }
    result = Result(case.name, seconds)
    for check, keys in (
        (Case("rope", rope_tensors(tensors, sum(lengths)), rope, Numbering()), []),
        (
            Case("attention", tensors | spec, {"layout": "NHD"}, Numbering()),
            [
                (digest(f"{case.name} {image}".encode()), length)
                for image, length in enumerate(lengths)
            ],
        ),
    ):
        result.findings[check.stage] = finding = check.check()
        if recorder is not None:
            recorder.add(
                Record(case.name, "vision", check.stage, "vision", finding),
                check,
                parity=image_rows(keys),
            )
    return result
