"""Paged causal attention in torch, over a `[blocks, kv_heads, block_size, 2 * D]` cache."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_toy.ops import native

# Long prefills go in chunks: the scores stay small, and keys ahead of a chunk are skipped.
_MAX_QUERIES = 512
# Bounds the copy of the cache that one batched decode call makes.
_MAX_BATCHED_KEYS = 16384
# Up to this many scores per head, reading the cache in place beats gathering it for a GEMM.
_MAX_SCATTERED_SCORES = 2048
# vLLM allocates a float8 cache as bytes. Its scales are 1 unless the weights are quantised.
_FLOAT8 = torch.finfo(torch.float8_e4m3fn)

# By batch row: the first and last position of each image whose tokens all see each other.
ImageRanges = dict[int, list[tuple[int, int]]]


@dataclass(frozen=True)
class QueryChunk:
    """`L` queries of each of `B` requests, with the `S` cached tokens that they may see."""

    tokens: Tensor | slice  # B * L rows of the step's packed queries
    cache_rows: Tensor  # [B, kv_heads, S] rows of the flattened cache
    distance: Tensor  # [B, 1, L, S] query position minus key position
    visible: Tensor  # [B, 1, L, S]

    def queries(self, packed: Tensor) -> Tensor:
        """Pick this chunk's queries, `[B, H, L, D]` in float32, from `[tokens, H, D]`."""
        by_request = packed[self.tokens].unflatten(0, (len(self.visible), -1))
        return by_request.transpose(1, 2).float()


def _cache_rows(slots: Tensor, cache: Tensor) -> Tensor:
    """Turn slots `[..., S]` into rows `[..., kv_heads, S]` of `cache.view(-1, 2 * D)`."""
    _, num_kv_heads, block_size, _ = cache.shape
    slots = slots.long().unsqueeze(-2)
    heads = torch.arange(num_kv_heads)[:, None]
    return (slots // block_size * num_kv_heads + heads) * block_size + slots % block_size


def write(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Store `key` and `value`, `[tokens, kv_heads, D]`. A negative slot is padding."""
    slots = slots.clamp(min=0)  # Block 0 is vLLM's null block, which no request reads.
    entries = torch.cat([key, value], dim=-1)[: len(slots)]
    if cache.dtype == torch.uint8:
        saturated = entries.clamp(-_FLOAT8.max, _FLOAT8.max)
        entries = saturated.to(torch.float8_e4m3fn).view(torch.uint8)
    block_size = cache.shape[2]
    cache[slots // block_size, :, slots % block_size] = entries


def read(cache: Tensor, chunk: QueryChunk) -> Tensor:
    """The entries that `chunk` may see, `[B, kv_heads, S, 2 * D]`, in float32."""
    entries = cache.view(-1, cache.shape[-1]).index_select(0, chunk.cache_rows.flatten())
    if cache.dtype == torch.uint8:
        entries = entries.view(torch.float8_e4m3fn)
    return entries.unflatten(0, chunk.cache_rows.shape).float()


def _last_visible(positions: Tensor, images: list[tuple[int, int]], seq_len: int) -> Tensor:
    """The last key that each of one request's `positions` sees: itself, or its image's last."""
    reach = positions
    for first, last in images:
        is_inside = (positions >= first) & (positions <= last)
        reach = reach.masked_fill(is_inside, min(last, seq_len - 1))
    return reach


def plan(
    starts: list[int],
    seq_lens: list[int],
    block_table: Tensor,
    window: int | None,
    cache: Tensor,
    images: ImageRanges | None = None,
) -> list[QueryChunk]:
    """Cut a step into chunks: each prefill apart, and decodes of similar length together."""
    block_size = cache.shape[2]

    def chunk(requests: list[int], first_tokens: list[int], length: int) -> QueryChunk:
        tokens = torch.tensor(first_tokens)[:, None] + torch.arange(length)
        # A request's last token in the step stands at the end of its sequence.
        offsets = torch.tensor([seq_lens[request] - starts[request + 1] for request in requests])
        positions = tokens + offsets[:, None]  # [B, L]
        reach = positions
        if images and len(requests) == 1:  # Batched rows end their sequences.
            request = requests[0]
            reach = _last_visible(positions, images.get(request, []), seq_lens[request])
        last = reach[:, -1:]
        first = (positions[:, :1] - window + 1).clamp(min=0) if window else torch.zeros_like(last)
        keys = first + torch.arange(int((last - first).max()) + 1)  # [B, S]
        distance = (positions[:, :, None] - keys[:, None, :])[:, None].int()
        visible = (keys[:, None, :] <= reach[:, :, None])[:, None]
        if window:  # It hides only earlier keys, also within an image.
            visible &= distance < window
        # Padding repeats the request's own last token. Another slot could hold NaN.
        keys = torch.minimum(keys, last)
        blocks = block_table[requests].gather(1, keys // block_size).long()
        slots = blocks * block_size + keys % block_size
        rows = range(first_tokens[0], first_tokens[-1] + length, length)
        are_adjacent = first_tokens == list(rows)
        return QueryChunk(
            tokens=slice(rows.start, rows.stop) if are_adjacent else tokens.flatten(),
            cache_rows=_cache_rows(slots, cache),
            distance=distance,
            visible=visible,
        )

    def size_class(request: int) -> int:
        return min(seq_lens[request], window or seq_lens[request]).bit_length()

    chunks = []
    decodes = []
    for request, (start, end) in enumerate(itertools.pairwise(starts)):
        if end - start == 1:
            decodes.append(request)
        else:
            for first in range(start, end, _MAX_QUERIES):
                chunks.append(chunk([request], [first], min(_MAX_QUERIES, end - first)))
    for bits, group in itertools.groupby(sorted(decodes, key=size_class), key=size_class):
        requests = list(group)
        batch_size = max(1, _MAX_BATCHED_KEYS >> bits)
        for first in range(0, len(requests), batch_size):
            batch = requests[first : first + batch_size]
            chunks.append(chunk(batch, [starts[request] for request in batch], 1))
    return chunks


def attend(
    query: Tensor,
    cache: Tensor,
    chunk: QueryChunk,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """Return `[B * L, H, Dv]` for one chunk of `query`, `[tokens, H, D]`."""
    head_size = query.shape[-1]
    length, num_keys = chunk.visible.shape[2:]
    is_plain = not softcap and sinks is None and alibi_slopes is None
    is_small = length == 1 or length * num_keys <= _MAX_SCATTERED_SCORES
    if is_plain and is_small and cache.shape[-1] == 2 * head_size and native.accepts(query, cache):
        return native.attend(query[chunk.tokens], cache, chunk.cache_rows, chunk.visible, scale)

    entries = read(cache, chunk)
    key = entries[..., :head_size]
    value = entries[..., head_size:]
    query = chunk.queries(query)
    batch, num_heads = query.shape[:2]
    by_kv_head = (batch, key.shape[1], -1)
    if is_plain:
        if length == 1:  # A KV head's query heads go in as rows, so that it is read once.
            rows = query.reshape(*by_kv_head, head_size)
            output = F.scaled_dot_product_attention(rows, key, value, chunk.visible, scale=scale)
            return output.reshape(batch, num_heads, -1)
        output = F.scaled_dot_product_attention(
            query, key, value, chunk.visible, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).flatten(0, 1)

    products = query.reshape(*by_kv_head, head_size) @ key.mT
    logits = products.view(batch, num_heads, length, num_keys)
    logits *= scale
    if softcap:
        logits.div_(softcap).tanh_().mul_(softcap)
    if alibi_slopes is not None:
        logits -= alibi_slopes[:, None, None] * chunk.distance
    logits.masked_fill_(~chunk.visible, -torch.inf)
    weights = logits.softmax(-1).view(*by_kv_head, num_keys)
    output = (weights @ value).view(batch, num_heads, length, -1)
    if sinks is not None:
        # The keys' share of a softmax that the sink has joined.
        output *= torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks.float()[:, None, None])
    return output.transpose(1, 2).flatten(0, 1)
