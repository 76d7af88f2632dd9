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


def _pick_kernel(case: cases.Case, rng: random.Random) -> str:
    return rng.choice([name for name in kernels.SOUND if kernels.supports(name, case.spec)])


def sound(models: list[list[Layer]], seed: int) -> Iterator[Trial]:
    rng = random.Random(seed)
    while True:
        for dtype in DTYPES:
            case = cases.draw(
                rng.choice(rng.choice(models)), dtype, rng.choice(cases.FEATURES), rng
            )
            kernel = _pick_kernel(case, rng)
            yield Trial(case, case.run(kernels.SOUND[kernel]), kernel)


def faulty(models: list[list[Layer]], seed: int) -> Iterator[Trial]:
    """Faults are planted in all the sound kernels, the coarse ones too."""
    rng = random.Random(seed)
    while True:
        fault, dtype, extent = (
            rng.choice(cases.FAULTS),
            rng.choice(DTYPES),
            rng.choice(cases.EXTENTS),
        )
        case = cases.draw(rng.choice(rng.choice(models)), dtype, rng.choice(fault.features), rng)
        if (changes := fault.changes(case, rng)) is None:
            continue
        name, struck = _pick_kernel(case, rng), cases.region(case, extent, rng)
        output, exact = (
            fault.spoil(case.run(kernel, **changes)).where(struck, case.run(kernel))
            for kernel in (kernels.SOUND[name], kernels.exact)
        )
        counts = cases.counts(case.run(kernels.exact), exact, dtype)
        yield Trial(case, output, name, fault, extent, counts)


def judge(trial: Trial) -> Outcome:
    case = trial.case
    finding = vllm_toy.check_attention(case.query, case.key, case.value, trial.output, **case.spec)
    reference, plain = case.run(kernels.exact), case.run(kernels.eager)
    alarms = {OURS: finding.verdict == "bug"}
    alarms |= {name: not passes(trial.output, reference, plain) for name, passes in RULES.items()}
    dtype = str(case.query.dtype).removeprefix("torch.")
    return Outcome(dtype, trial.kernel, trial.fault, trial.extent, trial.counts, finding, alarms)
