"""Turns a row of logits and the token that was chosen from it into `Evidence`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from vllm_toy.oracle.sampler import bets
from vllm_toy.oracle.sampler.distribution import Distribution, Row, Unseen, as_mask
from vllm_toy.oracle.sampler.records import (
    CUT_OFFS,
    PENALTIES,
    Evidence,
    Phase,
    SamplerSettings,
    ShownLogprobs,
)

_MIN_EPSILON = 2.0**-20  # A few steps of float32.
_BINS_PER_NAT = 8
_NUM_BINS = 24 * _BINS_PER_NAT
_HEDGE = 0.1  # The share of its wealth that an all-or-nothing bet keeps back.
_MAX_LAG = 4  # Of the history that a faulty sampler may count its penalties from.
_LOGPROB_TOLERANCE = 0.002
_NEUTRAL = SamplerSettings()


def evidence_of(
    logits: torch.Tensor,
    settings: SamplerSettings,
    token: int,
    *,
    request: str,
    prompt: Sequence[int],
    output: Sequence[int],
    grammar: torch.Tensor | None = None,
    phase: Phase = Phase.PLAIN,
    draft: int | None = None,
    peers: Sequence[int] = (),
    neighbours: Sequence[SamplerSettings] = (),
) -> Evidence:
    """Judge `token`, which the sampler chose from `logits`, `[vocab]` in the device's dtype.

    `output` is what the request had generated before, and `grammar` its bitmask, `[vocab / 32]`.
    `draft` is the draft in the token's place, if the drafter draws nothing at random. `peers` are
    the tokens that earlier rows of the step drew, with another seed or none. `neighbours` are
    the settings of the other requests in the batch.
    """
    allowed = None
    if grammar is not None:
        packed = np.ascontiguousarray(grammar.numpy(), dtype="<i4").view(np.uint8)
        allowed = np.unpackbits(packed, count=len(logits), bitorder="little").astype(bool)
    epsilon = max(torch.finfo(logits.dtype).eps, _MIN_EPSILON)
    row = Row(logits.float().numpy(), epsilon, prompt, output, allowed)
    return _evidence(row, settings, token, request, phase, draft, peers, neighbours)


def evidence_of_logprobs(
    logprobs: Mapping[int, float],
    num_listed: int,
    vocab_size: int,
    settings: SamplerSettings,
    token: int,
    *,
    request: str,
    output: Sequence[int],
    peers: Sequence[int] = (),
) -> Evidence:
    """Judge `token` by the raw logprobs that a server shows: the top `num_listed`, and its own."""
    raises_unseen = min(settings.frequency_penalty, settings.presence_penalty) < 0
    if settings.repetition_penalty != 1 or raises_unseen:
        why = "logprobs do not show what a repetition penalty or a negative penalty does"
        return Evidence(request, len(output), skipped=why)
    logits = np.full(vocab_size, -np.inf, dtype=np.float32)
    logits[list(logprobs)] = list(logprobs.values())
    listed = np.sort(list(logprobs.values()))[::-1][:num_listed]
    steps = -np.diff(listed)
    unseen = Unseen(
        ceiling=max(float(listed[-1]), -80.0),
        mass=max(0.0, 1 - float(np.exp(listed).sum())) + 1e-4,
        spacing=2 * float(min(steps[steps > 1e-5], default=0.125)),
    )
    row = Row(logits, _MIN_EPSILON, (), output, unseen=unseen)
    return _evidence(row, replace(settings, logprobs=None), token, request, peers=peers)


def _evidence(
    row: Row,
    settings: SamplerSettings,
    token: int,
    request: str,
    phase: Phase = Phase.PLAIN,
    draft: int | None = None,
    peers: Sequence[int] = (),
    neighbours: Sequence[SamplerSettings] = (),
) -> Evidence:
    in_use = [
        x for x in settings.in_use if x != "min_tokens" or len(row.output) < settings.min_tokens
    ]
    in_use += ["grammar"] if row.grammar is not None else []
    evidence = Evidence(
        request, len(row.output), phase, settings.is_greedy, settings.seed, tuple(in_use)
    )
    if not math.isfinite(row.logits.max()):
        return replace(evidence, skipped="their logits are not finite")
    right = Distribution(row, settings)
    if not 0 <= token < len(row.logits):
        return replace(evidence, violations=(("token_mask", "it is outside the vocabulary"),))
    if right.highest == -math.inf and row.unseen is None:
        return replace(evidence, skipped="their masks allow no token")
    if not right.allows(token):
        return replace(evidence, violations=tuple(_violations(right, token, neighbours)))
    evidence = replace(evidence, shown=_shown(right, token))
    if settings.is_greedy or np.count_nonzero(right.certain) < 2:
        return evidence
    return _with_bets(evidence, right, token, draft, peers)


def _violations(
    right: Distribution, token: int, neighbours: Sequence[SamplerSettings]
) -> Iterator[tuple[str, str]]:
    """Say why the token cannot be chosen, and under which other settings it could."""
    row, settings = right.row, right.settings
    score = float(right.scores[token])
    if score == -math.inf:
        masks = [name for name, banned in right.masks.items() if banned[token]]
        yield "token_mask", f"{' and '.join(masks) or 'a logit of minus infinity'} rules it out"
    else:
        place = (
            f"its logit lies {right.highest - score:.3g} below the highest, "
            f"at rank {int((right.scores > score).sum()) + 1:,}"
        )
        yield next(_misapplied(right, token, place))
    for other in neighbours:
        theirs = Distribution(row, other)
        # Settings that allow many tokens would explain this one by chance.
        is_narrow = (theirs.scores >= max(theirs.floors[1], np.finfo(np.float32).min)).sum() <= 16
        if other != settings and is_narrow and theirs.allows(token):
            yield "other_settings", "it fits the settings of another request in the batch"
            return


def _misapplied(right: Distribution, token: int, place: str) -> Iterator[tuple[str, str]]:
    """Yield the faults that would allow a token which no mask bans, the most telling first."""
    row, settings = right.row, right.settings

    def without(*names: str) -> Distribution:
        return Distribution(row, replace(settings, **{x: getattr(_NEUTRAL, x) for x in names}))

    penalties = [name for name in PENALTIES if name in settings.in_use]
    if penalties and settings.is_greedy:
        for lag in range(1, min(_MAX_LAG, len(row.output) - 1) + 1):
            if Distribution(replace(row, output=row.output[:-lag]), settings).allows(token):
                latest = "token" if lag == 1 else f"{lag} tokens"
                yield "penalty", f"{place}, as if the penalties had missed the latest {latest}"
    for names in [*([name] for name in penalties), penalties]:
        if names and without(*names).allows(token):
            yield "penalty", f"{place}, and it could be chosen without {' and '.join(names)}"
    if settings.logit_bias and without("logit_bias").allows(token):
        yield "logit_bias", f"{place}, and it could be chosen without logit_bias"
    if settings.is_greedy:
        if penalties and token in row.output:
            yield "penalty", f"the request is greedy, but it repeats a token, and {place}"
        yield "sampling", f"the request is greedy, but {place}"
    cut_offs = [name for name in CUT_OFFS if name in settings.in_use]
    guilty = [name for name in cut_offs if without(name).allows(token)] or cut_offs
    values = " and ".join(f"{name}={getattr(settings, name):g}" for name in guilty)
    yield "truncation", f"{place}, which is beyond the cut-off of {values}"


def _shown(right: Distribution, token: int) -> ShownLogprobs | None:
    """Compute the logprobs, or the logits, that the answer has to show."""
    row, settings = right.row, right.settings
    if settings.logprobs is None:
        return None
    tolerance = _LOGPROB_TOLERANCE
    if settings.logprobs_mode.startswith("raw"):
        values = row.logits
        for name in right.masks.keys() & {
            "grammar",
            "masked_token_ids",
        }:  # vLLM applies these first.
            values = np.where(right.masks[name], -np.inf, values)
        chosen = float(values[token])
        certain = possible = values
    else:
        values = right.scores / right.temperature
        chosen = float(values[token])
        certain = possible = values
        if not settings.is_greedy:
            certain = values[right.certain]
            possible = values[right.scores >= np.float64(right.floors[1])]
        tolerance += right.slack(float(right.scores[token])) / right.temperature
    shift = 0.0
    if settings.logprobs_mode.endswith("logprobs"):
        shift = _log_sum(possible)
        if certain is not possible:
            tolerance += shift - max(_log_sum(certain), chosen)
    count = min(len(certain), len(certain) if settings.logprobs < 0 else settings.logprobs, 20)
    top = np.sort(np.partition(certain, -count)[-count:])[::-1] if count else certain[:0]
    top = top[top > -np.inf]
    # A device may hand them over in the logits' dtype.
    tolerance += row.epsilon * max(abs(x - shift) for x in (chosen, *top.tolist()))
    ranks = int((values > chosen + tolerance).sum()) + 1, int((values >= chosen - tolerance).sum())
    return ShownLogprobs(chosen - shift, ranks, tuple((top - shift).tolist()), tolerance)


def _log_sum(values: np.ndarray) -> float:
    highest = float(values.max(initial=-np.inf))
    return highest + math.log(np.exp(values - highest).sum()) if highest > -math.inf else highest


def _with_bets(
    evidence: Evidence, right: Distribution, token: int, draft: int | None, peers: Sequence[int]
) -> Evidence:
    """Add the e-values. They bet only among the tokens that every sound sampler keeps."""
    kept = np.flatnonzero(right.certain)
    scores = right.scores if len(kept) == len(right.scores) else right.scores[kept]
    gaps = (right.highest - scores) / right.temperature  # In nats below the likeliest.
    probabilities = np.exp(-gaps).astype(np.float64)
    probabilities /= probabilities.sum()
    bins = np.ceil(np.minimum(gaps * _BINS_PER_NAT, _NUM_BINS)).astype(np.int64)
    masses = np.bincount(bins, probabilities)
    place = int(np.searchsorted(kept, token)) if right.certain[token] else None
    outcome = None if place is None else int(bins[place])

    on_ranks = _on_ranks(masses)
    paid = _paid(on_ranks, outcome)
    if draft is not None and 0 <= draft < len(right.certain) and right.certain[draft]:
        others = np.bincount(bins, np.where(kept == draft, 0, probabilities))
        recovered = _paid(_on_ranks(others), None if token == draft else outcome)
        paid |= {bets.RECOVERED + name: value for name, value in recovered.items()}
    for name, tokens in _sets(right, draft, peers).items():
        is_member = as_mask(tokens, len(right.certain)) & right.certain
        mass = float(probabilities[np.searchsorted(kept, np.flatnonzero(is_member))].sum())
        if 0 < mass < 1:
            odds = np.array([[1, factor] for factor in bets.ODDS.values()])
            table = _log_e_values(np.array([1 - mass, mass]), odds)
            on_set = {f"{x} {name}": values for x, values in zip(bets.ODDS, table, strict=True)}
            paid |= _paid(on_set, None if place is None else int(is_member[token]))

    mean = float(np.einsum("i,i", probabilities, gaps))
    heated = masses * np.exp(_bin_gaps(masses) * (1 - 1 / bets.TEMPERATURES["hotter"]))
    return replace(
        evidence,
        log_e_values=paid,
        variance=0.0
        if place is None
        else float(np.einsum("i,i", probabilities, (gaps - mean) ** 2)),
        score=0.0 if place is None else mean - float(gaps[place]),
        power=float(heated @ on_ranks["hotter"][:-1] / heated.sum()) if place is not None else 0.0,
    )


def _sets(right: Distribution, draft: int | None, peers: Sequence[int]) -> dict[str, Sequence[int]]:
    """The sets of tokens that a fault may favour or shun, by their names in `bets.BETS`."""
    row, settings = right.row, right.settings
    has_penalty = set(settings.in_use) & set(PENALTIES)
    history = [*row.prompt, *row.output] if settings.repetition_penalty != 1 else row.output
    sets = {
        "penalised" if has_penalty else "repeated": history,
        "biased": [token for token, bias in settings.logit_bias.items() if bias > 0],
        "peers'": peers,
        "drafted": [] if draft is None else [draft],
    }
    return {name: tokens for name, tokens in sets.items() if len(tokens)}


def _bin_gaps(masses: np.ndarray) -> np.ndarray:
    """The middle of each bin, in nats. The first holds only the likeliest tokens."""
    return np.maximum(np.arange(len(masses)) - 0.5, 0) / _BINS_PER_NAT


def _on_ranks(masses: np.ndarray) -> dict[str, np.ndarray]:
    """Bet on how likely the token will be. `masses` is the probability of each bin."""
    if not masses.any():
        return {}
    masses = masses / masses.sum()
    gaps = _bin_gaps(masses)
    ratios = {name: np.exp(gaps * (1 - 1 / factor)) for name, factor in bets.TEMPERATURES.items()}
    first = np.argmax(masses > 0)
    after = 1 - np.cumsum(masses)  # The mass of the less likely bins.
    heads = {name: after >= share for name, share in bets.TAILS.items()}
    heads[bets.LIKELIEST] = np.arange(len(masses)) == first
    for name, is_in_head in heads.items():
        mass = masses[is_in_head].sum()
        ratios[name] = _HEDGE + (1 - _HEDGE) * is_in_head / mass if mass else np.ones(len(masses))
    return dict(zip(ratios, _log_e_values(masses, np.stack(list(ratios.values()))), strict=True))


def _log_e_values(masses: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Scale likelihood ratios, `[bets, outcomes]`, to e-values for a sampler that rounds.

    The result, `[bets, outcomes + 1]`, ends with the value for a token that no outcome covers.
    """
    ratios = np.minimum(ratios / (ratios @ masses)[:, None], bets.MAX_PAYOUT)
    possible = ratios[:, masses > 0]
    mean = ratios @ masses
    highest_mean = mean + bets.PROBABILITY_ERROR * (mean - possible.min(1))
    values = np.column_stack([ratios / highest_mean[:, None], np.ones(len(ratios))])
    return np.log(values / (1 + bets.STRAY_SHARE * (values.max(1, keepdims=True) - 1)))


def _paid(table: Mapping[str, np.ndarray], outcome: int | None) -> dict[str, float]:
    return {
        name: float(values[-1 if outcome is None else outcome]) for name, values in table.items()
    }
