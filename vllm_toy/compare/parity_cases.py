"""The cases. Their inputs depend on their names alone, so every machine computes the same thing."""

import zlib
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vllm_toy.oracle.rope.spec import Grid

THETA = 10000.0
_UNEQUAL = ((9, 14), (1, 1), (23, 5), (16, 16), (3, 40))
_BUCKET_EDGES = ((1, 127), (8, 16), (3, 43), (32, 64), (3, 683))


@dataclass(frozen=True)
class ParityCase:
    label: str
    grids: tuple[Grid, ...]
    dtype: torch.dtype = torch.bfloat16
    head_size: int = 64
    num_heads: int = 4
    interleaved: bool = True
    logit_std: float = 3.0
    # "ops": separate tensors. "strided": views of one fused QKV. "tower": the kernel as a tower
    # calls it, which on Gaudi pads the image. "layer": the same, between real projections.
    route: Literal["ops", "strided", "tower", "layer"] = "ops"

    @property
    def name(self) -> str:
        pairing = "pairs" if self.interleaved else "halves"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.label}, {dtype}, head {self.head_size}, {pairing}"

    @property
    def seq_lens(self) -> list[int]:
        return [rows * columns for rows, columns in self.grids]

    @property
    def num_patches(self) -> int:
        return sum(self.seq_lens)

    def random(self, what: str, *shape: int) -> Tensor:
        """Unit variance, from integers: torch's normal samples differ between CPUs."""
        seed = zlib.crc32(f"{self.name} {what}".encode())
        generator = torch.Generator().manual_seed(seed)
        uniform = torch.randint(-(2**14), 2**14, (3, *shape), generator=generator)
        return uniform.sum(dim=0) / 2**14


CASES = (
    *(
        ParityCase("unequal images", _UNEQUAL, dtype, head_size, interleaved=interleaved)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for head_size in (64, 104)
        for interleaved in (True, False)
    ),
    ParityCase("one patch", ((1, 1),)),
    ParityCase("one patch, as in a tower", ((1, 1),), route="tower"),
    *(
        ParityCase(f"bucket edge, {rows * columns} patches", ((rows, columns),), route="tower")
        for rows, columns in _BUCKET_EDGES
    ),
    ParityCase("12,100 patches", ((110, 110),), num_heads=2, route="tower"),
    ParityCase(
        "12,100 patches",
        ((110, 110),),
        torch.float32,
        head_size=104,
        num_heads=1,
        interleaved=False,
        route="tower",
    ),
    ParityCase("large logits", _UNEQUAL, logit_std=100.0),
    ParityCase("large logits", _UNEQUAL, torch.float32, logit_std=1000.0),
    ParityCase("strided inputs", _UNEQUAL, route="strided"),
    ParityCase("strided inputs", _UNEQUAL, head_size=104, interleaved=False, route="strided"),
    ParityCase("Pixtral-12B layer", ((30, 41),), num_heads=16, route="layer"),
    ParityCase(
        "Pixtral-12B layer",
        ((30, 41),),
        torch.float32,
        num_heads=16,
        interleaved=False,
        route="layer",
    ),
)
