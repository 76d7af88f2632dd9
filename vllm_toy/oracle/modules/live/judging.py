"""Judges sample after sample from one engine, at the least cost that is safe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.finding import Diagnosis, Finding, Verdict
from vllm_toy.oracle.modules import boundaries, findings, precision
from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.boundaries import PointSummary
from vllm_toy.oracle.modules.judge import LIVE, Suspects
from vllm_toy.oracle.modules.live.blame import (
    CAREFUL_REROUTINGS,
    Blame,
    WrongTokens,
    blame,
    small_cause,
)
from vllm_toy.oracle.modules.live.evidence import Evidence, LatestTokens
from vllm_toy.oracle.modules.live.sampled import SampledTokens
from vllm_toy.oracle.modules.replay import NOISY_RUNS, Comparison, Replay, by_point
from vllm_toy.oracle.modules.row_errors import RowErrors, measure_all, median
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference import routing
from vllm_toy.reference.checkpoint import rope_parameters_of
from vllm_toy.reference.layout import AttentionTensor, EngineModules, PartId, PartKind, Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.module_map import ModuleMap

_TOP_LOGITS = 16
_OTHER_LOGITS = 48
_PASSES_PER_NOISE = 16
_PASSES_PER_FIT = 16
_FEW_TOKENS = 2


class _Effort(NamedTuple):
    noisy_runs: int
    rerouted_runs: int


_QUICK = _Effort(0, 0)
_ROUTINE = _Effort(1, 1)  # A row's width averages out most of what more runs would.
_CAREFUL = _Effort(NOISY_RUNS, CAREFUL_REROUTINGS)
# Along a path, a few tokens are very sensitive in one direction, which three runs can all miss.
_DECIDING = _Effort(16, 8)


class FailedPart(NamedTuple):
    part: PartId
    finding: Finding
    tokens: list[int]  # Their places in the sample.


class PartScore(NamedTuple):
    ratio: float  # The worst token's error over a token's limit.
    rows: int
    relative_error: float  # Of all those tokens together.
    max_abs_error: float


@dataclass(frozen=True)
class JudgedSample:
    replay: Replay
    by_part: dict[PartId, PartScore] = field(default_factory=dict)  # Of those that were judged.
    failures: Sequence[FailedPart] = ()
    num_tied: int = 0  # Tokens that were excused somewhere.
    num_hidden: int = 0  # Tokens that a fault kept from later points.
    output_error: float | None = None  # The largest among the judged outputs, if there are any.
    output_ratios: Tensor | None = None  # [tokens]: error over noise, or NaN if not judged.
    # By part: the experts that the tokens were routed to, and how many there are.
    experts: dict[str, tuple[list[int], int]] = field(default_factory=dict)


class _Pass(NamedTuple):
    """One replay, and how its tokens fared. Tensors are `[tokens, comparisons]`."""

    sampled: SampledTokens
    replay: Replay
    errors: RowErrors
    ratio: Tensor
    suspects: Suspects


class LiveJudge:
    def __init__(
        self, reference: ReferenceModel, engine: EngineModules, evidence: Evidence | None = None
    ) -> None:
        self._reference = reference
        self._engine = engine
        self._passes = 0
        self._generator = torch.Generator().manual_seed(0)
        self._maps: dict[tuple[str, ...], ModuleMap] = {}  # By the modules that were tapped.
        self._evidence = evidence or LatestTokens(reference.roundings)
        self._blames: dict[Point, tuple[int, Blame]] = {}  # With the pass that made each.
        parts = reference.modules.parts.values()
        self._has_experts = any(part.id.kind == PartKind.EXPERTS for part in parts)
        self.unshared: frozenset[Point] = frozenset()  # Where the engine draws other lines.
        self.left_out = (
            (AttentionTensor.QUERY, AttentionTensor.KEY) if _has_dynamic_rope(reference) else ()
        )

    def warm_up(self) -> None:
        """Read every layer once, and fail now if the model cannot run."""
        zero = torch.zeros(1, dtype=torch.long)
        token = {keys.TOKEN_IDS: zero, keys.POSITIONS: zero, keys.IS_DECODE: zero.bool()}
        self._sampled(Sample(token, [], {})).replay().run()

    @torch.no_grad()
    def judge(self, sample: Sample) -> JudgedSample:
        """Replay the tokens, look again at whatever is suspect, and diagnose what stays wrong."""
        sampled = self._sampled(sample)
        replay = self._replayed(sampled, _ROUTINE if self._needs_noise() else _QUICK)
        if not replay.comparisons:
            return JudgedSample(replay)
        judged = self._judged(sampled, replay)
        if judged.suspects.wrong.any():
            judged = self._with_right_boundaries(self._looked_at(sampled))
        if _rests_on_few_tokens(judged.suspects):
            judged = self._with_surer_noise(judged)
        self._passes += 1

        is_hidden = _after_a_fault(judged)
        wrong_points = list(_wrong_points(judged, is_hidden))
        points = {wrong.first.point for wrong in wrong_points}
        self._blames = {point: x for point, x in self._blames.items() if point in points}
        failures: dict[PartId, FailedPart] = {}
        for failure in (self._diagnosed(judged, wrong) for wrong in wrong_points):
            earlier = failures.get(failure.part)
            if earlier is None or earlier.finding.verdict != Verdict.BUG:
                failures[failure.part] = failure
        return _summed_up(judged, is_hidden, wrong_points, list(failures.values()))

    def _sampled(self, sample: Sample) -> SampledTokens:
        called = tuple(sample.called)
        if called not in self._maps:
            engine = self._engine._replace(called=called)
            self._maps[called] = self._reference.modules.paired_with(engine)
        modules = self._maps[called]
        columns = self._columns(sample)
        return SampledTokens(
            self._reference, modules, sample, columns, self.left_out, self.unshared
        )

    def _columns(self, sample: Sample) -> Tensor | None:
        """Pick the device's best logits, and others by chance, in case it lost some tokens."""
        if keys.LOGPROBS in sample.tensors:
            return None
        logits = sample.tensors.get(keys.LOGITS)
        if logits is None:
            return torch.zeros(len(sample), 1, dtype=torch.long)
        size = min(logits.shape[1], self._reference.model.config.get_text_config().vocab_size)
        masked = torch.tensor(self._reference.formats.masked_token_ids, dtype=torch.long)
        allowed = torch.arange(size)[~torch.isin(torch.arange(size), masked)]
        best = allowed[logits[:, allowed].float().topk(min(len(allowed), _TOP_LOGITS)).indices]
        others = allowed[torch.randint(len(allowed), (1, _OTHER_LOGITS), generator=self._generator)]
        return torch.cat([best, others.expand(len(sample), -1)], dim=1)

    def _needs_noise(self) -> bool:
        """Whether to make a noisy run. Most passes can use the typical noise, which errs low."""
        is_due = self._passes % _PASSES_PER_NOISE == 0 or self._has_experts
        return is_due or not self._evidence.knows_noise

    def _replayed(self, sampled: SampledTokens, effort: _Effort) -> Replay:
        noisy = [self._reference.roundings] * effort.noisy_runs
        return sampled.replay(noisy, effort.rerouted_runs).run()

    def _looked_at(self, sampled: SampledTokens) -> _Pass:
        return self._judged(sampled, self._replayed(sampled, _CAREFUL))

    def _judged(
        self, sampled: SampledTokens, replay: Replay, errors: RowErrors | None = None
    ) -> _Pass:
        if errors is None:
            errors = measure_all(replay.comparisons, self._reference.roundings)
        errors, suspects = self._evidence.judge(sampled, replay, errors)
        return _Pass(sampled, replay, errors, errors.ratio(), suspects)

    def _with_right_boundaries(self, judged: _Pass) -> _Pass:
        for points in filter(None, boundaries.find_doubts(_summaries(judged))):
            again = self._looked_at(replace(judged.sampled, unshared=self.unshared | points))
            if boundaries.are_right_together(_summaries(again), points):
                self.unshared = again.sampled.unshared
                return again
        return judged

    def _with_surer_noise(self, judged: _Pass) -> _Pass:
        """Run only the suspect tokens again, with many noisy runs."""
        tokens = judged.suspects.alone.any(dim=1)
        replay = self._replayed(judged.sampled.only(tokens), _DECIDING)
        again = measure_all(replay.comparisons, self._reference.roundings)
        errors = judged.errors
        surer = replace(
            errors,
            noise=errors.noise.index_put((tokens,), again.noise),
            is_tied=errors.is_tied.index_put((tokens,), again.is_tied),
            unexplained=errors.unexplained.index_put((tokens,), again.unexplained),
        )
        return self._judged(judged.sampled, judged.replay, surer)

    def _diagnosed(self, judged: _Pass, wrong: WrongTokens) -> FailedPart:
        found = self._blame(wrong)
        explanation = found.explanation
        if not precision.names_a_fault(explanation):
            explanation = small_cause(wrong) or explanation
        verdict = Verdict.PRECISION_LOSS if explanation == precision.COARSER else Verdict.BUG
        errors = judged.errors.at(wrong.worst)
        size = findings.how_wrong(errors, wrong.mask, "tokens")
        if not judged.suspects.alone[:, wrong.places].any():
            size += " No single token proves it; several together do."
        diagnosis = Diagnosis(verdict, [explanation])
        failed = errors[wrong.mask].judged()
        formats = self._reference.formats
        finding = findings.finding_of(failed, diagnosis, LIVE, formats, [size, *found.where])
        tokens = wrong.mask.nonzero().flatten().tolist()
        return FailedPart(found.part, replace(finding, rows=len(errors)), tokens)

    def _blame(self, wrong: WrongTokens) -> Blame:
        """Reuse a recent fit, since it takes many runs and a fault shows in every pass."""
        first = wrong.first
        made_in, found = self._blames.get(first.point, (0, None))
        if found is None or len(first.parts) == 1 or self._passes > made_in + _PASSES_PER_FIT:
            found = blame(wrong)
            self._blames[first.point] = (self._passes, found)
        return found


def _has_dynamic_rope(reference: ReferenceModel) -> bool:
    """Whether RoPE scales by a length: the one so far in transformers, the longest in vLLM."""
    parameters = rope_parameters_of(reference.model.config.get_text_config())
    return parameters.get("rope_type") == "dynamic"


def _rests_on_few_tokens(suspects: Suspects) -> bool:
    """Whether all that is wrong could be a token or two whose noise was underestimated."""
    return not suspects.together.any() and 0 < int(suspects.alone.any(dim=1).sum()) <= _FEW_TOKENS


def _summaries(judged: _Pass) -> list[PointSummary]:
    columns = zip(
        judged.replay.comparisons,
        judged.suspects.wrong.any(dim=0).tolist(),
        median(judged.errors.relative_error()).tolist(),
        median(judged.ratio).tolist(),
        strict=True,
    )
    return [PointSummary(x.point, x.parts, x.is_forced, *rest) for x, *rest in columns]


def _after_a_fault(judged: _Pass) -> Tensor:
    """Mask what an error hides. It stays until the reference goes on from the device's tensor."""
    comparisons = judged.replay.comparisons
    wrong = judged.suspects.wrong
    is_hidden = torch.zeros_like(wrong)
    carried = torch.zeros(len(wrong), dtype=torch.bool)
    for places in by_point(comparisons) if wrong.any() else ():
        comparison = comparisons[places[0]]
        is_hidden[:, places] = carried[:, None]
        if comparison.is_forced:
            carried = torch.zeros_like(carried)
        elif len(comparison.parts) > 1:
            carried = carried | wrong[:, places].any(dim=1)
    return is_hidden


def _wrong_points(judged: _Pass, is_hidden: Tensor) -> Iterator[WrongTokens]:
    comparisons = judged.replay.comparisons
    wrong = judged.suspects.wrong & ~is_hidden
    for places in by_point(comparisons) if wrong.any() else ():
        mask = wrong[:, places].any(dim=1)
        if mask.any():
            yield WrongTokens(
                judged.sampled, comparisons, judged.errors, judged.ratio, places, mask
            )


def _summed_up(
    judged: _Pass, is_hidden: Tensor, wrong_points: list[WrongTokens], failures: list[FailedPart]
) -> JudgedSample:
    replay = judged.replay
    excused = judged.suspects.excused
    ratio = judged.ratio.where(~is_hidden & ~excused & judged.errors.could_fail(), math.nan)
    by_part = _by_part(replay.comparisons, judged.errors, ratio)
    for wrong in wrong_points:  # Of the parts that ran together, none has passed.
        for part in wrong.first.parts:
            by_part.pop(part, None)
    for part, found, _ in failures:
        by_part[part] = PartScore(
            found.budget_ratio, len(ratio), found.relative_error, found.max_abs_error
        )
    has_output = replay.comparisons[-1].point == replay.reference.output_point
    output_errors = judged.errors.max_abs_error[~ratio[:, -1].isnan() & has_output, -1]
    return JudgedSample(
        replay=replay,
        by_part=by_part,
        failures=failures,
        num_tied=int(excused.any(dim=1).sum()),
        num_hidden=int((is_hidden | judged.ratio.isinf()).any(dim=1).sum()),
        output_error=float(output_errors.max()) if len(output_errors) else None,
        output_ratios=ratio[:, -1] if has_output else None,
        experts=_experts(replay),
    )


def _by_part(
    comparisons: Sequence[Comparison], errors: RowErrors, ratio: Tensor
) -> dict[PartId, PartScore]:
    """Score each part by its worst point. `ratio` is NaN where a token was not judged."""
    is_judged = ~ratio.isnan()
    error, size, largest = (
        x.where(is_judged, 0.0) for x in (errors.error, errors.size, errors.max_abs_error)
    )
    columns = (
        ratio.nan_to_num(0.0, math.inf).amax(dim=0) / LIVE.row,
        is_judged.sum(dim=0),
        (error.norm(dim=0) / size.norm(dim=0)).nan_to_num(0.0, math.inf),
        largest.amax(dim=0),
    )
    scores: dict[PartId, PartScore] = {}
    at_points = map(PartScore, *(x.tolist() for x in columns))
    for comparison, score in zip(comparisons, at_points, strict=True):
        for part in comparison.parts if score.rows else ():
            scores[part] = PartScore._make(map(max, scores.get(part, score), score))
    return scores


def _experts(replay: Replay) -> dict[str, tuple[list[int], int]]:
    choices = dict.fromkeys(choice for x in replay.comparisons for choice in x.choices)
    tokens = replay.batch.outputs.positions
    used = routing.used_experts(replay.reference.model, list(choices), tokens)
    names = {part.name for part in replay.attribution.parts if part.kind == PartKind.EXPERTS}
    return {
        place.module: (mask.nonzero().flatten().tolist(), len(mask))
        for place, mask in used.items()
        if isinstance(place, Point) and place.module in names
    }
