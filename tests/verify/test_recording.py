"""A recording gives each request's rows back, however the calls cut and mixed them."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.trace.recording import Recording, RecordingIndex, RecordingWriter, Span

calls = st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(1, 40), min_size=1))


def written(folder, steps, width=4, dtype=torch.float32):
    """Also return each request's rows, by span."""
    writer = RecordingWriter(folder, RecordingIndex(0, "layers", {}))
    rows = {}
    for spans in steps:
        pieces = [torch.randn(span.length, width).to(dtype) for span in spans]
        rows |= zip(spans, pieces, strict=True)
        writer.begin_call(spans)
        writer.write("mlp", "output", torch.cat(pieces))
        writer.end_step()
    return Recording.all_in(folder)[0], rows


@given(calls, st.sampled_from([4, 2048]), st.sampled_from([torch.bfloat16, torch.float32]))
def test_rows_come_back_in_order(calls, width, dtype):
    done = dict.fromkeys("abc", 0)
    steps = []
    for lengths in calls:
        steps.append([Span(request, done[request], count) for request, count in lengths.items()])
        done |= {request: done[request] + count for request, count in lengths.items()}
    with tempfile.TemporaryDirectory() as folder:
        recording, rows = written(Path(folder), steps, width, dtype)
        for request in filter(done.get, done):
            [(start, found)] = recording.stretches("mlp", "output", request)
            expected = torch.cat([x for span, x in rows.items() if span.request == request])
            assert (start, torch.equal(found, expected.float())) == (0, True)


def test_tokens_that_are_computed_again_keep_their_positions(tmp_path):
    steps = [[Span("a", 0, 5)], [Span("a", 5, 1)], [Span("a", 2, 7)]]
    recording, _ = written(tmp_path, steps)
    stretches = recording.stretches("mlp", "output", "a")
    assert [(start, len(rows)) for start, rows in stretches] == [(0, 6), (2, 7)]


@given(st.floats(0, 1))
def test_a_writer_that_dies_at_any_byte_leaves_its_finished_steps(share):
    steps = [[Span("a", start, 2)] for start in range(0, 10, 2)]
    with tempfile.TemporaryDirectory() as folder:
        _, rows = written(Path(folder), steps)
        (index,) = Path(folder).glob("*.jsonl")
        kept = index.read_bytes()[: round(share * index.stat().st_size)]
        index.write_bytes(kept)
        recordings = Recording.all_in(Path(folder))
        found = [
            x.rows for recording in recordings for x in recording.stretches("mlp", "output", "a")
        ]
    finished = list(rows.values())[: max(0, kept.count(b"\n") - 1)]
    nothing = torch.empty(0, 4)
    assert torch.equal(torch.cat([nothing, *found]), torch.cat([nothing, *finished]))
