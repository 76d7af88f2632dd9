"""The faults that random tokens are tested for. Each test is a bet, as docs/method.md explains.

A bet multiplies its wealth by an e-value with every token: a number whose mean is at most 1 if the
sampler is sound, and which is mostly above 1 under the bet's fault.
"""

from typing import NamedTuple

# The bound on false alarms holds for a sampler that errs by this much.
PROBABILITY_ERROR = 0.01  # The ratio of any two tokens' probabilities is off by this share.
STRAY_SHARE = 0.001  # This share of the tokens is arbitrary.
MAX_PAYOUT = 8.0


class Bet(NamedTuple):
    cause: str
    claim: str  # Completes "Cause: ...".


_HOTTER = Bet("temperature", "unlikely tokens are drawn too often")
_COLDER = Bet("temperature", "likely tokens are drawn too often")
_NO_TAIL = Bet("truncation", "the least likely of the tokens that should be kept are not drawn")

# By what factor the temperature would be off.
TEMPERATURES = {"hotter": 1.2, "much hotter": 2.0, "colder": 1 / 1.2, "much colder": 0.5}
# What share of the distribution, from its least likely end, would be cut off.
TAILS = {"no last": 1e-9, "no tail": 0.05, "no long tail": 0.25}
LIKELIEST = "likeliest"
_ON_RANKS = {
    **{name: _HOTTER if factor > 1 else _COLDER for name, factor in TEMPERATURES.items()},
    **dict.fromkeys(TAILS, _NO_TAIL),
    LIKELIEST: Bet("always_likeliest", "the likeliest token is taken where one should be drawn"),
}
RECOVERED = "recovered: "  # The same bets, on the token that replaces a rejected draft.

# By what factor the odds of a set of tokens would be off.
ODDS = {"more": 2.0, "many more": MAX_PAYOUT, "fewer": 1 / 2, "far fewer": 1 / MAX_PAYOUT}
# For each such set, what it means if it is drawn too often, and too seldom.
_ON_SETS = {
    "penalised": (
        Bet("penalty", "the tokens that the penalties apply to are drawn too often"),
        Bet("penalty", "the tokens that the penalties apply to are drawn too seldom"),
    ),
    "repeated": (
        Bet("shared_noise", "requests repeat their tokens, as if each step had the same noise"),
        Bet("penalty", "requests without a penalty repeat their tokens too seldom"),
    ),
    "biased": (
        Bet("logit_bias", "the tokens that logit_bias favours are drawn too often"),
        Bet("logit_bias", "the tokens that logit_bias favours are drawn too seldom"),
    ),
    "peers'": (
        Bet("shared_noise", "the rows of a batch draw the same tokens, as if from the same noise"),
        Bet("shared_noise", "the rows of a batch avoid each other's tokens"),
    ),
    "drafted": (
        Bet("draft_acceptance", "drafts are accepted more often than their probability says"),
        Bet("draft_acceptance", "drafts are accepted less often than their probability says"),
    ),
}

BETS: dict[str, Bet] = {
    **_ON_RANKS,
    **{
        RECOVERED + name: Bet("draft_acceptance", f"in place of a rejected draft, {bet.claim}")
        for name, bet in _ON_RANKS.items()
    },
    **{
        f"{name} {tokens}": too_often if factor > 1 else too_seldom
        for tokens, (too_often, too_seldom) in _ON_SETS.items()
        for name, factor in ODDS.items()
    },
}
