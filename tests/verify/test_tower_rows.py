"""A request's rows are found among those of a step that encoded several requests' media."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.reference.module_map import Stream
from vllm_toy.trace.recording import (
    FolderWriter,
    Header,
    MediaItem,
    Place,
    Recording,
    RecordingIndex,
    Span,
    Step,
    StoredRows,
)
from vllm_toy.verification.tower_rows import Site, TowerRows

SITE = Site(Stream.AUDIO, 0, "tower.0", "input")
WIDTH = 16


def found(sounds, stored, request, lists_media=True):
    """Record one step with a request for each of `sounds`, and read one's rows back."""
    items = [
        MediaItem(str(n), f"sound {n}", "audio", 99, len(x) // 2) for n, x in enumerate(sounds)
    ]
    piece = StoredRows(0, 0, "float32", len(stored), WIDTH, is_shard=False)
    calls = [[Span("0", 0, 0)], [Span(x.request, 0, 1) for x in items]]
    media = ({x.request: [x] for x in items}, items) if lists_media else ()
    site = SITE if lists_media else SITE._replace(stream=Stream.IMAGE)
    with tempfile.TemporaryDirectory() as folder:
        writer = FolderWriter(Path(folder))
        writer.add_rows(stored.numpy().tobytes())
        writer.add_lines([Header(Place(), 1, RecordingIndex(0, "decoder", {}))])
        writer.add_lines([Step(Place(), calls, [(site.module, site.slot, piece)], *media)])
        writer.seal()
        (recording,) = Recording.all_in(Path(folder))
    rows = TowerRows(recording.index, str(request))
    rows.locate(recording, site, sounds[request], [])
    read = rows.read(recording, site, sounds[request].shape)
    return None if read is None else read[0]


def random_sounds(lengths):
    return torch.randn(sum(lengths), WIDTH, generator=torch.Generator().manual_seed(0)).split(
        lengths
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 60), min_size=1, max_size=5), st.data())
def test_each_request_gets_its_own_rows(lengths, data):
    sounds = random_sounds(lengths)
    request = data.draw(st.integers(0, len(sounds) - 1))
    assert torch.equal(found(sounds, 1.02 * torch.cat(sounds), request), 1.02 * sounds[request])


def test_rows_in_another_order_are_not_taken_for_the_requests():
    sounds = random_sounds([20, 20])
    assert found(sounds, torch.cat(sounds[::-1]), request=0) is None


def test_a_request_that_had_its_step_alone_gets_its_rows_however_wrong():
    sounds = random_sounds([20])
    assert torch.equal(found(sounds, -sounds[0], 0), -sounds[0])


def test_so_it_does_in_a_recording_that_lists_no_media():
    sounds = random_sounds([20])
    assert torch.equal(found(sounds, -sounds[0], 0, lists_media=False), -sounds[0])
