"""Rows come back from the workers, however calls, stages and replicas cut and mixed them."""

import contextlib
import errno
import functools
import itertools
import os
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.errors import EngineLost, InputError
from vllm_toy.integration import verify_calls as calls
from vllm_toy.trace import recording
from vllm_toy.trace.engine_runs import new_run_folder
from vllm_toy.trace.recording import (
    Draws,
    FolderWriter,
    Header,
    Kernels,
    Place,
    Recording,
    RecordingIndex,
    Span,
    Step,
    StoredRows,
)
from vllm_toy.trace.schema import to_line
from vllm_toy.trace.spool import Spool
from vllm_toy.verification import collector as collector_module
from vllm_toy.verification.collector import Collector
from vllm_toy.verification.scratch import scratch_folder

FILES = ("rows", "index.jsonl", "draws.jsonl", "media.jsonl", "seal.json")
steps = st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(1, 9), min_size=1), max_size=6)


class Engine:
    """Workers with real spools and methods. Each stage has one module, named after it."""

    def __init__(self, replicas=1, stages=1, ranks=1):
        self.recorders = {}
        self.largest_answer = 0
        self._methods = {}
        for place in itertools.starmap(
            Place, itertools.product(*map(range, (replicas, stages, ranks)))
        ):
            kernels = Kernels(scales={place.stage: 1.0}, head_sizes={place.stage: (4, 4)})
            index = RecordingIndex(
                place.rank, "layers", {}, {f"norm {place.stage}"}, ranks, kernels=kernels
            )
            spool = Spool(place)
            self.recorders[place] = SimpleNamespace(
                header=Header(place, stages, index),
                spool=spool,
                problem=None,
                stop=spool.close,
                take_draws=functools.partial(next, iter([to_line(Draws(place.replica))]), None),
                take_media=functools.partial(next, iter([b"{}\n"]), None),
            )
            self._methods[place] = calls._VerifyMethods(None)

    def call(self, method, *args):
        answers = []
        for place, methods in self._methods.items():
            if method == calls.START_RECORDING:
                methods._recording = self.recorders[place]
                answers.append((msgspec.json.encode(self.recorders[place].header), None))
            else:
                answers.append(getattr(methods, method.removeprefix("vllm_toy_"))(*args))
        self.largest_answer = max(self.largest_answer, *(len(x or ()) for x, _ in answers))
        return msgspec.msgpack.decode(msgspec.msgpack.encode(answers))

    def step(self, spans, rows_of, replica=0, without=None):
        for place, recorder in self.recorders.items():
            if place.replica == replica and place != without:
                rows = torch.cat([rows_of(place, span) for span in spans])
                recorder.spool.write(spans, f"stage {place.stage}", "output", rows)
                recorder.spool.end_step()

    @contextlib.contextmanager
    def recording(self, folder):
        collector = Collector(self.call, Path(folder), whole_up_to=100)
        collector.start()
        yield collector
        collector.stop()


def numbered(place, span, width=4):
    """Rows that say whose they are."""
    rows = torch.zeros(span.length, width)
    rows[:, 0] = torch.arange(span.start, span.start + span.length)
    rows[:, 1:4] = torch.tensor([ord(span.request[0]), place.stage, place.rank])
    return rows.bfloat16()


def requests_in(recording):
    return {span.request for call in recording.index.calls for span in call} - {""}


def write_two_waves(folder):
    engine = Engine()
    with engine.recording(folder) as collector:
        for request in "ab":
            engine.step([Span(request, 0, 3)], numbered)
            collector.collect()


@settings(max_examples=25)
@given(st.lists(steps, min_size=1, max_size=2), st.integers(1, 3), st.integers(1, 2), st.data())
def test_each_rank_gets_the_rows_of_all_stages_and_replicas(by_replica, stages, ranks, data):
    engine = Engine(len(by_replica), stages, ranks)
    done = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(collector_module, _MESSAGE_BYTES=100, _STEPS_AT_ONCE=2),
        mock.patch.object(recording, "_BLOCK_BYTES", 104),
    ):
        with engine.recording(folder) as collector:
            # The last replica's steps come first, as the stages' order must not depend on it.
            for replica, calls_made in reversed(list(enumerate(by_replica))):
                for lengths in calls_made:
                    named = {f"{request}{replica}": count for request, count in lengths.items()}
                    spans = [Span(x, done.get(x, 0), count) for x, count in named.items()]
                    done |= {span.request: span.start + span.length for span in spans}
                    engine.largest_answer = 0
                    engine.step(spans, numbered, replica)
                    if data.draw(st.booleans()):
                        collector.collect()
                        assert engine.largest_answer <= 100
        recordings = Recording.all_in(Path(folder))
    assert (collector.problem, [x.index.rank for x in recordings]) == (None, list(range(ranks)))
    for rank, found in enumerate(recordings):
        assert found.index.modules == [f"stage {stage}" for stage in range(stages) if done]
        assert (len(found.index.norms), len(found.index.kernels.scales)) == (stages, stages)
        assert requests_in(found) == set(done)
        for (request, length), stage in itertools.product(done.items(), range(stages)):
            [(start, rows)] = found.stretches(f"stage {stage}", "output", request)
            expected = numbered(Place(0, stage, rank), Span(request, 0, length)).float()
            assert (start, torch.equal(rows, expected)) == (0, True)


def test_tokens_that_are_computed_again_keep_their_positions(tmp_path):
    engine = Engine()
    with engine.recording(tmp_path):
        for span in (Span("a", 0, 5), Span("a", 5, 1), Span("a", 2, 7)):
            engine.step([span], numbered)
    stretches = Recording.all_in(tmp_path)[0].stretches("stage 0", "output", "a")
    assert [(start, len(rows)) for start, rows in stretches] == [(0, 6), (2, 7)]


@pytest.mark.parametrize("missing", [0, 1, 2, None])
@pytest.mark.parametrize("place", [Place(0, 0, 1), Place(0, 1, 0)])
def test_a_request_is_left_out_if_any_worker_lacks_a_token(tmp_path, place, missing):
    engine = Engine(stages=2, ranks=2)
    with engine.recording(tmp_path):
        engine.step([Span("a", 0, 2)], numbered)
        for start in range(3):
            lacking = place if missing in (start, None) else None
            engine.step([Span("b", start, 1)], numbered, without=lacking)
    assert [requests_in(x) for x in Recording.all_in(tmp_path)] == [{"a"}, {"a"}]


def test_a_rank_without_one_of_its_stages_is_lost(tmp_path):
    engine = Engine(stages=2, ranks=2)
    del engine._methods[Place(0, 1, 1)]
    with engine.recording(tmp_path):
        engine.step([Span("a", 0, 2)], numbered)
    (found,) = Recording.all_in(tmp_path)
    assert (found.index.world_size, requests_in(found)) == (2, set())


def test_every_rank_gets_all_shards_and_no_padding(tmp_path):
    engine = Engine(ranks=2)
    with engine.recording(tmp_path):
        for whole in (Span("a", 0, 1), Span("a", 1, 4), Span("a", 5, 2), Span("a", 7, 1)):
            half = whole.length // 2
            for place, recorder in engine.recorders.items():
                span = Span("a", whole.start + place.rank * half, half) if half else whole
                rows = numbered(Place(), span) * (1 if half or place.rank == 0 else 0)
                recorder.spool.write([span], "norm", "output", rows, is_shard=bool(half))
            engine.step([whole], numbered)
    for found in Recording.all_in(tmp_path):
        [(_, rows)] = found.stretches("norm", "output", "a")
        assert torch.equal(rows, numbered(Place(), Span("a", 0, 8)).float())
        assert found.index.modules == ["norm", "stage 0"]


def test_equal_tensors_are_stored_once_and_a_collected_spool_is_empty(tmp_path):
    engine = Engine(stages=2, ranks=2)
    rows = torch.randn(64, 1024)
    with engine.recording(tmp_path) as collector:
        for request in "ab":
            engine.step([Span(request, 0, 64)], lambda *_: rows)
            collector.collect()
            sizes = {os.fstat(x.spool._file.fileno()).st_size for x in engine.recorders.values()}
            assert sizes == {0}
    assert (tmp_path / "rows").stat().st_size == rows.nbytes
    assert torch.equal(
        Recording.all_in(tmp_path)[1].stretches("stage 1", "output", "b")[0][1], rows
    )
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(FILES, 0o600)


@pytest.mark.parametrize("calls_left", range(3))
def test_an_engine_that_dies_keeps_the_waves_before(tmp_path, calls_left):
    engine = Engine()
    collector = Collector(lambda *args: engine.call(*args), tmp_path, whole_up_to=100)
    collector.start()
    engine.step([Span("a", 0, 3)], numbered)
    collector.collect()
    engine.step([Span("b", 0, 3)], numbered)
    alive = iter([engine.call] * calls_left)
    engine.call = lambda *args: next(alive, mock.Mock(side_effect=EngineLost("it died")))(*args)
    with pytest.raises(EngineLost):
        collector.stop()
    assert requests_in(Recording.all_in(tmp_path)[0]) == {"a"}


def test_a_full_scratch_folder_is_named_by_its_setting():
    engine = Engine()
    full = OSError(errno.ENOSPC, "No space left on device")
    with scratch_folder() as scratch, engine.recording(new_run_folder(scratch, 1)) as collector:
        engine.step([Span("a", 0, 3)], numbered)
        with mock.patch.object(FolderWriter, "add_lines", side_effect=full):
            collector.collect()
    assert collector.problem == "TMPDIR cannot hold the recording: No space left on device"


def test_a_full_folder_is_named_and_keeps_the_waves_before(tmp_path):
    engine = Engine()
    full = OSError(errno.ENOSPC, "No space left on device")
    with engine.recording(tmp_path) as collector:
        engine.step([Span("a", 0, 3)], numbered)
        collector.collect()
        engine.step([Span("b", 0, 3)], numbered)
        with mock.patch.object(FolderWriter, "add_lines", side_effect=full):
            collector.collect()
        assert engine.recorders[Place()].spool._file.closed
    assert collector.problem == f"{tmp_path} cannot hold the recording: No space left on device"
    assert requests_in(Recording.all_in(tmp_path)[0]) == {"a"}


@settings(max_examples=40)
@given(st.sampled_from(FILES), st.floats(0, 1, exclude_max=True), st.integers(0, 8))
def test_a_cut_or_a_flipped_bit_is_an_error(name, share, bit):
    with tempfile.TemporaryDirectory() as folder:
        write_two_waves(folder)
        path = Path(folder) / name
        data = bytearray(path.read_bytes())
        place = int(share * len(data))
        data[place:] = b"" if bit == 8 else bytes([data[place] ^ 1 << bit]) + data[place + 1 :]
        path.write_bytes(data)
        with pytest.raises(InputError, match="is damaged"):
            Recording.all_in(Path(folder))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("replace", "words"),
    [
        (lambda *_: None, "cannot be read"),
        (Path.symlink_to, "is a link"),
        (lambda path, _: os.mkfifo(path), "not a plain file"),
    ],
)
def test_a_file_that_is_gone_or_leaves_the_folder_is_an_error(tmp_path, name, replace, words):
    folder = tmp_path / "recording"
    folder.mkdir()
    write_two_waves(folder)
    replace(folder / name, (folder / name).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match=f"{name} .*{words}"):
        Recording.all_in(folder)


@pytest.mark.parametrize(
    "change", [{"call": 1}, {"offset": 1}, {"offset": -1}, {"num_rows": 1}, {"dtype": "load"}]
)
def test_an_index_that_lists_other_rows_is_an_error(tmp_path, change):
    piece = msgspec.structs.replace(StoredRows(0, 0, "float32", 2, 1, False), **change)
    writer = FolderWriter(tmp_path)
    writer.add_rows(bytes(8))
    writer.add_lines([Header(Place(), 1, RecordingIndex(0, "layers", {}))])
    writer.add_lines([Step(Place(), [[Span("a", 0, 2)]], [("mlp", "output", piece)])])
    writer.seal()
    with pytest.raises(InputError, match="is not as verify writes it"):
        Recording.all_in(tmp_path)
