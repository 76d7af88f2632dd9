"""Sums up the evidence of many tokens into one `Finding`, in bounded memory. Needs no torch."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_toy.oracle.finding import Diagnosis, Explanation, Finding, Verdict
from vllm_toy.oracle.sampler.bets import BETS, TEMPERATURES
from vllm_toy.oracle.sampler.records import SETTINGS, Evidence, Phase

FALSE_ALARMS = 1e-6  # The chance that a sound sampler fails, within `HORIZON` tokens.
HORIZON = 1_000_000
SURE_POWER = 2.0  # See `Tally.power`.
# The tokens that are tested apart as well, so that the others do not dilute a fault of theirs.
_GROUPS = {
    "all": "",
    "first": " that began an answer",
    Phase.DRAFTED: " that stood in a draft's place",
    Phase.BONUS: " that followed the last draft",
    "default": " with the default settings",
    **{name: f" with {name}" for name in SETTINGS},
}
_MAX_SEEDS = 100_000
_MAX_REQUESTS = 32


@dataclass
class _Wealth:
    """One bet on one group. Half its stake starts at once, and the rest is spread over the
    tokens, so that a fault which begins late is caught too."""

    log: float = math.log(1 / 2)
    peak: float = -math.inf
    # Since the wealth was last all but lost.
    score: float = 0.0
    variance: float = 0.0


@dataclass
class _Violations:
    request: str
    index: int
    clause: str
    count: int = 0


class Tally:
    """Tests the tokens of one engine, in the order in which they were drawn."""

    def __init__(self, false_alarms: float = FALSE_ALARMS, horizon: int = HORIZON) -> None:
        self._false_alarms = false_alarms
        self._threshold = math.log(len(BETS) * len(_GROUPS) / false_alarms)
        self._fresh_stake = 1 / (2 * horizon)
        self._wealth: dict[tuple[str, str], _Wealth] = {}
        self._violations: dict[str, _Violations] = {}  # By cause.
        # For each seed, the one request whose tokens count, and the index of its latest token.
        self._seeds: dict[int, tuple[str, int]] = {}
        self._power = 0.0
        self.failing_requests: list[str] = []
        self.skipped: Counter[str] = Counter()  # Tokens, by the reason.
        self.exercised: Counter[str] = Counter()  # Judged tokens, by setting and by phase.
        self.judged = 0
        self.tested = 0  # The random tokens that the statistics rest on.

    def add(self, evidence: Evidence) -> None:
        if evidence.skipped is not None:
            self.skipped[evidence.skipped] += 1
            return
        self.judged += 1
        self.exercised.update((*evidence.settings, evidence.phase))
        for cause, clause in evidence.violations:
            self.add_violation(evidence.request, evidence.index, cause, clause)
        if evidence.log_e_values and self._is_independent(evidence):
            self._bet(evidence)

    def add_violation(self, request: str, index: int, cause: str, clause: str) -> None:
        """Note something about a request's token that no sound sampler does."""
        self._violations.setdefault(cause, _Violations(request, index, clause)).count += 1
        self._blame(request)

    def _blame(self, request: str) -> None:
        if request not in self.failing_requests and len(self.failing_requests) < _MAX_REQUESTS:
            self.failing_requests.append(request)

    def _is_independent(self, evidence: Evidence) -> bool:
        """Requests with the same seed draw the same noise, so only the first of them counts."""
        if evidence.seed is None:
            return True
        if evidence.seed not in self._seeds and len(self._seeds) >= _MAX_SEEDS:
            return False
        request, latest = self._seeds.get(evidence.seed, (evidence.request, -1))
        # A client may send its id again, and an engine may draw a token again that it dropped.
        if request != evidence.request or evidence.index <= latest:
            return False
        self._seeds[evidence.seed] = (request, evidence.index)
        return True

    def _bet(self, evidence: Evidence) -> None:
        self.tested += 1
        self._power += evidence.power
        groups = ["all", *(evidence.settings or ["default"])]
        groups += [evidence.phase] if evidence.phase != Phase.PLAIN else []
        groups += ["first"] if evidence.index == 0 else []
        for group in groups:
            for name, log_e_value in evidence.log_e_values.items():
                wealth = self._wealth.get((group, name))
                if wealth is None:
                    wealth = self._wealth[group, name] = _Wealth()
                if wealth.log < math.log(self._fresh_stake) + 3:
                    wealth.score = wealth.variance = 0.0
                wealth.log += math.log1p(self._fresh_stake * math.exp(-wealth.log)) + log_e_value
                wealth.score += evidence.score
                wealth.variance += evidence.variance
                if wealth.log >= self._threshold > wealth.peak:
                    self._blame(evidence.request)
                wealth.peak = max(wealth.peak, wealth.log)

    @property
    def has_failed(self) -> bool:
        return bool(self.failing_requests)

    @property
    def power(self) -> float:
        """The evidence to expect if the temperature were a fifth too high, over what a failure
        takes. At 1, about half of all runs would catch that, and from 2 on nearly all."""
        return max(0.0, self._power) / (self._threshold + math.log(2))

    def finding(self) -> Finding:
        if not self.judged and not self._violations:
            return Finding(Verdict.UNCHECKED, evidence=("No chosen token was judged.",))
        peak = max((wealth.peak for wealth in self._wealth.values()), default=0.0)
        ratio = max(0.0, peak) / self._threshold
        if not self.has_failed:
            evidence = (self._extent(),)
            return Finding(
                Verdict.ROUNDING, budget_ratio=ratio, evidence=evidence, rows=self.judged
            )
        # A wrong temperature moves the cut-offs of top-p and min-p too, and then explains more.
        certain, statistical = list(self._certain()), list(self._statistical(peak))
        has_moved = certain and certain[0].cause == "truncation"
        diagnosis = Diagnosis(
            Verdict.BUG, statistical + certain if has_moved else certain + statistical
        )
        return Finding(
            Verdict.BUG,
            diagnosis.causes,
            budget_ratio=max(1.0, ratio),
            evidence=diagnosis.evidence,
            rows=self.judged,
        )

    def _extent(self) -> str:
        allowed = f"The settings allow each of the {self.judged:,} chosen tokens"
        if not self.tested:
            return f"{allowed}. None was drawn at random from several."
        enough = "enough" if self.power >= SURE_POWER else "too few"
        return (
            f"{allowed}, and the {self.tested:,} independent draws fit their distributions. "
            f"They are {enough} to be sure of catching a temperature that is a fifth too high."
        )

    def _certain(self) -> Iterator[Explanation]:
        by_count = sorted(self._violations.items(), key=lambda item: -item[1].count)
        for cause, first in by_count:
            # In a batch with many settings, some fit a wrong token by chance.
            if cause == "other_settings" and first.count < 0.8 * by_count[0][1].count:
                continue
            yield Explanation(
                cause,
                f"Token {first.index + 1:,} of the answer to {first.request!r} disagrees with the "
                f"request's settings: {first.clause}. Such tokens: {first.count:,} of "
                f"{self.judged:,}.",
            )

    def _statistical(self, peak: float) -> Iterator[Explanation]:
        """One fault lets several bets win. Name those that won about as much as the best."""
        least = max(self._threshold, 0.8 * peak)
        winners = [item for item in self._wealth.items() if item[1].peak >= least]
        winners.sort(key=lambda item: -item[1].peak)
        if winners and winners[0][0] == ("logit_bias", "much hotter"):  # As if it had none.
            shunned = ("logit_bias", "far fewer biased")
            if self._wealth.get(shunned, _Wealth()).peak >= self._threshold:
                winners.insert(0, (shunned, self._wealth[shunned]))
        for place, ((group, name), wealth) in enumerate(winners):
            bet = BETS[name]
            fit = _fitted_temperature(wealth) if name in TEMPERATURES else ""
            yield Explanation(
                bet.cause,
                f"{'Or' if place else 'Likely cause'}: {bet.claim}{fit}. The tokens"
                f"{_GROUPS[group]} disagree with the distributions that their logits give, as "
                f"a sound sampler's do in fewer than 1 in {1 / self._false_alarms:,.0f} runs.",
            )


def _fitted_temperature(wealth: _Wealth) -> str:
    """Take one step of Newton's method on the likelihood, which is close only for a small error."""
    inverse = 1 + wealth.score / wealth.variance if wealth.variance else 0
    if not 0.6 < inverse < 1.5:
        return ""
    return f", as at about {1 / inverse:.2g} times the temperature that was asked for"
