"""The cases of `vllm-toy parity`, and how each runs through this package's RoPE and attention."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm_toy import ops
from vllm_toy.models.layers import ImageLayout, PackedAttention, PixtralAttention
from vllm_toy.ops.hpu import bucket_for
from vllm_toy.ops.interface import backend_for
from vllm_toy.oracle.rope.spec import Grid

THETA = 10000.0
_UNEQUAL = ((9, 14), (1, 1), (23, 5), (16, 16), (3, 40))
_BUCKET_EDGES = ((1, 127), (8, 16), (3, 43), (32, 64), (3, 683))


@dataclass(frozen=True)
class ParityCase:
    """Images, shapes and a dtype. Inputs are seeded by the name, so all machines agree."""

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
        """Draw values of unit variance from integers, as torch's normal samples differ by CPU."""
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


class Intermediates(NamedTuple):
    """What a case computed. Each tensor is `[N, H, D]`, followed by any rows of padding."""

    query_before_rope: Tensor
    key_before_rope: Tensor
    value: Tensor
    query: Tensor
    key: Tensor
    output: Tensor


Computation = Callable[[], Intermediates]


def prepare(case: ParityCase, device: torch.device) -> Computation:
    """Put a case's inputs on the device, and return the function that runs it."""
    placement = _Placement.of(case, device)
    cos_sin = placement.place(_rope_table(case), torch.float32)
    route = _through_a_layer if case.route == "layer" else _through_the_ops
    return route(case, placement, cos_sin)


@dataclass(frozen=True)
class _Placement:
    """Where a case's rows go, and how many rows of padding follow them."""

    device: torch.device
    num_padding: int
    images: ImageLayout

    @classmethod
    def of(cls, case: ParityCase, device: torch.device) -> "_Placement":
        is_padded = case.route in ("tower", "layer") and backend_for(device).STATIC_SHAPES
        if not is_padded:
            return cls(device, num_padding=0, images=case.seq_lens)
        size = bucket_for(case.num_patches)
        is_real = torch.arange(size) < case.num_patches
        return cls(device, num_padding=size - case.num_patches, images=is_real.to(device))

    def place(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # Padding is not zero, so that a kernel which attends to it is seen.
        padding = x.new_ones(self.num_padding, *x.shape[1:])
        return torch.cat([x, padding]).to(dtype).to(self.device)


def _through_the_ops(case: ParityCase, placement: _Placement, cos_sin: Tensor) -> Computation:
    qkv = case.random("qkv", case.num_patches, 3, case.num_heads, case.head_size) * _gains(case)
    query, key, value = placement.place(qkv, case.dtype).unbind(1)
    if case.route == "ops":
        query, key, value = (x.contiguous() for x in (query, key, value))
    kernel = PackedAttention()

    def compute() -> Intermediates:
        rotated_query, rotated_key = ops.apply_rotary_emb_vit(query, key, cos_sin, case.interleaved)
        output = kernel(rotated_query, rotated_key, value, placement.images)
        return Intermediates(query, key, value, rotated_query, rotated_key, output)

    return compute


def _through_a_layer(case: ParityCase, placement: _Placement, cos_sin: Tensor) -> Computation:
    width = case.num_heads * case.head_size
    x = placement.place(case.random("x", case.num_patches, width), case.dtype)
    qkv_weight = case.random("qkv", 3, width, width) * _gains(case) * width**-0.5
    output_weight = case.random("o", width, width) * width**-0.5
    qkv_proj = _RecordingLinear(qkv_weight.flatten(0, 1).to(x))
    kernel = _RecordingKernel()

    layer = PixtralAttention()
    layer.qkv_proj = qkv_proj
    layer.o_proj = _RecordingLinear(output_weight.to(x))
    layer.attn = kernel
    layer.interleaved = case.interleaved
    layer.n_heads = case.num_heads
    layer.head_dim = case.head_size

    def compute() -> Intermediates:
        layer(x[None], cos_sin, placement.images)
        qkv = qkv_proj.result.view(-1, 3, case.num_heads, case.head_size)
        query, key, value = qkv.unbind(1)
        return Intermediates(query, key, value, kernel.query, kernel.key, kernel.output)

    return compute


class _RecordingLinear(nn.Module):
    """A linear layer that keeps its last result. It returns a pair, as vLLM's do."""

    result: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        self.result = F.linear(x, self.weight)
        return self.result, None


class _RecordingKernel(PackedAttention):
    """The tower's attention kernel, which keeps the tensors of its last call."""

    query: Tensor
    key: Tensor
    output: Tensor

    def forward(self, query: Tensor, key: Tensor, value: Tensor, images: ImageLayout) -> Tensor:
        self.query = query
        self.key = key
        self.output = super().forward(query, key, value, images)
        return self.output


def _rope_table(case: ParityCase) -> Tensor:
    """The cosines and sines of all patches, `[N, D]`."""
    tables = [ops.precompute_freqs_real_2d(case.head_size, *grid, THETA) for grid in case.grids]
    return torch.cat([table.flatten(0, 1) for table in tables])


def _gains(case: ParityCase) -> Tensor:
    """The factors for Q, K and V that give the logits their spread, `[3, 1, 1]`."""
    gain = case.logit_std**0.5
    return torch.tensor([gain, gain, 1.0])[:, None, None]
