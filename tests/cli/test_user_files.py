"""Pictures, prompts and tensors as people save them."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.traces import toy
from vllm_toy.cli.images import open_picture
from vllm_toy.cli.prompt_files import read_prompts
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
