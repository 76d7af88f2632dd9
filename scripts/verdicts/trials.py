"""Runs sound and faulty kernels, and lets every rule judge them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import vllm_toy
from scripts.verdicts import cases, kernels
from scripts.verdicts.activations import Layer
from scripts.verdicts.rules import RULES

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OURS = "vllm_toy"


@dataclass(frozen=True)
class Trial:
    case: cases.Case
    output: torch.Tensor
    kernel: str
    fault: cases.Fault | None = None
    extent: str = ""
    counts: bool = False  # The fault is above rounding.


@dataclass(frozen=True)
class Outcome:
    dtype: str
    kernel: str
    fault: cases.Fault | None
    extent: str
    counts: bool
    finding: vllm_toy.Finding
    alarms: dict[str, bool]


def _pick_layer(models: list[list[Layer]], rng: random.Random) -> Layer:
    model = rng.choice(models)
    return rng.choice(model)


def _pick_kernel(case: cases.Case, rng: random.Random) -> str:
    return rng.choice([name for name in kernels.SOUND if kernels.supports(name, case.spec)])


def sound(models: list[list[Layer]], seed: int) -> Iterator[Trial]:
    rng = random.Random(seed)
    while True:
        for dtype in DTYPES:
            layer = _pick_layer(models, rng)
            case = cases.draw(layer, dtype, rng.choice(cases.FEATURES), rng)
            kernel = _pick_kernel(case, rng)
            yield Trial(case, case.run(kernels.SOUND[kernel]), kernel)


def _run_with_fault(
    case: cases.Case,
    kernel: kernels.Kernel,
    fault: cases.Fault,
    changes: cases.Spec,
    struck: torch.Tensor,
) -> torch.Tensor:
    spoilt = fault.spoil(case.run(kernel, **changes))
    return spoilt.where(struck, case.run(kernel))


def faulty(models: list[list[Layer]], seed: int) -> Iterator[Trial]:
    """Faults are planted in all the sound kernels, the coarse ones too."""
    rng = random.Random(seed)
    while True:
        fault = rng.choice(cases.FAULTS)
        dtype = rng.choice(DTYPES)
        extent = rng.choice(cases.EXTENTS)
        layer = _pick_layer(models, rng)
        case = cases.draw(layer, dtype, rng.choice(fault.features), rng)
        changes = fault.changes(case, rng)
        if changes is None:
            continue
        name = _pick_kernel(case, rng)
        struck = cases.region(case, extent, rng)
        output = _run_with_fault(case, kernels.SOUND[name], fault, changes, struck)
        exact = _run_with_fault(case, kernels.exact, fault, changes, struck)
        counts = cases.counts(case.run(kernels.exact), exact, dtype)
        yield Trial(case, output, name, fault, extent, counts)


def judge(trial: Trial) -> Outcome:
    case = trial.case
    finding = vllm_toy.check_attention(case.query, case.key, case.value, trial.output, **case.spec)
    reference = case.run(kernels.exact)
    plain = case.run(kernels.eager)
    alarms = {OURS: finding.verdict == "bug"}
    alarms |= {name: not passes(trial.output, reference, plain) for name, passes in RULES.items()}
    dtype = str(case.query.dtype).removeprefix("torch.")
    return Outcome(dtype, trial.kernel, trial.fault, trial.extent, trial.counts, finding, alarms)
