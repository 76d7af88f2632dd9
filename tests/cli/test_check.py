import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.support.traces import toy, toy_json

SUFFIXES = [".safetensors", ".npz", ".pt"]


def tensors(names=("q", "k", "v", "out"), dtype=torch.float32, **options):
    inputs = [1.5 * torch.randn(1, 4, 16, 32).to(dtype) for _ in range(3)]
    return dict(
        zip(names, [*inputs, F.scaled_dot_product_attention(*inputs, **options)], strict=True)
    )


def save(path, contents):
    if path.suffix == ".npz":
        np.savez(
            path,
            **{
                name: x.numpy() if isinstance(x, torch.Tensor) else x
                for name, x in contents.items()
            },
        )
    elif path.suffix == ".pt":
        torch.save(contents, path)
    else:
        save_file({name: x.contiguous() for name, x in contents.items()}, path)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "names", [("q", "k", "v", "o"), ("Q", "K", "V", "Out"), ("query", "key", "value", "output")]
)
def test_the_spec_comes_from_flags(tmp_path, suffix, names):
    path = save(tmp_path / f"call{suffix}", tensors(names, is_causal=True))
    assert toy("check", path, "--causal")[0] == 0
    code, finding = toy_json("check", path)
    assert (code, finding["verdict"], finding["causes"][0]) == (1, "bug", "causal_spurious")
    assert "window" in toy("check", path, "--causal", "--window", 4)[1]


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_masks_and_keywords_may_be_in_the_file(tmp_path, suffix):
    mask = torch.rand(16, 16) < 0.7
    path = save(
        tmp_path / f"call{suffix}",
        tensors(attn_mask=mask, scale=0.1) | {"mask": mask, "scale": 0.1},
    )
    assert toy("check", path)[0] == 0
    assert toy("check", path, "--scale", 0.2)[0] == 1


def test_other_layouts_are_taken_and_recognised(tmp_path):
    mask = torch.block_diag(torch.ones(6, 6), torch.ones(10, 10)) > 0
    packed = {name: x[0].transpose(0, 1) for name, x in tensors(attn_mask=mask).items()}
    assert (
        toy(
            "check",
            save(tmp_path / "packed.pt", packed),
            "--layout",
            "[N, H, D]",
            "--seq-lens",
            "6,10",
        )[0]
        == 0
    )
    path = save(tmp_path / "blhd.pt", {name: x.transpose(1, 2) for name, x in tensors().items()})
    assert toy("check", path, "--layout", "BLHD")[0] == 0
    assert toy_json("check", path)[1]["causes"] == ["layout"]


def test_a_widened_output_gets_a_hint_about_its_dtype(tmp_path):
    path = save(
        tmp_path / "wide.npz",
        {name: x.float() for name, x in tensors(dtype=torch.bfloat16).items()},
    )
    assert "--dtype bfloat16" in toy("check", path)[1]
    assert toy("check", path, "--dtype", "bfloat16")[0] == 0


def test_fail_on_tightens_the_exit_code(tmp_path):
    query, key, value, _ = tensors(dtype=torch.bfloat16).values()
    key += 100
    output = (query @ key.mT * 32**-0.5).softmax(-1) @ value
    path = save(tmp_path / "coarse.pt", {"q": query, "k": key, "v": value, "o": output})
    assert [toy("check", path, *flags)[0] for flags in ((), ("--fail-on", "precision_loss"))] == [
        0,
        1,
    ]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda t: t.pop("v"), (), "has no value"),
        (lambda t: t.update(query=t["q"]), (), "both 'q' and 'query'"),
        (lambda t: t.update(out=t["out"][..., :8]), (), "output must be"),
        (lambda t: t.update(k=t["k"].long()), (), "floating-point"),
        (lambda t: t.update(extra=Trap()), (), "unsafe"),
        (lambda t: None, ("--windwo", "4"), "unrecognized arguments: --windwo"),
        (lambda t: None, ("--window", "0"), "at least 1"),
        (lambda t: None, ("--seq-lens", "0,6,16"), "not offsets"),
        (lambda t: None, ("--dtype", "int4"), "dtype must be"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, change, flags, message):
    change(contents := tensors())
    code, out, err = toy("check", save(tmp_path / "call.pt", contents), *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_empty_tensors_are_not_a_pass(tmp_path):
    assert (
        toy(
            "check",
            save(tmp_path / "empty.pt", {name: x[:, :, :0] for name, x in tensors().items()}),
        )[0]
        == 3
    )


@given(
    st.sampled_from(SUFFIXES), st.floats(0, 0.999), st.booleans(), st.binary(min_size=1, max_size=8)
)
def test_a_damaged_file_never_passes_or_crashes(suffix, share, truncate, noise):
    with tempfile.TemporaryDirectory() as folder:
        data = (path := save(Path(folder, f"call{suffix}"), tensors(is_causal=True))).read_bytes()
        cut = int(share**4 * len(data))  # Mostly in the headers.
        path.write_bytes(data[:cut] if truncate else data[:cut] + noise + data[cut + len(noise) :])
        code, _, err = toy("check", path)
    assert (code, err.count("\n")) in ([(2, 1)] if truncate else [(1, 0), (2, 1)])
