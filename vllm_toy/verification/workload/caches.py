"""The built-in requests that must hit a cache of keys and values, and those that must miss it."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_toy.verification.exchange import Depth, Request
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken, with_trait
from vllm_toy.verification.workload.lengths import USUAL_BLOCK, drafted, unscored

_REST = 5  # Of the first prompt, after the blocks that others share.
_OTHER_END = 9


def cache_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send two prompts with one prefix, even without a prefix cache, so that runs compare."""
    limits = builder.limits
    length = _prefix_length(builder)
    max_tokens = 12 if builder.is_quick else 3 + limits.num_drafts
    if length + _OTHER_END > min(builder.longest, limits.max_model_len - 1):
        yield not_taken(Trait.CACHED_PREFIX, builder.why_not_as_long(length + _OTHER_END))
        yield builder.alone("plain", min(37, limits.max_model_len // 2), max_tokens=24)
        return
    start = builder.tokens(length + _REST, seed="prefix")
    other_end = builder.tokens(_OTHER_END + 1, seed="suffix")[1:]
    first = builder.request("new prefix", start, max_tokens)
    assert first is not None
    yield [first]
    shared = start[:length] + other_end
    second = _beside(builder, first, "shared prefix", shared, Depth.PARTS)
    if not limits.has_prefix_cache:
        yield not_taken(Trait.CACHED_PREFIX, "it needs --enable-prefix-caching")
        yield [replace(second, scores_prompt=first.scores_prompt)]
        return
    yield [with_trait(second, Trait.CACHED_PREFIX)]
    if builder.is_quick:
        assert builder.why_small is not None
        yield not_taken("cache hits with a short rest, and look-alikes", builder.why_small)
        return
    yield from _short_rests(builder, first, start, length)
    yield from _look_alikes(builder, first, start, length)
    if limits.max_num_seqs > 1:
        hit = _beside(builder, first, "a cache hit beside a new prompt", shared)
        new = builder.text("a new prompt beside a cache hit", _OTHER_END - 2, max_tokens)
        assert new is not None
        yield [with_trait(hit, Trait.CACHED_PREFIX), unscored(new)]


def embedding_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send prompts whose ids are equal, and whose embeddings are those of different texts."""
    if not builder.limits.takes_embeddings:
        return
    length = _prefix_length(builder) + _REST
    config = builder.checkpoint.config.get_text_config()
    if getattr(config, "hidden_size_per_layer_input", None):
        yield not_taken(Trait.EMBEDDINGS, "this model's layers also look up the tokens' ids")
        return
    if builder.why_small or length + 2 > min(builder.longest, builder.limits.max_model_len):
        yield not_taken(Trait.EMBEDDINGS, builder.why_small or builder.why_not_as_long(length))
        return
    one, other = (builder.tokens(length, seed=f"embedded {x}") for x in (1, 2))
    first = builder.request("embeddings", one, 3)
    assert first is not None
    middle = range(2, length - _REST - 1)
    mixed = one[: middle.start] + other[middle.start : middle.stop] + one[middle.stop :]
    for name, prompt, embedded, trait in (
        ("embeddings", one, range(length), None),
        ("the same embeddings", one, range(length), Trait.CACHED_PREFIX),
        ("other embeddings", other, range(length), Trait.LOOK_ALIKE),
        ("tokens and embeddings", one, middle, None),
        ("the same tokens and other embeddings", mixed, middle, Trait.LOOK_ALIKE),
    ):
        request = replace(_beside(builder, first, name, prompt), embedded=embedded)
        is_meant = trait is not None and builder.limits.has_prefix_cache
        yield [with_trait(request, Trait.EMBEDDINGS, *([trait] if trait and is_meant else []))]


def connector_steps(builder: WorkloadBuilder) -> tuple[list[Step], list[Step]]:
    """Return the steps that store blocks through the KV connector, and those that load them.

    Other requests should run in between, since a connector may store in the background.
    """
    if not builder.limits.has_connector:
        return [], []
    length = _prefix_length(builder) + _REST
    if builder.why_small or length + 2 > min(builder.longest, builder.limits.max_model_len):
        why = builder.why_small or builder.why_not_as_long(length)
        return [], [not_taken(Trait.CONNECTOR, why)]
    prompt = builder.tokens(length, seed="connector")
    stored = builder.request("stored by the connector", prompt, 3 + builder.limits.num_drafts)
    assert stored is not None
    loaded = _beside(builder, stored, "loaded by the connector", prompt, Depth.PARTS)
    return [[unscored(stored)]], [[with_trait(loaded, Trait.CONNECTOR)]]


def _prefix_length(builder: WorkloadBuilder) -> int:
    """A drafter with a cache of its own makes vLLM compute a hit's last block again."""
    block = builder.limits.block_size
    return block * (2 if block <= 2 * USUAL_BLOCK or builder.limits.num_drafts else 1)


def _beside(
    builder: WorkloadBuilder,
    first: Request,
    name: str,
    prompt: tuple[int, ...],
    depth: Depth = Depth.OUTPUTS,
) -> Request:
    """Make a request that is allowed to use the blocks of `first`."""
    request = builder.request(name, prompt, first.max_tokens)
    assert request is not None
    request = request if builder.is_quick else drafted(builder, request)
    return replace(unscored(request, depth), salt=first.salt)


def _short_rests(
    builder: WorkloadBuilder, first: Request, start: tuple[int, ...], length: int
) -> Iterator[Step]:
    """What is left of such a prompt looks like a step of decoding, with or without drafts."""
    num_drafts = builder.limits.num_drafts
    text = start + builder.tokens(num_drafts + 2, seed="rest")[1:]
    for rest in sorted({1, 2, 3, num_drafts + 1}):
        if length + rest < builder.limits.max_model_len:
            depth = Depth.PARTS if rest in (1, num_drafts + 1) else Depth.OUTPUTS
            name = f"a cache hit and {rest} more"
            hit = _beside(builder, first, name, text[: length + rest], depth)
            yield [with_trait(hit, Trait.CACHED_PREFIX)]
    yield [_beside(builder, first, "a prompt that is all cached", start[:length])]


def _look_alikes(
    builder: WorkloadBuilder, first: Request, start: tuple[int, ...], length: int
) -> Iterator[Step]:
    block = builder.limits.block_size
    last = next(token for token in start if token != start[length - 1])
    prompts = {"a block with another last token": (*start[: length - 1], last, start[length])}
    if 2 * block + 2 <= min(builder.longest, builder.limits.max_model_len):
        prompts["a cached block in another place"] = start[length - block : length] * 2 + (last,)
    for name, prompt in prompts.items():
        yield [with_trait(_beside(builder, first, name, prompt), Trait.LOOK_ALIKE)]
