"""Pictures, prompts and tensors as people save them."""

import argparse

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.traces import toy
from vllm_toy.cli.request_files import open_picture, read_prompts
from vllm_toy.errors import InputError

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_a_picture_of_16_bits_keeps_its_shades(tmp_path, name, dtype):
    Image.fromarray((RAMP.astype(np.uint16) * 257).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(np.asarray(open_picture(tmp_path / name))[..., 0], RAMP)


def test_a_picture_without_a_range_is_refused(tmp_path):
    Image.fromarray(RAMP.astype(np.float32) / 255).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="save it with 8 or 16 bits"):
        open_picture(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("line", "words"), [("[4.0, 5]", "whole numbers"), ("# a comment", "value at column 1")]
)
def test_a_bad_line_of_prompts_is_named_once(tmp_path, line, words):
    (tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(InputError, match=f"^line 2 of .*{words}"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.filterwarnings("error")
def test_a_file_of_another_format_is_refused_in_one_line(tmp_path):
    with (tmp_path / "one.npz").open("wb") as file:
        np.save(file, RAMP)
    torch.save({"query": torch.ones(1)}, tmp_path / "newer.pt", pickle_protocol=4)
    torch.save({"query": torch.ones(1)}, tmp_path / "pt.safetensors")
    expected = {"one.npz": "numpy.savez", "newer.pt": "defaults", "pt.safetensors": "is no safet"}
    for name, words in expected.items():
        code, _, err = toy("check", tmp_path / name)
        assert (code, err.count("\n"), words in err) == (2, 1, True)


def _call(dtype=torch.float32):
    q, k, v = torch.randn(3, 1, 2, 8, 16).to(dtype)
    return {"q": q, "k": k, "v": v, "out": F.scaled_dot_product_attention(q, k, v)}


def test_bfloat16_as_numpy_saves_it_from_jax(tmp_path):
    untyped = {
        name: x.view(torch.int16).numpy().view("V2") for name, x in _call(torch.bfloat16).items()
    }
    np.savez(tmp_path / "call.npz", **untyped)
    code, out, _ = toy("check", tmp_path / "call.npz")
    assert code == 0
    assert "within what bfloat16 rounding explains" in out


@pytest.mark.parametrize(
    ("name", "entries", "words"),
    [
        ("a.npz", {"attn_mask": None}, "'attn_mask' is a Python object"),
        ("a.pt", {"scale": 1 / np.sqrt(16)}, "a NumPy number"),
        ("a.pt", {"args": argparse.Namespace()}, "argparse.Namespace"),
        ("a.pt", {"k": torch.empty(1, 2, 8, 16, device="meta")}, "is a meta tensor"),
    ],
)
def test_an_entry_that_cannot_be_read_is_named(tmp_path, name, entries, words):
    if name.endswith(".npz"):
        np.savez(tmp_path / name, **_call(), **entries)
    else:
        torch.save(_call() | entries, tmp_path / name)
    code, _, err = toy("check", tmp_path / name)
    assert code == 2
    assert words in err
