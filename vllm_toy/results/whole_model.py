"""Sums up a trace's checks of the whole model by part, in memory that does not grow with them."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from vllm_toy.oracle.finding import Verdict
from vllm_toy.results.audit import Audit, ListedPass
from vllm_toy.results.totals import PartSummary, ReachTotals
from vllm_toy.trace.parts import ListedPart, PartFailure, PartList, Pass
from vllm_toy.trace.reader import Trace
from vllm_toy.trace.run import Launch, launches
from vllm_toy.trace.schema import Phase, Status

_UNKNOWN_KIND = "unknown"


@dataclass
class WholeModel:
    """A trace's checks of the whole model: totals for each part, and why any were not made."""

    tokens: int = 0  # That some part judged.
    phases: Counter[Phase] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)  # Tokens of the passes, by `RowSkip`.
    methods: list[str] = field(default_factory=list)  # By `Method`. Restarts may differ.
    notes: list[str] = field(default_factory=list)
    # Why some launch did not check the whole model, or stopped doing so.
    reasons: list[str] = field(default_factory=list)
    # Its parts are only a language model's, beside which stands an encoder of images or sound.
    has_encoder: bool = False
    reach: ReachTotals = field(default_factory=ReachTotals)
    _parts: dict[str, dict[str, PartSummary]] = field(default_factory=dict)  # By model and name.

    @classmethod
    def of(cls, trace: Trace, audit: Audit, requests: Container[str] | None = None) -> "WholeModel":
        """Sum up all tokens, or those of the requests with these ids of the engine's."""
        layers = (layer for run in trace.runs for layer in run.manifest.layers)
        whole = cls(has_encoder=any(layer.kind != "decoder" for layer in layers))
        for launch in launches(trace.runs):
            whole._add_launch(launch, audit, requests)
        return whole

    @property
    def parts(self) -> list[PartSummary]:
        return [part for parts in self._parts.values() for part in parts.values()]

    @property
    def parts_checked(self) -> int:
        return sum(part.checks > 0 for part in self.parts)

    @property
    def unchecked(self) -> str | None:
        """Why no part has a check."""
        if self.parts_checked:
            return None
        return "; ".join(self.reasons) or "no token has been sampled for it"

    @property
    def subject(self) -> str:
        """What the parts are of. An encoder's and a projector's are not among them."""
        return "language model" if self.has_encoder else "model"

    def tokens_skipped(self, status: Status) -> Counter[str]:
        """Count them by `RowSkip`. The workers know of more, unless they lag behind the passes."""
        return Counter(status.part_skipped) | self.skipped

    def parts_with(self, verdict: Verdict) -> list[PartSummary]:
        return [part for part in self.parts if part.verdict == verdict]

    def _part(self, model: str, listed: ListedPart) -> PartSummary:
        parts = self._parts.setdefault(model, {})
        if listed.name not in parts:
            parts[listed.name] = PartSummary(model, listed.name, listed.kind, listed.layer)
        return parts[listed.name]

    def _add_launch(self, launch: Launch, audit: Audit, requests: Container[str] | None) -> None:
        has_list = False
        has_passes = False
        # The stages of a pipeline follow each other by rank.
        for run in sorted(launch.runs, key=lambda run: run.manifest.rank):
            model = run.manifest.model
            is_used = False
            for listed in audit.passes(run):
                if not is_used:
                    for part in listed.parts:  # So that they keep their order.
                        self._part(model, part)
                is_used = True
                self._add_pass(model, listed, requests)
            has_passes |= is_used
            part_list = run.part_list()
            if part_list is not None:
                has_list = True
                self._add_list(model, part_list, is_used)
                if is_used:
                    self.reach.add_list(part_list, is_of_all_requests=requests is None)
        if not has_list and not has_passes:
            _add_once(self.reasons, _why_no_list(launch))

    def _add_list(self, model: str, part_list: PartList, is_used: bool) -> None:
        for listed in part_list.parts:
            part = self._part(model, listed)
            part.reason = listed.unchecked or part.reason or part_list.unchecked
        _add_once(self.reasons, part_list.unchecked)
        if is_used:
            _add_once(self.methods, part_list.method)
            for note in part_list.notes:
                _add_once(self.notes, note)

    def _add_pass(self, model: str, listed: ListedPass, requests: Container[str] | None) -> None:
        made = listed.made
        own = [token for token in made.tokens if requests is None or token.request in requests]
        # A pass does not say whose rows it left out, so they may all be these.
        others = len(made.tokens) - len(own)
        judged = max(0, len(own) - made.tokens_left_out)
        failures = {failure.part: failure for failure in _own_failures(made, requests)}
        if own:
            self.skipped.update(made.skipped)
        if judged and listed.parts:
            self.tokens += judged
            self.reach.add_pass(made, own)
            self.phases.update(token.phase for token in own)
        failing = {failure.part for failure in made.failures}
        for index, part in enumerate(listed.parts):
            ratio = made.ratios[index]
            rows = made.rows_of(index) - others
            if ratio is None or rows <= 0:
                continue
            failure = failures.pop(part.name, None)
            if failure is None and part.name in failing:
                ratio = 0.0  # It is another request's.
            elif failure is None and failing and ratio > 1:
                continue  # On a token's path, parts share an error. It clears none of them.
            self._part(model, part).add(ratio, rows, failure)
        # A failure counts whatever else is amiss, and its evidence may be from earlier passes.
        for failure in failures.values():
            summary = self._part(model, ListedPart(failure.part, _UNKNOWN_KIND))
            summary.add(failure.finding.budget_ratio, 0, failure)


def _own_failures(made: Pass, requests: Container[str] | None) -> list[PartFailure]:
    if requests is None:
        return list(made.failures)
    return [each for each in made.failures if any(name in requests for name in each.requests)]


def _why_no_list(launch: Launch) -> str:
    setting = launch.runs[0].manifest.settings.get("shadow_model")
    if setting is None:
        return "the command or release that wrote the trace checks attention alone"
    if not setting:
        return "--no-toy-shadow-model turned that off"
    return "no reference has been built yet"


def _add_once(texts: list[str], text: str | None) -> None:
    if text and text not in texts:
        texts.append(text)
