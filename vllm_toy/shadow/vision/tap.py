"""Taps on vision attention: Pixtral's towers, and any tower on vLLM's encoder attention."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.requests import Image
from vllm_toy.integration.towers import pixtral
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.jobs import Crop, VisionJob
from vllm_toy.shadow.tap import SAMPLED_ROWS, Context, turn_of
from vllm_toy.trace.cases import ATTENTION_TENSORS
from vllm_toy.trace.schema import Layer, Skip

# What a sampled check copies of each tensor, unless a single head is larger.
_TENSOR_BYTES = 2**21
_CHECKS_PER_STEP = 4


class VisionTap:
    """A job opens where Q, K and V appear, and closes at the output projection."""

    def __init__(self, layer: Layer, projection: Any, spec: dict[str, Any]) -> None:
        self.layer, self.turns = layer, 0
        self._spec = spec
        self._is_awaited = False  # A check was planned, and the layer has not been called yet.
        self._projection = projection
        self._job: VisionJob | None = None
        self._heads = slice(0)
        self._wanted, self._crops = False, list[Crop]()
        self._calls_to_skip = 0

    def install(self, context: Context) -> None:
        self._context = context
        if self._projection is not None:
            self._projection.register_forward_hook(context.guard(self._add_projection))

    def expect(self, wanted: bool, crops: list[Crop]) -> None:
        self.settle()
        self._wanted = wanted
        self._crops = crops
        self._is_awaited = wanted and bool(crops)  # Audio goes to another tower.

    def settle(self) -> None:
        """After the encoder has run: count a check that was planned and not made."""
        if self._is_awaited:
            self._context.checker.skip(Skip.NOT_CALLED)
        self._is_awaited = self._wanted = False
        self._close()

    def _open(
        self, query: Tensor, num_sequences: int, group: int = 1, **fields: Any
    ) -> VisionJob | None:
        """Start a job for `query`, `[N, H, D]`, if this call is to be checked."""
        crops, self._crops = self._crops[:num_sequences], self._crops[num_sequences:]
        self._close()
        self._is_awaited = False
        self._calls_to_skip -= 1
        if not self._wanted or self._calls_to_skip >= 0:
            return None
        unlimited, groups = self._context.budget.unlimited, query.shape[1] // group
        group_bytes = query.nbytes // groups
        turn = turn_of(groups, groups if unlimited else _TENSOR_BYTES // group_bytes, self.turns)
        if not self._context.checker.admits(6 * group_bytes * (turn.stop - turn.start)):
            return None
        self._wanted, self._heads = unlimited, slice(turn.start * group, turn.stop * group)
        first_head = self.layer.first_head + self._heads.start
        self._job = VisionJob(
            layer=self.layer,
            phase="vision",
            numbering=Numbering(first_head, first_head // group),
            spec=self._spec,
            crops=crops if len(crops) == num_sequences else [],
            max_rows=None if unlimited else SAMPLED_ROWS + 2 * num_sequences,
            seed=self.turns,
            **fields,
        )
        return self._job

    def _keep(self, name: str, x: Tensor, head_size: int) -> None:
        """Copy the checked heads of `x`, which is `[..., H, D]` or `[..., H * D]`."""
        if self._job is not None:
            self._job.tensors[name] = to_host(
                x.reshape(-1, self.layer.num_heads, head_size)[:, self._heads]
            )

    def _add_projection(self, module: Any, args: Any, output: Any) -> Account | None:
        if self._job is None:
            return None
        projected = output[0] if isinstance(output, tuple) else output
        if self._context.budget.unlimited or projected.nbytes <= 2 * _TENSOR_BYTES:
            self._job.tensors["projected"] = to_host(projected.flatten(0, -2))
        self._close()
        return "vision"

    def _close(self) -> None:
        job, self._job = self._job, None
        if job is None:
            return
        if job.tensors.keys() >= set(ATTENTION_TENSORS):
            self.turns += self._context.checker.submit(job)
        else:
            self._context.checker.skip(Skip.ERROR)


def plan(
    taps: Sequence[VisionTap], images: list[Image], context: Context, is_split: bool = False
) -> None:
    """The least-checked layers go first. Every layer's first check is paid for later.

    If ranks split the images between them, we cannot tell which ones this rank gets.
    """
    if not images:
        return
    crops = [] if is_split else [crop for image in images for crop in image.crops]
    count = (
        len(taps)
        if context.budget.unlimited
        else min(_CHECKS_PER_STEP, context.budget.affordable_checks("vision"))
    )
    for index, tap in enumerate(sorted(taps, key=lambda tap: tap.turns)):
        tap.expect(index < count or not tap.turns, crops)


class EncoderTap(VisionTap):
    """On one `MMEncoderAttention`. Sequence boundaries have to come from its arguments."""

    def __init__(self, layer: Layer, module: Any, projection: Any, spec: dict[str, Any]) -> None:
        super().__init__(layer, projection, spec | {"scale": module.scale})
        self._module = module

    def install(self, context: Context) -> None:
        super().install(context)
        self._module.register_forward_pre_hook(
            context.guard(lambda module, args, kwargs: self._copy_inputs(*args, **kwargs)),
            with_kwargs=True,
        )
        self._module.register_forward_hook(context.guard(self._copy_output))

    def _copy_inputs(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        sequence_lengths: Tensor | None = None,
    ) -> Account | None:
        """Tensors are `[B, L, H, D]` or `[B, L, H * D]`."""
        module, (batch, length) = self._module, query.shape[:2]
        group = module.num_heads // module.num_kv_heads
        # FlashInfer's cu_seqlens count elements, and it gets the lengths as well.
        lengths = (
            sequence_lengths
            if sequence_lengths is not None
            else None
            if cu_seqlens is None
            else cu_seqlens.diff()
        )
        if key.shape[1] != length:  # Cross-attention does not pack, so one entry stands for all.
            query, key, value, batch = query[:1], key[:1], value[:1], 1
        by_head = query.reshape(-1, module.num_heads, module.head_size)
        count = batch * (1 if lengths is None else lengths.numel())
        if (job := self._open(by_head, count, group)) is None:
            return None
        self._keep("query", query, module.head_size)
        kv_heads = slice(self._heads.start // group, self._heads.stop // group)
        for name, x in (("key", key), ("value", value)):
            job.tensors[name] = to_host(
                x.reshape(-1, module.num_kv_heads, module.head_size)[:, kv_heads]
            )
        if key.shape[1] == length:
            lengths = torch.tensor([length]) if lengths is None else lengths.flatten()
            job.tensors["seq_lens"] = to_host(lengths.repeat(batch))
        return "vision"

    def _copy_output(self, module: Any, args: Any, output: Tensor) -> Account | None:
        if self._job is None:
            return None
        rows = output.reshape(-1, module.num_heads, module.head_size)[
            : len(self._job.tensors["query"])
        ]
        self._keep("output", rows, module.head_size)
        if self._projection is None:
            self._close()
        return "vision"


class PixtralTap(VisionTap):
    """On one Pixtral layer, ours or stock. Boundaries and positions come from the image sizes."""

    def __init__(self, layer: Layer, attention: Any, tower: Any, spec: dict[str, Any]) -> None:
        super().__init__(layer, attention.o_proj, spec)
        self._attention, self._geometry = attention, pixtral.geometry(tower)
        self._tower = tower
        self._calls: list[list[pixtral.Grid]] = []  # The images of each call still to come.

    def install(self, context: Context) -> None:
        super().install(context)
        attention = self._attention
        self._tower.register_forward_pre_hook(context.guard(self._note_images), with_kwargs=True)
        # Stock blocks call `attention.forward` directly, so only its children's hooks fire.
        attention.qkv_proj.register_forward_hook(context.guard(self._copy_qkv))
        attention.o_proj.register_forward_pre_hook(context.guard(self._copy_output))
        self._on_rotated = context.guard(self._copy_rotated)
        if hasattr(attention, "attn"):
            attention.attn.register_forward_pre_hook(
                lambda module, args: self._on_rotated(*args[:2])
            )
        else:
            wrap(*pixtral.rotation_function(attention, self._geometry.interleaved), _tap_rotation)

    def _note_images(self, tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        grids = self._geometry.grids(
            args[0] if args else kwargs["images" if self._geometry.interleaved else "pixel_values"]
        )
        passes = tower.passes(grids) if hasattr(tower, "passes") else [slice(None)]
        self._calls = [grids[part] for part in passes]
        if not self._context.budget.unlimited:  # One call is checked, and not always the first.
            self._calls_to_skip = random.Random(self.turns).randrange(len(passes))

    def _copy_qkv(self, module: Any, args: Any, output: tuple[Tensor, Any]) -> Account | None:
        geometry, grids = self._geometry, self._calls.pop(0)
        query, key, value = (
            output[0].reshape(-1, 3, self.layer.num_heads, geometry.head_size).unbind(1)
        )
        lengths = [rows * columns for rows, columns in grids]
        padding = len(query) - sum(lengths)
        rope = {"grids": grids, "theta": geometry.theta, "interleaved": geometry.interleaved}
        if (job := self._open(query, len(grids), rope=rope, padded=padding > 0)) is None:
            return None
        job.tensors["grids"] = torch.tensor(grids)
        job.tensors["seq_lens"] = torch.tensor([*lengths, padding] if padding else lengths)
        for name, x in (("query_before_rope", query), ("key_before_rope", key), ("value", value)):
            self._keep(name, x, geometry.head_size)
        if not hasattr(self._attention, "attn"):
            _awaiting_rotation[:] = [self]
        return "vision"

    def _copy_rotated(self, query: Tensor, key: Tensor) -> Account:
        self._keep("query", query, self._geometry.head_size)
        self._keep("key", key, self._geometry.head_size)
        return "vision"

    def _copy_output(self, module: Any, args: tuple[Tensor, ...]) -> Account:
        self._keep("output", args[0], self._geometry.head_size)
        return "vision"

    def take_rotation(self, query: Tensor, key: Tensor) -> None:
        # The Hugging Face format rotates [1, H, N, D].
        self._on_rotated(
            *(x if self._geometry.interleaved else x.transpose(1, 2) for x in (query, key))
        )


# Without a kernel child, rotated Q and K show only in a function that all layers share.
_awaiting_rotation: list[PixtralTap] = []


def _tap_rotation(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rotated = original(*args, **kwargs)
    if _awaiting_rotation:
        _awaiting_rotation.pop().take_rotation(*rotated)
    return rotated
