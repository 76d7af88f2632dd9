"""One head of a rotary embedding whose result was wrong. Run it: python reproduce.py

It needs torch and safetensors. It computes in float64 what the call should have returned, and
prints that against what the kernel did return. case.json has the call's settings.

    query, key, got_query, got_key  [rows, D]
    positions    [rows, axes]   one axis for text, two for an image's patches, three for M-RoPE
    frequencies  [pairs]        radians per position, from theta and any scaling in the settings
    axes         [pairs]        the axis that each pair of channels follows
    rows         [rows]         which rows of the call these are
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor


def expected(name: str, tensors: dict[str, Tensor], spec: dict) -> Tensor:
    """The query or the key, rotated. Channels past the last pair stay as they are."""
    angles = tensors["positions"][:, tensors["axes"]] * tensors["frequencies"]
    cos = spec["gain"] * angles.cos()
    sin = spec["gain"] * angles.sin()
    pairs = torch.arange(angles.shape[1])
    if spec["interleaved"]:
        first = 2 * pairs
        second = first + 1
    else:
        first = pairs
        second = first + len(pairs)
    x = tensors[name].double()
    rotated = x.clone()
    rotated[:, first] = x[:, first] * cos - x[:, second] * sin
    rotated[:, second] = x[:, second] * cos + x[:, first] * sin
    return rotated


def show(name: str, wanted: Tensor, got: Tensor, rows: Tensor) -> None:
    error = (got.double() - wanted).nan_to_num(torch.inf, torch.inf, torch.inf)
    relative = (error.norm(dim=1) / wanted.norm(dim=1)).nan_to_num(0, torch.inf)
    print(f"\n{name}, at the channel of each row where the error is largest:")
    print(f"{'row':>8} {'channel':>8} {'expected':>14} {'got':>14} {'row error':>12}")
    for i, channel in enumerate(error.abs().argmax(dim=1).tolist()):
        numbers = f"{wanted[i, channel]:14.7g} {got.double()[i, channel]:14.7g} {relative[i]:12.3g}"
        print(f"{rows[i]:8} {channel:8} {numbers}")
    print(f"Largest relative error of a row: {relative.max():.3g}")


def main() -> None:
    folder = Path(__file__).parent
    case = json.loads((folder / "case.json").read_text())
    tensors = load_file(folder / "tensors.safetensors")
    print(*case["description"], f"Settings: {case['spec']}", sep="\n")
    rows = tensors["rows"] + case["first_row"]
    for name in ("query", "key"):
        show(f"The {name}", expected(name, tensors, case["spec"]), tensors[f"got_{name}"], rows)


if __name__ == "__main__":
    main()
