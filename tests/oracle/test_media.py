"""The comparison of an engine's media tensors with transformers'."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.oracle.media import RESIZED, SAME_SAMPLES, by_channel, compare, fit_channels
from vllm_toy.verification.workload.generated_media import picture

sides = st.integers(1, 40)


def compared(found, expected, tolerance=RESIZED):
    return compare({"x": found}, {"x": expected}, tolerance)


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@given(sides, sides, st.integers(0, 3), st.sampled_from([torch.bfloat16, torch.float16]))
def test_padding_and_the_engines_dtype_are_no_difference(height, width, padding, dtype):
    x = pixels(3, height, width)
    padded = F.pad(x, (0, padding, 0, padding))[None]
    for found, expected in ((x.to(dtype), padded), (padded.to(dtype), x)):
        [difference] = compared(found, expected).differences
        assert difference.is_exact


@given(st.integers(0, 380), st.integers(0, 380), st.sampled_from([2.0, float("nan")]))
def test_one_wrong_patch_shows_anywhere_in_a_large_picture(top, left, value):
    expected = pixels(3, 400, 400)
    found = expected.clone()
    found[:, top : top + 16, left : left + 16] = value
    assert compared(found, expected).wrong


def test_a_cropped_picture_is_not_taken_for_a_padded_one():
    x = pixels(3, 20, 30)
    assert compared(x[:, :, :25], x).misshapen == ["x"]


def test_padding_does_not_dilute_the_error_of_a_short_sound():
    expected = F.pad(pixels(1, 80, 30), (0, 2970), value=-1.0)
    found = expected.clone()
    found[..., :30] += 0.01
    assert compared(found, expected, SAME_SAMPLES).wrong


def test_a_grid_or_a_time_gets_no_tolerance():
    assert compared(torch.tensor([1, 200, 201]), torch.tensor([[1, 200, 200]])).wrong
    assert compared(torch.tensor(4.01), torch.tensor([4.0])).wrong
    assert not compared(torch.tensor(2 / 3).bfloat16(), torch.tensor([2 / 3])).wrong


@pytest.mark.parametrize("name", ["CLIP", "Qwen2VL", "Pixtral"])
def test_pillows_rounding_passes_and_another_filter_does_not(name):
    image = picture(173, 131, seed=9)
    torchvision, pillow = (getattr(tf, f"{name}ImageProcessor{x}")() for x in ("", "Pil"))
    expected = torchvision(image, return_tensors="pt")
    assert compare(pillow(image, return_tensors="pt"), expected, RESIZED).matches
    assert compare(torchvision(image, resample=2, return_tensors="pt"), expected, RESIZED).wrong


def test_the_fit_finds_each_channels_normalisation_and_ignores_padding():
    raw = by_channel(F.pad(torch.randint(1, 256, (2, 3, 8, 8)).float(), (0, 3)))
    gain, offset = torch.tensor([[0.01], [0.02], [0.03]]), torch.tensor([[-1.0], [0.0], [2.0]])
    normalised = (raw * gain + offset) * (raw != 0)
    torch.testing.assert_close(fit_channels(raw, normalised), (gain, offset))
