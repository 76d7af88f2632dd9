"""Under tensor parallelism, brings every rank's heads and partial sums to the first rank.

Tensors travel through a temporary folder. A collective would stall serving if one rank failed.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from vllm_toy.oracle.modules import sample as keys
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.reference.source import NoReference
from vllm_toy.shadow.model.sample import CallId, PendingTokens

STEPS_AHEAD = 2  # Another rank may have begun the next step already.
_PLAN_BYTES = 8
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_MAX_WAITING_FILES = 512
_MAX_WAITING_BYTES = 2**30


def _is_of_kernel(name: str) -> bool:
    return name.startswith("kernel/")


def _is_of_module(name: str) -> bool:
    return name.startswith("module/")


class RankExchange:
    """One rank's end of the shared folder."""

    def __init__(self, folder: Path, rank: int, size: int, kv_copies: int) -> None:
        """Open the folder. `kv_copies` neighbouring ranks hold the same KV head."""
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise NoReference(f"{folder}, where its ranks would meet, is another user's")
        self._folder = folder
        self._rank = rank
        self._size = size
        self._kv_copies = kv_copies
        self._plan = os.open(folder / "plan", os.O_RDWR | os.O_CREAT, 0o600)

    def announce(self, step: int) -> None:
        """Tell the other ranks which step to sample."""
        os.pwrite(self._plan, step.to_bytes(_PLAN_BYTES), 0)

    def announced(self) -> int:
        return int.from_bytes(os.pread(self._plan, _PLAN_BYTES, 0))

    def end(self) -> None:
        """Tell the other ranks that nothing will be collected any more."""
        with contextlib.suppress(OSError):
            os.pwrite(self._plan, b"\1", _PLAN_BYTES)
            for path in self._folder.glob("*.heads"):
                path.unlink(missing_ok=True)

    def has_ended(self) -> bool:
        return bool(os.pread(self._plan, 1, _PLAN_BYTES))

    def _has_room(self, nbytes: int) -> bool:
        paths = list(self._folder.iterdir())
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                nbytes += path.stat().st_size
        return len(paths) <= _MAX_WAITING_FILES and nbytes <= _MAX_WAITING_BYTES

    def _path(self, call: CallId, rank: int) -> Path:
        return self._folder / f"{call.step}-{call.number}-{rank}.heads"

    def hand_over(
        self, call: CallId, pieces: Mapping[str, list[Tensor]], wait_for_copies: Callable[[], None]
    ) -> None:
        """Leave this rank's tensors for the first rank. Call it off the serving thread."""
        wait_for_copies()
        names = [name for name in pieces if _is_of_kernel(name) or _is_of_module(name)]
        nbytes = sum(piece.nbytes for name in names for piece in pieces[name])
        if self.has_ended() or not self._has_room(nbytes):
            return
        heads = {name: torch.cat(pieces[name]) for name in names}
        path = self._path(call, self._rank)
        draft = path.with_suffix(".part")
        draft.write_bytes(safetensors.torch.save(heads))
        draft.replace(path)

    def join(self, pending: PendingTokens) -> bool:
        """Add the other ranks' tensors to the first rank's. Return whether all heads came.

        If some did not, `pending` loses its kernels' tensors.
        """
        own = {
            name: pending.pieces.pop(name) for name in list(pending.pieces) if _is_of_kernel(name)
        }
        by_rank = [{name: torch.cat(pieces) for name, pieces in own.items()}]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for rank in range(1, self._size):
            path = self._path(pending.call, rank)
            while not path.exists() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            with contextlib.suppress(FileNotFoundError):
                by_rank.append(safetensors.torch.load(path.read_bytes()))
                path.unlink()
        shapes = [
            {key: x.shape for key, x in held.items() if _is_of_kernel(key)} for held in by_rank
        ]
        if shapes != shapes[:1] * self._size:
            return False
        for name in own:
            is_kv = name.rpartition("/")[2] in (AttentionTensor.KEY, AttentionTensor.VALUE)
            holders = by_rank[:: self._kv_copies] if is_kv else by_rank
            pending.pieces[name] = [torch.cat([heads[name] for heads in holders], dim=1)]
        _add_shares(pending, by_rank[1:])
        return True

    def forget_before(self, step: int, waiting: Collection[CallId] = ()) -> None:
        """Delete the files of earlier steps, except those of calls that are still `waiting`."""
        for path in self._folder.glob("*.heads"):
            call = CallId(*map(int, path.name.split("-")[:2]))
            if call.step < step and call not in waiting:
                path.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _add_shares(pending: PendingTokens, others: list[dict[str, Tensor]]) -> None:
    """Keep the other ranks' tensors where they differ, as they do before a deferred all-reduce."""
    for name in [name for name in pending.pieces if _is_of_module(name)]:
        own = torch.cat(pending.pieces[name])
        shares = [held[name] for held in others if name in held and held[name].shape == own.shape]
        if len(shares) == len(others) and not all(torch.equal(x, own) for x in shares):
            pending.pieces[keys.of_other_ranks(name)] = [torch.stack(shares, dim=1)]
