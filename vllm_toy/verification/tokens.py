"""Cuts single tokens out of the ranks' recordings, as the samples that shadow mode judges."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.oracle.modules.sample import Sample
from vllm_toy.reference.layout import AttentionTensor, EngineModules, parent_of
from vllm_toy.reference.module_map import ModuleMap
from vllm_toy.trace.recording import Recording, kernel_module
from vllm_toy.verification.recorded import TokenSource, engine_modules, read_rows

KERNEL_SLOTS = (
    AttentionTensor.QUERY,
    AttentionTensor.KEY,
    AttentionTensor.VALUE,
    AttentionTensor.ATTENDED,
)
_MOST_TOKENS = 1024  # In one sample.
_MOST_ELEMENTS = 2**27  # Of its tensors. The judge holds each about ten times as many bytes.


class Tokens(NamedTuple):
    """Some tokens of one request."""

    batch: Batch
    sources: Sequence[TokenSource]
    positions: Sequence[int]  # Ascending.


class RecordedTokens:
    """Reads tokens from the recordings of all ranks."""

    def __init__(self, recordings: Sequence[Recording], modules: ModuleMap) -> None:
        self.recordings = recordings
        self.index = index = recordings[0].index
        self.kernels = index.kernels
        self.engine = engine_modules(index) if index.is_eager else EngineModules("", [], set(), [])
        paired = modules.paired_with(self.engine).engine_paths
        self._slots = [
            (path, slot)
            for name, path in paired.items()
            if modules.has_tokens(name) and parent_of(path) not in index.stacks
            for slot in index.pieces.get(path, ())
            if slot.startswith(("input", "output"))
        ]

    def tokens_of(self, batch: Batch, sources: Sequence[TokenSource]) -> Tokens:
        """Return the request's own tokens that have rows."""
        kernels = [(kernel_module(x), AttentionTensor.ATTENDED.value) for x in self.kernels.scales]
        positions: set[int] = set()
        for module, slot in [*kernels, *self._slots][:1] if sources else ():
            for start, rows in self.recordings[0].stretches(module, slot, sources[-1].request):
                positions.update(range(start, min(start + len(rows), len(batch.token_ids))))
        return Tokens(batch, sources, sorted(positions))

    def of_kernel(
        self, tokens: Tokens, rank: int, depth: int, slot: str
    ) -> tuple[Tensor, Tensor] | None:
        """Return one rank's `[n, heads, D]` in the kernel's dtype, and a mask of its rows."""
        found = self._read(tokens, rank, kernel_module(depth), slot)
        if found is None:
            return None
        rows, is_filled = found
        is_like_value = slot in (AttentionTensor.VALUE, AttentionTensor.ATTENDED)
        return rows.unflatten(1, (-1, self.kernels.head_sizes[depth][is_like_value])), is_filled

    def in_samples(self, requests: Iterable[Tokens]) -> list[list[Tokens]]:
        """Deal the tokens out into lists that each fit in memory as a sample."""
        kernels = [(kernel_module(x), slot) for x in self.kernels.scales for slot in KERNEL_SLOTS]
        stored = (self.index.pieces.get(path, {}).get(slot) for path, slot in kernels + self._slots)
        width = len(self.recordings) * sum(pieces[0].width for pieces in stored if pieces)
        size = min(_MOST_TOKENS, max(32, _MOST_ELEMENTS // max(1, width)))
        samples: list[list[Tokens]] = []
        room = 0
        for tokens in requests:
            for start in range(0, len(tokens.positions), size):
                piece = tokens._replace(positions=tokens.positions[start : start + size])
                if len(piece.positions) > room:
                    samples.append([])
                    room = size
                samples[-1].append(piece)
                room -= len(piece.positions)
        return samples

    def sample(self, requests: Sequence[Tokens]) -> Sample:
        """Join the tokens of these requests, with the tensors that all of them have."""
        by_request = [_described(tokens) | dict(self._tensors(tokens)) for tokens in requests]
        width = min(each[keys.LOGPROBS].shape[1] for each in by_request)
        tensors = {}
        for name in [name for name in by_request[0] if all(name in x for x in by_request)]:
            is_listed = name in (keys.LOGPROB_IDS, keys.LOGPROBS)
            pieces = [each.pop(name) for each in by_request]
            tensors[name] = torch.cat([x[:, :width] for x in pieces] if is_listed else pieces)
        for name in [name for name in tensors if keys.of_other_ranks(name) in tensors]:
            if (tensors[keys.of_other_ranks(name)] == tensors[name][:, None]).all():
                del tensors[keys.of_other_ranks(name)]
        return Sample(tensors, list(self.engine.called), self.kernels.scales)

    def _tensors(self, tokens: Tokens) -> Iterator[tuple[str, Tensor]]:
        ranks = range(len(self.recordings))
        for depth in self.kernels.scales:
            for slot in KERNEL_SLOTS:
                is_history = slot in (AttentionTensor.KEY, AttentionTensor.VALUE)
                holders = ranks[:: self.kernels.kv_copies] if is_history else ranks
                heads = _whole(self.of_kernel(tokens, rank, depth, slot) for rank in holders)
                if heads:
                    yield keys.kernel_key(depth, slot), torch.cat(heads, dim=1)
        for path, in_turn in self._slots:
            if by_rank := _whole(self._read(tokens, rank, path, in_turn) for rank in ranks):
                name, _, turn = in_turn.partition("#")
                key = keys.module_key(path, name, int(turn or 0))
                yield key, by_rank[0]
                if by_rank[1:]:
                    yield keys.of_other_ranks(key), torch.stack(by_rank[1:], dim=1)

    def _read(
        self, tokens: Tokens, rank: int, module: str, slot: str
    ) -> tuple[Tensor, Tensor] | None:
        recording = self.recordings[rank]
        found = read_rows(recording, tokens.sources, module, slot, tokens.positions)
        if found is None:
            return None
        dtype = getattr(torch, recording.index.pieces[module][slot][0].dtype)
        return found.rows.to(dtype), found.is_filled


def _whole(by_rank: Iterable[tuple[Tensor, Tensor] | None]) -> list[Tensor]:
    """Return each rank's rows, or nothing if any rank lacks some."""
    found = list(by_rank)
    rows = [each[0] for each in found if each is not None and each[1].all()]
    return rows if len(rows) == len(found) else []


def _described(tokens: Tokens) -> dict[str, Tensor]:
    """Return what the request and its answer say of each token."""
    batch = tokens.batch
    outputs = batch.outputs
    assert isinstance(outputs, Logprobs)
    positions = torch.tensor(tokens.positions)
    nearest = torch.searchsorted(outputs.positions, positions).clamp(max=len(outputs.ids) - 1)
    is_first_time = positions >= tokens.sources[-1].recomputed_until
    return {
        keys.TOKEN_IDS: batch.token_ids[positions],
        keys.POSITIONS: positions,
        keys.IS_DECODE: batch.is_decode[positions],
        keys.REQUESTS: torch.full_like(positions, batch.number),
        keys.HAS_LOGITS: (outputs.positions[nearest] == positions) & is_first_time,
        keys.LOGPROB_IDS: outputs.ids[nearest],
        keys.LOGPROBS: outputs.logprobs[nearest],
    }
