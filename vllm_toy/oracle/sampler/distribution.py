"""The distribution that vLLM documents for a row of logits, a request's settings and its history.

The order is that of the docstring of vLLM's `Sampler`: masks, the bias, the penalties, the
temperature, min-p, top-k and top-p. Every array is `[vocab]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vllm_toy.oracle.sampler.records import CUT_OFFS, PENALTIES, SamplerSettings

_MASS_TOLERANCE = 0.002  # Top-p sums up a whole vocabulary in float32, or searches for a pivot.


@dataclass(frozen=True)
class Unseen:
    """Bounds on the tokens that a server's list of top logprobs leaves out."""

    ceiling: float  # No such token has a higher logprob.
    mass: float  # Their probability together.
    spacing: float  # Of the logits behind the logprobs, as far as those show it.


@dataclass(frozen=True)
class Row:
    """All that a token's distribution follows from, apart from the settings."""

    logits: np.ndarray  # In float32, with minus infinity for what is `unseen`.
    epsilon: float  # Of the dtype that the device held them in.
    prompt: Sequence[int]
    output: Sequence[int]
    grammar: np.ndarray | None = None  # True where the grammar allows a token.
    unseen: Unseen | None = None


class Distribution:
    """Sorts tokens into those that every sound sampler keeps, those that none does, and the rest.

    The rest tie at a cut-off, or come within the rounding of the logits' dtype of it.
    """

    def __init__(self, row: Row, settings: SamplerSettings) -> None:
        self.row = row
        self.settings = settings
        self.temperature = 1.0 if settings.is_greedy else settings.temperature
        self.masks = _masks(row, settings)
        self.scores = _scores(row, settings)  # Before the temperature.
        for banned in self.masks.values():
            self.scores[banned] = -np.inf
        self.highest = float(self.scores.max())

    def allows(self, token: int) -> bool:
        score = float(self.scores[token])
        return score > -math.inf and score >= self.floors[1]

    @cached_property
    def certain(self) -> np.ndarray:
        """True for the tokens that every sound sampler keeps."""
        return self.scores > np.float64(self.floors[0])

    def weights(self, scores: np.ndarray) -> np.ndarray:
        """The probabilities of these scores, relative to the likeliest token's."""
        return np.exp((scores - self.highest) / self.temperature)

    def slack(self, score: float) -> float:
        """How far two scores near this one may move against each other by rounding."""
        in_use = set(self.settings.in_use)
        roundings = len(in_use & {"temperature", "logit_bias", "min_p", *PENALTIES})
        if self.row.unseen is not None:
            return roundings * self.row.unseen.spacing + 1e-4
        size = max(abs(score), abs(self.highest), self._size_of_logits)
        return roundings * self.row.epsilon * size

    @cached_property
    def _size_of_logits(self) -> float:
        return abs(float(self.row.logits.max()))

    @cached_property
    def floors(self) -> tuple[float, float]:
        """A score above the first is certainly kept, and one below the second certainly not."""
        settings = self.settings
        if settings.is_greedy:
            return math.inf, self.highest - self.slack(self.highest)
        certain = possible = -math.inf
        if self.row.unseen is not None:
            certain = self._ceiling + self.slack(self._ceiling)
        if settings.min_p > 0:
            floor = self.highest + self.temperature * math.log(settings.min_p)
            certain = max(certain, floor + self.slack(floor))
            possible = floor - self.slack(floor)
        if not set(settings.in_use) & set(CUT_OFFS) - {"min_p"}:
            return certain, possible
        falling = np.sort(self.scores[self.scores > -np.inf])[::-1].astype(np.float64)

        def cut(fewest: int, most: int) -> tuple[float, float]:
            """Raise the floors for a cut-off that keeps between so many tokens."""
            high, low = certain, possible
            if fewest < len(falling):
                high = max(high, falling[fewest] + self.slack(falling[fewest]))
            if most <= len(falling):
                low = max(low, falling[most - 1] - self.slack(falling[most - 1]))
            return float(high), float(low)

        if settings.top_k > 0:
            certain, possible = cut(settings.top_k, settings.top_k)
        if settings.top_p < 1:
            certain, possible = cut(*self._nucleus(falling[falling >= possible], certain, possible))
        return certain, possible

    def _nucleus(self, falling: np.ndarray, certain: float, possible: float) -> tuple[int, int]:
        """The fewest and the most tokens that top-p may keep, of those that came this far."""
        weights = self.weights(falling)
        before = np.cumsum(weights) - weights
        least = weights[falling > certain].sum()
        most = weights.sum() + self._unseen_weight(possible)
        # Rounding the scores multiplies the odds of any set of tokens by at most this.
        factor = math.exp(min(self.slack(self.highest) / self.temperature, 30))
        p = self.settings.top_p
        low = p / (p + (1 - p) * factor) - _MASS_TOLERANCE
        high = p / (p + (1 - p) / factor) + _MASS_TOLERANCE
        if self._unseen_weight(possible) and high * most > weights.sum():
            return max(1, int((before < low * least).sum())), len(self.scores) + 1
        return max(1, int((before < low * least).sum())), int((before < high * most).sum())

    @property
    def _ceiling(self) -> float:
        """The highest score that an unseen token may have."""
        assert self.row.unseen is not None
        return self.row.unseen.ceiling + max([0, *self.settings.logit_bias.values()])

    def _unseen_weight(self, floor: float) -> float:
        """The most weight that unseen tokens at or above this score can have together."""
        unseen = self.row.unseen
        if unseen is None or self._ceiling < floor:
            return 0.0
        # Up to a temperature of 1, it is greatest if all their mass sits at the ceiling.
        count = len(self.scores) if self.temperature > 1 else unseen.mass / math.exp(unseen.ceiling)
        return count * math.exp(min((self._ceiling - self.highest) / self.temperature, 30))


def _masks(row: Row, settings: SamplerSettings) -> dict[str, np.ndarray]:
    """For each mask in force, by its setting's name: True where it bans a token."""
    vocab_size = len(row.logits)
    masks = {}
    if row.grammar is not None:
        masks["grammar"] = ~row.grammar
    if settings.masked_token_ids:
        masks["masked_token_ids"] = as_mask(settings.masked_token_ids, vocab_size)
    if settings.allowed_token_ids:
        masks["allowed_token_ids"] = ~as_mask(settings.allowed_token_ids, vocab_size)
    if settings.bad_words_token_ids:
        endings = [
            word[-1]
            for word in settings.bad_words_token_ids
            if len(word) == 1 or list(row.output[1 - len(word) :]) == list(word[:-1])
        ]
        masks["bad_words"] = as_mask(endings, vocab_size)
    if len(row.output) < settings.min_tokens:
        stops = as_mask(settings.all_stop_token_ids, vocab_size)
        # A grammar that is complete allows nothing else, and then it prevails.
        if row.grammar is None or (row.grammar & ~stops).any():
            masks["min_tokens"] = stops
    return masks


def _scores(row: Row, settings: SamplerSettings) -> np.ndarray:
    """Apply the bias and the penalties."""
    scores = row.logits.copy()
    for token, bias in settings.logit_bias.items():
        if 0 <= token < len(scores):
            scores[token] += bias
    if settings.repetition_penalty != 1:
        seen = as_mask(row.prompt, len(scores)) | as_mask(row.output, len(scores))
        penalty = settings.repetition_penalty
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if settings.frequency_penalty or settings.presence_penalty:
        tokens, counts = np.unique(_within(row.output, len(scores)), return_counts=True)
        scores[tokens] -= settings.frequency_penalty * counts + settings.presence_penalty
    return scores


def as_mask(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    mask = np.zeros(vocab_size, dtype=bool)
    mask[_within(tokens, vocab_size)] = True
    return mask


def _within(tokens: Sequence[int], vocab_size: int) -> np.ndarray:
    """Leave out the ids beyond the vocabulary, which some placeholders for media have."""
    ids = np.asarray(tokens, dtype=np.int64)
    return ids[(ids >= 0) & (ids < vocab_size)]
