"""Runs sound, coarse and faulty kernels, and lets every rule judge them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import vllm_toy
from scripts.benchmarks.verdicts import cases, faults, held_out_faults, held_out_kernels, kernels
from scripts.benchmarks.verdicts.activations import Layer
from scripts.benchmarks.verdicts.faults import Fault
from scripts.benchmarks.verdicts.rules import RULES

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
GROUPS = ("sound", "coarse", "faulty")
OUR_BUG = "vllm_toy, `bug`"
OUR_ALARM = "vllm_toy, `bug` or `precision_loss`"


@dataclass(frozen=True)
class Suite:
    fine: dict[str, kernels.Kernel]
    coarse: dict[str, kernels.Kernel]
    fitted_faults: tuple[Fault, ...]
    other_faults: tuple[Fault, ...]


TUNING = Suite(
    kernels.FINE, kernels.COARSE | {"two_pass": kernels.two_pass}, faults.FITTED, faults.LISTED
)
HELD_OUT = Suite(
    held_out_kernels.FINE, held_out_kernels.COARSE, held_out_faults.FITTED, held_out_faults.NAMELESS
)


@dataclass(frozen=True)
class Trial:
    case: cases.Case
    output: torch.Tensor
    kernel: str
    fault: Fault | None = None
    extent: str = ""


@dataclass(frozen=True)
class Outcome:
    dtype: str
    kernel: str
    fault: Fault | None
    extent: str
    finding: vllm_toy.Finding
    alarms: dict[str, bool]


@dataclass(frozen=True)
class Source:
    """Draws trials: calls of any shape and dtype or, if `decode`, single rows in bfloat16."""

    models: list[list[Layer]]
    suite: Suite
    decode: bool
    seed: int

    def trials(self, group: str) -> Iterator[Trial]:
        rng = random.Random(f"{self.seed} {group} {self.decode}")
        dtypes = (torch.bfloat16,) if self.decode else DTYPES
        if group == "coarse":  # In float32, a coarse kernel has nothing coarser to round to.
            dtypes = tuple(dtype for dtype in dtypes if dtype != torch.float32)
        for dtype in itertools.cycle(dtypes):
            if group == "faulty":
                yield self._faulty(dtype, rng)
            else:
                yield self._correct(
                    self.suite.fine if group == "sound" else self.suite.coarse, dtype, rng
                )

    @property
    def _features(self) -> tuple[str, ...]:
        return cases.DECODE_FEATURES if self.decode else cases.FEATURES

    def _case(self, dtype: torch.dtype, feature: str, rng: random.Random) -> cases.Case:
        layer = rng.choice(rng.choice(self.models))
        case = cases.draw(layer, dtype, feature, rng)
        return case.last_rows(1) if self.decode else case

    def _correct(
        self, choices: dict[str, kernels.Kernel], dtype: torch.dtype, rng: random.Random
    ) -> Trial:
        case = self._case(dtype, rng.choice(self._features), rng)
        name = _pick_kernel(choices, case, rng)
        return Trial(case, case.run(choices[name]), name)

    def _faulty(self, dtype: torch.dtype, rng: random.Random) -> Trial:
        """A fault that is above rounding, planted in a sound or in a coarse kernel."""
        choices = self.suite.fine | self.suite.coarse
        while True:
            fault = rng.choice(self.suite.fitted_faults + self.suite.other_faults)
            feature = rng.choice(fault.features)
            if feature not in self._features:
                continue
            case = self._case(dtype, feature, rng)
            faulty = fault.plant(case, rng)
            if faulty is None:
                continue
            extent = rng.choice(faults.EXTENTS)
            struck = faults.region(case, extent, rng)
            exact = case.run(kernels.exact)
            if faults.counts(exact, faulty(kernels.exact).where(struck, exact), dtype):
                name = _pick_kernel(choices, case, rng)
                output = faulty(choices[name]).where(struck, case.run(choices[name]))
                return Trial(case, output, name, fault, extent)


def _pick_kernel(choices: dict[str, kernels.Kernel], case: cases.Case, rng: random.Random) -> str:
    return rng.choice([name for name in choices if kernels.supports(name, case.spec)])


def judge(trial: Trial) -> Outcome:
    case = trial.case
    finding = vllm_toy.check_attention(**case.arguments(trial.output))
    reference = case.run(kernels.exact)
    plain = case.run(kernels.eager)
    alarms = {OUR_BUG: finding.verdict == "bug", OUR_ALARM: finding.verdict != "rounding"}
    alarms |= {name: not passes(trial.output, reference, plain) for name, passes in RULES.items()}
    dtype = str(case.query.dtype).removeprefix("torch.")
    return Outcome(dtype, trial.kernel, trial.fault, trial.extent, finding, alarms)
