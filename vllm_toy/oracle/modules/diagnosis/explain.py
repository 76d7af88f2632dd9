"""Tries each kind of fault on a wrong part, and words the simplest that fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from vllm_toy.oracle.finding import NO_KNOWN_FAULT, Explanation
from vllm_toy.oracle.modules.diagnosis import (
    activation,
    attention_faults,
    attention_stages,
    float8,
    glue,
    logits,
    plain_faults,
    state,
    weight_faults,
)
from vllm_toy.oracle.modules.diagnosis.attention_stages import Stage
from vllm_toy.oracle.modules.diagnosis.experts import Routed
from vllm_toy.oracle.modules.diagnosis.isolated import Isolated, isolated
from vllm_toy.oracle.modules.diagnosis.target import FailingPart, Fit, Target
from vllm_toy.oracle.modules.diagnosis.weight_faults import RankShares
from vllm_toy.oracle.wording import numbered
from vllm_toy.reference.layout import PartKind
from vllm_toy.reference.source import attributed

_AS_GOOD = 1.15  # Fits whose misfits differ by less than this factor cannot be told apart.
_PERFECT = 1.2  # A misfit that no later fit could improve on.
_MAX_RIVALS = 3


class Explained(NamedTuple):
    explanations: Sequence[Explanation]  # Best first.
    ranks: tuple[int, ...] = ()  # If the fault lies in the shares of only these.


@torch.no_grad()
def explain(failure: FailingPart) -> Explained:
    search = None
    try:
        search = _Search(failure, Target.of(failure), plain_faults.evident(failure))
        search.run()
        return search.result()
    except Exception as error:
        # An unknown family's code may refuse a fault that is tried on it. The part stays wrong.
        return Explained((search and search.found()) or [broke_off(error)])


def broke_off(error: Exception) -> Explanation:
    evidence = f"The search for a cause broke off: {attributed(error)}."
    return Explanation(NO_KNOWN_FAULT.cause, evidence)


@dataclass
class _Search:
    failure: FailingPart
    target: Target
    settled: Sequence[Explanation]  # Causes that need no fit of ours.
    # The fits that hold. Each round has more freedom than the one before, so it must do better.
    rounds: list[list[Fit]] = field(default_factory=list)
    guess: Explanation | None = None
    stage: Stage | None = None
    ranks: tuple[int, ...] = ()
    untried: Sequence[str] = ()  # Weights that are too large to try faults on.

    @property
    def is_done(self) -> bool:
        fits = (fit for fits in self.rounds for fit in fits)
        return bool(self.settled) or any(fit.misfit <= _PERFECT for fit in fits)

    def attempt(self, fits: Iterable[Fit]) -> None:
        """Try one round of faults. `fits` is lazy, and is not run once the cause is known."""
        if not self.is_done:
            self.rounds.append([fit for fit in fits if fit.holds])

    def run(self) -> None:
        failure = self.failure
        target = self.target
        if failure.may_rerun:
            with isolated(failure, target) as part:
                self._search(part)
        else:
            self._search(None)
        self.attempt(plain_faults.general(failure, target))
        if self.settled or any(self.rounds):
            return
        if failure.spec.kind == PartKind.LINEAR_ATTENTION:
            self.guess = state.stale(failure) or self.guess
        if self.stage is None or not (self.stage.is_in_kernel or self.stage.may_be_rope):
            self.guess = self.guess or plain_faults.unrelated(failure, target)

    def _search(self, part: Isolated | None) -> None:
        failure = self.failure
        kind = failure.spec.kind
        call = None
        if part is not None and kind in (PartKind.ATTENTION, PartKind.MLA):
            call = attention_faults.only_call(part)
        if part is not None and call is not None:
            self.stage = attention_stages.locate(part, call)
        if self.stage is not None:
            self.settled = self.stage.explanations or self.settled
            self.ranks = self.stage.ranks
        routed = Routed.of(part) if part is not None and kind == PartKind.EXPERTS else None

        if routed is not None:
            self.attempt(routed.scaled())
        self.attempt(plain_faults.simple(failure, self.target))
        if kind == PartKind.GLUE:
            self.attempt(glue.fits(failure, self.target))
        if kind == PartKind.LOGITS and failure.may_rerun:
            self.attempt(logits.fits(failure, self.target))
        self.attempt(float8.of_output(self.target))
        if part is None:
            return

        shares = None if self.is_done else RankShares.of(part)
        if shares is not None:
            self.attempt(shares.fits())
        if call is not None and (self.stage is None or self.stage.is_in_kernel):
            self.attempt(attention_faults.kernel_fits(part, call))
        if call is not None and (self.stage is None or self.stage.may_be_rope):
            self.attempt(attention_faults.rope_fits(part, call))
        if kind == PartKind.LINEAR_ATTENTION:
            self.attempt(state.fits(part))
        if routed is not None:
            self.attempt(routed.reweighted())
        if self.stage is not None and self.stage.is_in_kernel:
            return
        self.attempt(activation.fits(part))
        self.untried = () if self.is_done else weight_faults.too_large(part.module)
        self.attempt(weight_faults.fits(part))
        self.attempt(float8.fits(part))
        if routed is not None:
            self.attempt(routed.rerouted())
        if not self.settled and not any(self.rounds):
            self.guess = float8.likely(part)
            self.ranks = self.ranks or (shares.ranks() if shares is not None else ())

    def result(self) -> Explained:
        fits = self._best_fits()
        ranks = self.ranks or (fits[0].ranks if fits else ())
        explanations = self.found() or [self.guess or self._unexplained()]
        first, *others = explanations
        sentences = [first.evidence]
        if self.stage is not None:
            sentences.append(self.stage.words)
        if ranks and not (fits and fits[0].ranks):
            sentences.append(f"It lies in the share of {numbered('rank', ranks)}.")
        if self.untried:
            names = " and ".join(self.untried)
            sentences.append(f"Faults in {names} were not tried, for lack of memory.")
        return Explained([Explanation(first.cause, " ".join(sentences)), *others], ranks)

    def found(self) -> list[Explanation]:
        return list(self.settled) or _worded(self._best_fits())

    def _best_fits(self) -> list[Fit]:
        misfits = [fit.misfit for fits in self.rounds for fit in fits]
        limit = _AS_GOOD * min(misfits, default=0.0)
        good = ([fit for fit in fits if fit.misfit <= limit] for fits in self.rounds)
        return next(filter(None, good), [])[:_MAX_RIVALS]

    def _unexplained(self) -> Explanation:
        sentences = [NO_KNOWN_FAULT.evidence, plain_faults.what_is_known(self.target)]
        if not self.failure.may_rerun:
            sentences.append("Its weights and steps were not tried, as earlier parts are wrong.")
        return Explanation(NO_KNOWN_FAULT.cause, " ".join(sentences))


def _worded(fits: Sequence[Fit]) -> list[Explanation]:
    """Return one explanation for each cause among the fits."""
    sentences: dict[str, list[str]] = {}
    for fit in fits:
        if sentences:
            opening = "Or, with the same output"
        else:
            opening = "Cause" if len(fits) == 1 else "Possible cause"
        sentences.setdefault(fit.cause, []).append(f"{opening}: {fit.condition}.")
    return [Explanation(cause, " ".join(said)) for cause, said in sentences.items()]
