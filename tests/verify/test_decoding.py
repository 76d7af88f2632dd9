"""The reference decodes video and sound as vLLM's loaders do, without them."""

import io
import sys

import numpy as np
import pytest
import soundfile
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.media import sound, video
from vllm_toy.reference import decoding
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference

PROCESSORS = {
    "opencv": tf.LlavaOnevisionVideoProcessor,
    "qwen2_vl": tf.Qwen2VLVideoProcessor,
    "qwen3_vl": tf.Qwen3VLVideoProcessor,
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    backend=st.sampled_from(sorted(PROCESSORS)),
    num_frames=st.integers(2, 50),
    fps=st.sampled_from([0.5, 1.5, 2, 7, 29.97]),
    options=st.fixed_dictionaries(
        {}, optional={"fps": st.sampled_from([0.5, 1, 3]), "num_frames": st.sampled_from([-1, 5])}
    ),
)
def test_the_frames_are_those_that_vllm_picks(backend, num_frames, fps, options):
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

    file = video(num_frames, fps)
    loaded = VideoMediaIO(ImageMediaIO(), video_backend=backend, **options).load_bytes(file.data)
    frames, metadata = loaded.media
    ours = decoding.video_of(file, {"video": options}, PROCESSORS[backend]())
    assert ours.metadata.frames_indices == metadata["frames_indices"]
    assert ours.metadata.fps == metadata["fps"]
    assert np.array_equal(ours.frames, frames)


def test_a_requests_rate_replaces_the_engines_number_of_frames():
    engine = {"video": {"num_frames": 4, "max_frames": 9}}
    assert decoding.merged(engine, {"video": {"fps": 1}}) == {"video": {"max_frames": 9, "fps": 1}}


def test_a_loader_with_a_rule_of_its_own_gives_no_reference():
    with pytest.raises(NoReference, match="which frames vLLM's molmo2 loader picks"):
        decoding.video_of(video(4, 2), {"video": {"video_backend": "molmo2"}}, object())


def test_a_playlist_is_never_opened():
    with pytest.raises(NoReference, match="not an MP4"):
        decoding.video_of(Media("video/mp4", b"#EXTM3U\n#EXTINF:1,\nother.ts\n"), {}, object())


def test_sound_is_the_mean_of_its_channels_at_the_models_rate():
    tone = np.sin(2 * np.pi * 440 * np.arange(22050) / 22050)
    file = io.BytesIO()
    soundfile.write(file, np.stack([0.8 * tone, 0.2 * tone], axis=1), 22050, format="FLAC")
    samples = decoding.sound_of(Media("audio/flac", file.getvalue())).at_rate(16000)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    np.testing.assert_allclose(samples[50:-50], expected[50:-50], atol=2e-3)


def test_sound_that_cannot_be_decoded_says_why(monkeypatch):
    with pytest.raises(NoReference, match="we cannot decode the sound"):
        decoding.sound_of(Media("audio/wav", b"RIFF"))
    file = sound(0.1)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(NoReference, match=r"pip install 'vllm\[audio\]'"):
        decoding.sound_of(file)
