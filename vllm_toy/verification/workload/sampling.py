"""The requests that exercise the sampler. The reference model runs none of them.

There are three waves, since vLLM takes other paths when no request of a batch is greedy, has a
seed or has a setting. The requests differ in length, so that slots are freed, moved and reused.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_toy.verification.exchange import MIN_LOGPROBS, Depth, Request
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken

# Grammars whose meaning does not depend on the dialect.
CHOICES = ["north", "north-east", "south", "west 7"]
PATTERN = "[0-9]{2}(-[a-f]{2}){2}"
_IN_THE_GRAMMARS = "".join(sorted({*"".join(CHOICES), *"0123456789abcdef"}))
_ALL_PENALTIES = {"repetition_penalty": 2.0, "frequency_penalty": 2.0, "presence_penalty": 2.0}
_NOT_ON_EVERY_SERVER = {"min_p", "logit_bias", "bad_words", "structured_outputs", "n"}
_PROMPT_LENGTH = 6
_Settings = dict[str, Any]

# Each has a setting that only shows in a few likely tokens. The low temperatures make a
# distribution peaked enough for that, even if the model's weights are random.
_CUT_OFFS: tuple[_Settings, ...] = (
    {"top_k": 2},
    {"top_k": 3, "temperature": 2.0},
    {"top_k": 1},
    {"top_p": 0.5},
    {"top_p": 0.7, "temperature": 0.2},
    {"top_p": 0.8, "top_k": 12, "temperature": 1.5},
)
_OTHERS: tuple[_Settings, ...] = (
    {"temperature": 0},
    {"min_p": 0.3, "temperature": 1.5},
    {"min_p": 0.1, "top_p": 0.8, "temperature": 0.3},
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 0, "repetition_penalty": 0.6},
    {"temperature": 0, "frequency_penalty": -0.5, "presence_penalty": 1.0},
    {"temperature": 0, "presence_penalty": -1.0, "frequency_penalty": 0.4},
    {"temperature": 0.7, "top_k": 4, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 0.5, "top_p": 0.5, "presence_penalty": -2.0, "frequency_penalty": 0.7},
)
_WITH_DRAFTS: tuple[_Settings, ...] = (
    *({}, {}, {}, {"temperature": 2.0}),
    {"frequency_penalty": 0.5, "top_k": 2},
    {"frequency_penalty": 0.5, "temperature": 0},
)
_GENTLE: tuple[_Settings, ...] = (
    {"top_k": 2},
    {"top_p": 0.5, "temperature": 0.3},
    {"temperature": 0, "frequency_penalty": 2.0, "presence_penalty": 2.0},
    {"temperature": 0.1},
    {"seed": 100},
    {"seed": 100},
    {"seed": 200},
    {"seed": 200},
)


def sampling_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    if builder.is_quick:
        yield not_taken("the sampler's settings", "--quick sends only greedy requests")
        return
    requests = _SamplingRequests(builder)
    waves = [requests.plain(), requests.truncated(), requests.mixed()]
    if builder.limits.is_gentle:
        waves = [requests.gentle()]
    for wave in waves:
        if fitting := [request for request in wave if request is not None]:
            yield fitting
    for setting, why in requests.left_out.items():
        yield not_taken(f"the sampler's {setting}", why)


class _SamplingRequests:
    def __init__(self, builder: WorkloadBuilder) -> None:
        self._builder = builder
        self._tokenizer = builder.checkpoint.tokenizer
        self._count = 0
        self._unusable = builder.limits.unusable_settings
        self.left_out: dict[str, str] = {}  # Why, by setting.
        # Ordinary tokens, from the part of a vocabulary that holds no special ones.
        size = min(len(self._tokenizer), builder.vocab_size)
        special = set(self._tokenizer.all_special_ids)
        ordinary = [token for token in range(size // 16, size * 7 // 8) if token not in special]
        self._pool = random.Random(0).sample(ordinary, min(len(ordinary), 250))

    def gentle(self) -> Iterator[Request | None]:
        for settings in _GENTLE:
            twins = self._text(f"seed {settings['seed']}") if "seed" in settings else None
            yield self._request(settings, 16, twins)
        self.left_out["other settings"] = "without --stress, a server gets only a few requests"

    def mixed(self) -> Iterator[Request | None]:
        """Every setting in one batch. At its end, only greedy requests are left."""
        for index, settings in enumerate((*_CUT_OFFS, *_OTHERS)):
            yield self._request(settings, 10 + 5 * (index % 4), joins_late=index % 3 == 2)
        yield self._request({"temperature": 0, **_ALL_PENALTIES}, 48)
        yield from self._seeded()
        for seed in (1000, 1100, 1200, 1300):
            yield self._shaped(28, seed=seed)
        yield from self._masked()
        yield from self._stopping()
        yield from self._with_grammars()
        if self._builder.limits.num_drafts:
            yield from self._repetitive()

    def plain(self) -> Iterator[Request | None]:
        """Random requests without a seed or a cut-off. At its end, none has a setting."""
        same = self._text("plain")[:3]  # Equal logits show best if the rows share their noise.
        for index in range(18):
            yield self._request({}, 31 + index % 4, same)
        for index in range(21):
            yield self._shaped(24 + index % 5)
        for temperature in (0.1, 0.25, 0.5):
            yield self._request({"temperature": temperature}, 24)

    def truncated(self) -> Iterator[Request | None]:
        """Random requests without a seed, for which a GPU fuses top-k, top-p and the draw."""
        for settings in _CUT_OFFS[3:]:
            yield self._request(settings, 6 if "top_k" in settings else 16)
        for _ in range(7):  # It takes many tokens to notice one that is never drawn.
            yield self._request({"top_k": 2}, 16)

    def _seeded(self) -> Iterator[Request | None]:
        # Each of n answers takes the next seed, so these lie far apart.
        for seed in (100, 200, 300):
            for _ in range(2):
                yield self._request({"seed": seed}, 8, self._text(f"seed {seed}"))
        yield self._request({"n": 2, "seed": 400}, 14)
        yield self._request({"n": 2}, 14)
        # Among so few tokens, some of n independent answers all but surely begin alike.
        crowded = {"n": 8, "allowed_token_ids": self._pool[:8]}
        for index in range(8):
            seeded = {"seed": 2000 + 100 * index} if index % 2 else {}
            yield self._request(crowded | seeded, 1, self._text(f"crowded {index}")[:2])

    def _shaped(self, max_tokens: int, **more: int) -> Request | None:
        """Draws whose logprobs vary much, whatever the model. Only those reveal a temperature."""
        first, *others = self._pool
        lead = round(math.log(len(self._pool)) + 0.8, 1)  # It gets about half of the probability.
        shape: _Settings = {"logit_bias": {first: 20 + lead, **dict.fromkeys(others, 20.0)}}
        if "logit_bias" in self._unusable:
            shape = {"temperature": (0.1, 0.2, 0.3, 0.4)[self._count % 4]}
        return self._request(shape | more, max_tokens, self._text(f"shaped {self._count}")[:2])

    def _masked(self) -> Iterator[Request | None]:
        few = self._pool[:4]
        yield self._request({"allowed_token_ids": few}, 8)
        yield self._request(
            {"allowed_token_ids": self._pool[4:9], "temperature": 0}, 6, joins_late=True
        )
        # The bias comes before the penalties, which show in their counts among so few tokens.
        bias = {token: 30.0 + index for index, token in enumerate(few)}
        yield self._request({"logit_bias": bias, "temperature": 0, **_ALL_PENALTIES}, 16)
        yield self._request({"logit_bias": {few[0]: -100.0}, "allowed_token_ids": few[:2]}, 6)
        words = ["a", "x1", "11"]
        encoded = [self._tokenizer.encode(word, add_special_tokens=False) for word in words]
        if all(encoded):
            tokens = sorted({token for word in encoded for token in word})
            for temperature in (0, 2.0):
                settings = {"bad_words": words, "temperature": temperature}
                yield self._among([*tokens, few[0]], settings, 20)

    def _stopping(self) -> Iterator[Request | None]:
        """Requests that would stop at once if `min_tokens` let them."""
        stop, other = self._pool[:2]
        for minimum in (0, 5):
            settings = {"stop_token_ids": [stop], "min_tokens": minimum, "temperature": 2.0}
            yield self._among([stop, other], settings, 16)
        eos = self._tokenizer.eos_token_id
        has_tokenizer = self._builder.limits.text is not None
        if has_tokenizer and eos is not None and eos < self._builder.vocab_size:
            settings = {"ignore_eos": False, "min_tokens": 6}
            yield self._among([eos, other], settings, 16)
            if "logit_bias" not in self._unusable:
                greedy = {"logit_bias": {eos: 100.0}, "temperature": 0}
                yield self._request({**settings, **greedy}, 16, joins_late=True)

    def _with_grammars(self) -> Iterator[Request | None]:
        why = self._builder.limits.why_grammars_wait
        if self._tokenizer.eos_token_id is None or not self._spells(_IN_THE_GRAMMARS):
            why = "the tokenizer lacks single letters or an EOS"
        if why is not None:
            self.left_out["grammars"] = why
            return
        for grammar, temperature in (
            ({"regex": PATTERN}, 1.0),
            ({"choice": CHOICES}, 2.0),
            ({"regex": PATTERN}, 0),
        ):
            settings = {"structured_outputs": grammar, "temperature": temperature}
            yield self._request({**settings, "ignore_eos": False}, 14, joins_late=not temperature)

    def _spells(self, letters: str) -> bool:
        """Whether each letter is a token, and decoding puts nothing between them."""
        letters = letters.strip()
        tokens = self._tokenizer.convert_tokens_to_ids(list(letters))
        return None not in tokens and self._tokenizer.decode(tokens) == letters

    def _repetitive(self) -> Iterator[Request | None]:
        """Requests in which an n-gram drafter finds drafts, of which about half are accepted."""
        for index, settings in enumerate(_WITH_DRAFTS):
            yield self._among(self._pool[index : index + 2], settings, 32, 32)
        for settings in ({"temperature": 0, "frequency_penalty": 0.3}, {"top_k": 3}):
            yield self._request(settings, 24, self._text("repeated") * 4)

    def _among(
        self, tokens: Sequence[int], settings: _Settings, max_tokens: int, length: int = 8
    ) -> Request | None:
        """Make a request that draws mostly these tokens, by whatever means the engine takes."""
        means: _Settings = {"repetition_penalty": 0.2}
        if "allowed_token_ids" not in self._unusable:
            means = {"allowed_token_ids": list(tokens)}
        elif "logit_bias" not in self._unusable:
            means = {"logit_bias": dict.fromkeys(tokens, 40.0)}
        prompt = random.Random(self._count).choices(tokens, k=length)
        return self._request({**settings, **means}, max_tokens, tuple(prompt))

    def _text(self, seed: str) -> tuple[int, ...]:
        return self._builder.tokens(_PROMPT_LENGTH, seed)

    def _request(
        self,
        settings: Mapping[str, Any],
        max_tokens: int,
        prompt: tuple[int, ...] | None = None,
        joins_late: bool = False,
    ) -> Request | None:
        sampling = {"temperature": 1.0, **settings}
        if unusable := {name: why for name, why in self._unusable.items() if sampling.get(name)}:
            self.left_out |= unusable
            return None
        self._count += 1
        name = f"sampling {self._count}, {_described(settings)}"
        request = self._builder.request(name, prompt or self._text(name), max_tokens)
        if request is None or request.max_tokens < settings.get("min_tokens", 0):
            self.left_out["settings, in part"] = "--max-model-len leaves no room for them"
            return None
        # Not all ask for logprobs, since that can change the sampler's path too.
        if self._count % 3 == 0 or "n" in settings or settings.get("seed", 1000) < 1000:
            sampling["logprobs"] = MIN_LOGPROBS
        if "logit_bias" in sampling:  # The keys of JSON are strings.
            sampling["logit_bias"] = {str(x): bias for x, bias in settings["logit_bias"].items()}
        return replace(
            request,
            is_optional=bool(_NOT_ON_EVERY_SERVER & settings.keys()),
            depth=Depth.NONE,
            scores_prompt=False,
            sampling=sampling,
            joins_late=joins_late,
        )


def _described(settings: Mapping[str, Any]) -> str:
    words = [
        f"{name}={value:g}" if type(value) in (int, float) else name
        for name, value in settings.items()
        if name != "ignore_eos"
    ]
    return " ".join(words) or "no settings"
