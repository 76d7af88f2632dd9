"""The built-in requests whose lengths or tokens are what matters."""

import numbers
import random
import re
from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.errors import InputError
from vllm_toy.reference.routing import experts_per_token
from vllm_toy.verification.exchange import Depth, Request
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken, with_trait

USUAL_BLOCK = 16
_USUAL_EDGE = 128  # The tile of most attention kernels, and Gaudi's smallest prompt bucket.
_SHORT = 8
_LONG = 1045
_LONG_IF_SAMPLED = 2621  # A sample of its rows costs less than all those of the shorter one.
_CONTEXT_ANSWER = 8  # Tokens that are decoded after a long context.
_MAX_LENGTH_FOR_CHUNKING = 2048
_OVERSHOOT = 21  # More than a usual block, and no multiple of anything.
_MOST_SPECIAL = 40
_OTHER_TOKENS = 8
_TOKENS_AN_EXPERT = 12  # On average. With that many, an evenly routed expert is all but never idle.
_NUM_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_VARIED = range(96, 1001)
_MEDIA_TOKEN = re.compile(r"image|img|vision|video|audio|sound|patch|^[be]o[ia]_", re.IGNORECASE)
# Under 1 it favours the tokens so far, so that even an untrained model repeats itself.
_REPEATING = {"repetition_penalty": 0.25}


def length_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    yield builder.alone("one token", 1, max_tokens=12)
    yield from _bucket_edge(builder)
    yield from _past_thresholds(builder)
    if builder.is_quick:
        assert builder.why_small is not None
        yield not_taken("most short lengths, and the special tokens", builder.why_small)
        return
    for length in short_lengths(builder)[1:]:
        yield [drafted(builder, short_request(builder, length))]
    yield _special_tokens(builder)
    if _sparsity(builder):
        yield _varied_tokens(builder)


def unscored(request: Request, depth: Depth = Depth.OUTPUTS) -> Request:
    """Ask for no logprobs of the prompt. Like most traffic, it then reads the prefix cache."""
    return replace(request, scores_prompt=False, depth=depth)


def drafted(builder: WorkloadBuilder, request: Request) -> Request:
    """Under speculation, make the answer repeat itself, so that a drafter finds something."""
    if not builder.limits.num_drafts:
        return request
    is_usable = not _REPEATING.keys() & builder.limits.unusable_settings.keys()
    sampling = _REPEATING if is_usable and builder.limits.has_raw_logprobs else {}
    return with_trait(replace(request, sampling=sampling), Trait.SPECULATION)


def short_lengths(builder: WorkloadBuilder) -> list[int]:
    """A prompt as long as the drafts and one token looks like a step that verifies them."""
    limits = builder.limits
    lengths = {*range(1, _SHORT + 1), *range(max(1, limits.num_drafts), limits.num_drafts + 3)}
    return sorted(x for x in lengths if x < limits.max_model_len)


def short_request(builder: WorkloadBuilder, length: int) -> Request:
    request = builder.text(f"short, {length} tokens", length, 3 + builder.limits.num_drafts)
    assert request is not None
    return request


def long_request(builder: WorkloadBuilder) -> Request | None:
    """Return a long request, unless a threshold of the model calls for a longer one."""
    limits = builder.limits
    length = _LONG_IF_SAMPLED if limits.samples_long_prompts else _LONG
    if length + _CONTEXT_ANSWER > limits.max_model_len:
        length = min(_LONG, limits.max_model_len - _CONTEXT_ANSWER)
    if length <= max([_USUAL_EDGE + 1, *_thresholds_within_reach(builder).values()]) + _OVERSHOOT:
        return None
    return builder.text(f"long, {length} tokens", length, _CONTEXT_ANSWER)


def long_context(builder: WorkloadBuilder, length: int) -> Step:
    limit = builder.limits.max_model_len
    if not isinstance(length, numbers.Integral) or isinstance(length, bool) or length < 1:
        raise InputError(f"the context must be a whole number of tokens above 0, not {length!r}")
    if length > limit:
        raise InputError(
            f"a context of {length:,} tokens is beyond the engine's {limit:,} (--max-model-len)"
        )
    if length + 2 > limit:  # The prefill gives the first token, so decoding takes two.
        length = max(1, limit - _CONTEXT_ANSWER)
    return builder.alone(f"context, {length} tokens", int(length), _CONTEXT_ANSWER)


def _bucket_edge(builder: WorkloadBuilder) -> Iterator[Step]:
    room = min(_USUAL_EDGE, builder.limits.max_model_len - 2)
    edges = [edge for edge in builder.limits.edges if USUAL_BLOCK <= edge <= room]
    powers_of_two = [edge for edge in (32, 64, _USUAL_EDGE) if edge <= room]
    edge = max(edges or powers_of_two, default=32)
    full = builder.alone(f"a full bucket, {edge} tokens", edge, max_tokens=4)
    yield [unscored(full[0])] if isinstance(full, list) and not builder.is_quick else full
    yield builder.alone(f"past a bucket, {edge + 1} tokens", edge + 1, max_tokens=6)


def _thresholds_within_reach(builder: WorkloadBuilder) -> dict[Trait, int]:
    longest = min(builder.longest, builder.limits.max_model_len - 2)
    lengths = {trait: x for trait, x in builder.thresholds.items() if x <= longest}
    chunk_size = lengths.pop(Trait.CHUNKING, None)
    if chunk_size is not None and chunk_size <= max([_MAX_LENGTH_FOR_CHUNKING, *lengths.values()]):
        lengths[Trait.CHUNKING] = chunk_size
    return lengths


def _past_thresholds(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send one request that passes every threshold of length within reach."""
    within_reach = _thresholds_within_reach(builder)
    for trait, threshold in builder.thresholds.items():
        if trait not in (*within_reach, Trait.CHUNKING):  # A full step chunks a short prompt.
            yield not_taken(trait, builder.why_not_as_long(threshold + 1))
    if within_reach:
        threshold = max(within_reach.values())
        length = max(threshold + 1, min(threshold + _OVERSHOOT, builder.limits.max_model_len - 8))
        yield builder.alone(f"long, {length} tokens", length, max_tokens=8)


def _plain_ids(builder: WorkloadBuilder) -> tuple[list[int], set[int]]:
    """Return the special tokens, the template's first, and apart those that mark media."""
    tokenizer = builder.checkpoint.tokenizer
    names = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
    added = getattr(tokenizer, "added_tokens_decoder", None)
    names |= {token: str(x) for token, x in added.items()} if isinstance(added, dict) else {}
    marks = {token for token, name in names.items() if _MEDIA_TOKEN.search(name)}
    settings = vars(builder.checkpoint.config).items()
    marks |= {x for name, x in settings if _MEDIA_TOKEN.search(name) and type(x) is int}
    template = str(getattr(tokenizer, "chat_template", None))
    ordered = sorted(names, key=lambda token: names[token] not in template)
    return [x for x in ordered if x not in marks and x < builder.vocab_size], marks


def _special_tokens(builder: WorkloadBuilder) -> Step:
    """Send the special tokens, and tokens from every stretch of the embedding table."""
    special, marks = _plain_ids(builder)
    last = min(builder.vocab_size, len(builder.checkpoint.tokenizer)) - 1
    spread = (last * number // (_OTHER_TOKENS - 1) for number in range(_OTHER_TOKENS))
    ids = dict.fromkeys([*special[:_MOST_SPECIAL], *(x for x in spread if x not in marks)])
    prompt = (*builder.tokens(2, seed="special"), *ids)[: builder.limits.max_model_len - 2]
    request = builder.request("special tokens", prompt, 2)
    assert request is not None
    return [with_trait(request, Trait.SPECIAL_TOKENS)]


def _sparsity(builder: WorkloadBuilder) -> int:
    """Return of how many experts a token gets one, or 0 if the model has none."""
    config = builder.checkpoint.config.get_text_config()
    counts = (getattr(config, name, None) for name in _NUM_EXPERTS)
    count = next((x for x in counts if isinstance(x, int) and x > 1), 0)
    return -(-count // experts_per_token(config))


def _varied_tokens(builder: WorkloadBuilder) -> Step:
    """Send random tokens, which reach the experts that prose leaves idle."""
    limits = builder.limits
    special, marks = _plain_ids(builder)
    size = min(builder.vocab_size, len(builder.checkpoint.tokenizer))
    ids = sorted(set(range(size)) - marks - set(special))
    wanted = _TOKENS_AN_EXPERT * _sparsity(builder)
    total = min(max(wanted, _VARIED.start), _VARIED.stop - 1)
    length = min(total, builder.longest, limits.max_model_len - 2)
    generator = random.Random(builder.seed_of("varied"))
    requests = (
        builder.request(f"random tokens {x + 1}", tuple(generator.choices(ids, k=length)), 2)
        for x in range(min(8, -(-total // length)))
    )
    return [request for request in requests if request is not None]
