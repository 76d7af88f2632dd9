"""Has an engine's workers record, and brings their recordings into one folder.

Everything travels as plain bytes through `collective_rpc`, so no worker needs to see the folder.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from vllm_toy.errors import EngineLost, UnsupportedError
from vllm_toy.integration import verify_calls as calls
from vllm_toy.integration.coverage import first_reason, why_positions_unknown
from vllm_toy.trace.recording import ByteRange, FolderWriter, Header, Place, Step, in_blocks
from vllm_toy.trace.spool import SpooledStep
from vllm_toy.verification.scratch import is_scratch

# vLLM's queue from a worker has ten slots in shared memory, and each keeps the pages that it used.
_MESSAGE_BYTES = 2**22
_STEPS_AT_ONCE = 16
# Equal tensors are stored once: smaller ones than this only among the steps of one fetch.
_LARGE_BYTES = 2**17


class Collector:
    """Records one workload. Each method may raise `EngineLost`."""

    def __init__(
        self, call: Callable[..., list[Any]], folder: Path, whole_up_to: int | None
    ) -> None:
        """`call` calls a method of every worker. Longer prompts than `whole_up_to` are sampled.

        With None, no part of the model is recorded, and only the sampler is.
        """
        self._call = call
        self._folder = folder
        self._whole_up_to = whole_up_to
        self._writer: FolderWriter | None = None  # Only while it is worth collecting more.
        self._places: list[Place] = []  # In the order in which the workers answer.
        self._large: dict[bytes, int] = {}  # By a tensor's digest, its offset in the folder.
        self.problem: str | None = None  # Why the recording is incomplete, if it is.

    def start(self) -> None:
        with self._giving_up_on_errors():
            writer = FolderWriter(self._folder)
            answers = self._ask(calls.START_RECORDING, self._whole_up_to)
            if self.problem is not None:  # No request could be judged without that worker.
                raise UnsupportedError(self.problem)
            headers = [msgspec.json.decode(answer, type=Header) for answer in answers]
            self._places = [header.place for header in headers]
            writer.add_lines(headers)
            writer.seal()
            self._writer = writer

    def collect(self) -> None:
        """Bring in what has been recorded so far. Call it while no request runs."""
        # Workers hand each step over once, so a fetch that breaks off cannot be taken up again.
        writer, self._writer = self._writer, None
        if writer is None:
            return
        with self._giving_up_on_errors():
            while any(by_worker := self._ask(calls.TAKE_STEPS, _STEPS_AT_ONCE)):
                small: dict[bytes, int] = {}
                steps = [
                    self._fetch_steps(writer, worker, lines or (), small)
                    for worker, lines in enumerate(by_worker)
                ]
                # Step by step, so that the ranks' shares of a call stay together.
                writer.add_lines([x for each in itertools.zip_longest(*steps) for x in each if x])
                writer.seal()
            adders = {calls.TAKE_DRAWS: writer.add_draws, calls.TAKE_MEDIA: writer.add_media}
            for method, add in adders.items():
                while any(by_worker := self._ask(method)):
                    add(b"".join(filter(None, by_worker)))
                    writer.seal()
            self._writer = writer

    def stop(self) -> None:
        """Collect the rest, and leave the workers as they were. Safe after a failed `start`."""
        try:
            self.collect()
        finally:
            self._writer = None
            self._ask(calls.STOP_RECORDING)

    def _ask(self, method: str, *args: object) -> list[Any]:
        """Return each worker's result, and note the first problem that one of them has."""
        answers = self._call(method, *args)
        for _, problem in answers:
            self.problem = self.problem or problem
        return [result for result, _ in answers]

    def _fetch_steps(
        self, writer: FolderWriter, worker: int, lines: Iterable[ByteRange], small: dict[bytes, int]
    ) -> list[Step]:
        """Store the rows of a worker's steps, and return the steps with the folder's offsets."""
        spooled = msgspec.json.Decoder(SpooledStep).decode_lines(
            b"".join(self._read(worker, lines))
        )
        wanted = []
        end = writer.rows_bytes
        for step, digests in spooled:
            for (_, _, piece), digest in zip(step.pieces, digests, strict=True):
                stored = self._large if piece.num_bytes >= _LARGE_BYTES else small
                if digest not in stored:
                    stored[digest] = end
                    wanted.append((piece.offset, piece.num_bytes))
                    end += piece.num_bytes
                piece.offset = stored[digest]
        for data in self._read(worker, wanted):
            writer.add_rows(data)
        return [step for step, _ in spooled]

    def _read(self, worker: int, ranges: Iterable[ByteRange]) -> Iterator[bytes]:
        place = self._places[worker]
        for block in in_blocks(ranges, _MESSAGE_BYTES):
            data = self._ask(calls.READ_RECORDING, list(place), block)[worker]
            if data is None or len(data) != sum(length for _, length in block):
                raise UnsupportedError(f"{place} did not send its recording")
            yield data

    @contextlib.contextmanager
    def _giving_up_on_errors(self) -> Iterator[None]:
        """Make an error end the recording, and not the run, whose outputs can still be judged."""
        try:
            yield
        except EngineLost:
            raise
        except Exception as error:
            where = "TMPDIR" if is_scratch(self._folder) else str(self._folder)
            self.problem = self.problem or calls.recording_problem(error, where)
            self._ask(calls.STOP_RECORDING)  # Or their own disks would fill up too.


def why_no_recording(config: Any) -> str | None:
    """Why only this engine's outputs can be judged, if so."""
    parallel = config.parallel_config
    splits = ("decode_context_parallel_size", "prefill_context_parallel_size")
    reasons = {
        "context parallelism splits the tokens": any(getattr(parallel, x, 1) > 1 for x in splits),
        "micro-batching splits a step": getattr(parallel, "use_ubatching", False),
    }
    return first_reason(reasons) or why_positions_unknown(config)
