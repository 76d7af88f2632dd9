"""One head of an attention call whose result was wrong. Run it: python reproduce.py

It needs torch and safetensors. It computes in float64 what the call should have returned, and
prints that against what the kernel did return. case.json has the call's settings.

    query  [rows, D]     key  [keys, D]     value  [keys, Dv]     got  [rows, Dv]
    rows   [rows]        which rows of the call these are
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

HIDING_BIAS = -6e4  # An additive mask this low hides its key.


def logits_of(tensors: dict[str, Tensor], spec: dict) -> Tensor:
    """`[rows, keys]`, with minus infinity where a row does not see a key."""
    logits = spec["scale"] * tensors["query"].double() @ tensors["key"].double().T
    if "softcap" in spec:
        logits = spec["softcap"] * torch.tanh(logits / spec["softcap"])
    rows = tensors["rows"][:, None]
    keys = torch.arange(logits.shape[1])
    behind = rows + spec["query_offset"] - keys  # How far each key lies before each row.
    if "alibi_slope" in spec:
        logits = logits - spec["alibi_slope"] * behind.abs().double()

    seen = torch.ones_like(logits, dtype=torch.bool)
    if spec["is_causal"]:
        seen &= behind >= 0
    if "keys_before" in spec:
        seen &= behind <= spec["keys_before"]
    if "keys_after" in spec:
        seen &= -behind <= spec["keys_after"]
    if "seq_lens" in tensors:  # Packed sequences do not see each other.
        sequence = torch.repeat_interleave(tensors["seq_lens"])
        seen &= sequence[rows] == sequence[keys]
    if "key_indices" in tensors:  # A key counts as often as its row lists it.
        times = torch.stack(
            [row[row >= 0].bincount(minlength=len(keys)) for row in tensors["key_indices"]]
        )
        seen &= times > 0
        logits = logits + times.double().log()
    mask = tensors.get("attn_mask")
    if mask is not None and mask.dtype == torch.bool:
        seen &= mask
    elif mask is not None:
        seen &= ~(mask.double() <= HIDING_BIAS)
        logits = logits + mask.double()
    return logits.where(seen, -torch.inf)


def expected(tensors: dict[str, Tensor], spec: dict) -> tuple[Tensor, Tensor]:
    """The output, `[rows, Dv]`, and the log-sum-exp, `[rows]`."""
    logits = logits_of(tensors, spec)
    sink = torch.tensor(spec.get("sink", -torch.inf), dtype=torch.float64)
    lse = torch.logaddexp(logits.logsumexp(dim=1), sink)
    value = tensors["value"].double()
    # Row by row, because a key that is not seen may hold anything, even NaN.
    seen = logits != -torch.inf
    weights = (logits - lse[:, None]).exp()
    output = torch.stack([row[sees] @ value[sees] for row, sees in zip(weights, seen, strict=True)])
    if "inverse_rope" in tensors:  # The last channels are turned back, in adjacent pairs.
        cos, sin = tensors["inverse_rope"].chunk(2, dim=1)
        pairs = output[:, -2 * cos.shape[1] :]
        x, y = pairs[:, 0::2], pairs[:, 1::2]
        pairs[:] = torch.stack([x * cos + y * sin, y * cos - x * sin], dim=2).flatten(1)
    return output, lse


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
    output, lse = expected(tensors, case["spec"])
    rows = tensors["rows"] + case["first_row"]
    show("The output", output, tensors["got"], rows)
    if "got_lse" in tensors:
        show("The log-sum-exp", lse[:, None], tensors["got_lse"][:, None], rows)


if __name__ == "__main__":
    main()
