"""What the taps on vision layers share: one job at a time, for the heads whose turn it is."""

from collections.abc import Set

from torch import Tensor, nn

from vllm_toy.integration.copies import to_host
from vllm_toy.integration.requests import Crop
from vllm_toy.oracle.attention.op import ATTENTION_TENSORS
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.budget import Account
from vllm_toy.shadow.tap import SAMPLED_ROWS, Context, LinearOutput, projected_rows, turn_of
from vllm_toy.shadow.vision.job import EncoderJob
from vllm_toy.trace.plans import Plan
from vllm_toy.trace.schema import Layer, Skip

# What a sampled check copies of each tensor, unless a single head is larger.
_TENSOR_BYTES = 2**21
# Q and K before and after RoPE, V and the output.
_TENSORS_PER_JOB = 6


class EncoderTap:
    """A job opens where Q, K and V appear, and closes at the output projection."""

    def __init__(
        self, layer: Layer, head_size: int, spec: AttentionSpec, projection: nn.Module | None
    ) -> None:
        self.layer = layer
        self.turns = 0
        self._head_size = head_size
        self._spec = spec
        self._projection = projection
        self._is_wanted = False
        self._is_awaited = False  # A check was planned, and the layer has not been called yet.
        self._crops: list[Crop] = []  # Those of the calls still to come.
        self._owed: Set[str] = frozenset()  # The requests whose every call is to be checked.
        self._calls_to_skip = 0
        self._job: EncoderJob | None = None
        self._heads = slice(0)  # Those of the open job.

    def install(self, context: Context) -> None:
        self._context = context
        if self._projection is not None:
            self._projection.register_forward_hook(context.guard(self._add_projection))

    def expect(self, is_wanted: bool, crops: list[Crop], owed: Set[str]) -> None:
        self.settle()
        self._is_wanted = is_wanted
        self._crops = crops
        self._owed = owed
        # Audio goes to another tower.
        self._is_awaited = (is_wanted or bool(owed)) and bool(crops)

    def settle(self, has_failed: bool = False) -> None:
        """After the encoder has run: count a check that was planned and not made."""
        if self._is_awaited:
            self._context.checker.skip(Skip.STEP_FAILED if has_failed else Skip.NOT_CALLED)
        self._is_awaited = False
        self._is_wanted = False
        self._owed = frozenset()
        self._close(has_failed)

    def _next_crops(self, count: int) -> list[Crop]:
        """Those of the next `count` images, or none if the scheduler did not announce as many."""
        crops = self._crops[:count]
        self._crops = self._crops[count:]
        return crops if len(crops) == count else []

    def _open(
        self, query: Tensor, crops: list[Crop], num_images: int, group: int = 1
    ) -> EncoderJob | None:
        """Start a job for `query`, `[N, H, D]`, if this call is to be checked.

        `group` query heads share a KV head.
        """
        self._close()
        self._is_awaited = False
        self._calls_to_skip -= 1
        is_unlimited = self._context.budget.unlimited
        # A call whose images are unknown may hold any request's.
        owed = self._owed & {crop.request for crop in crops} if crops else self._owed
        for request in owed:
            self._context.checker.plan(Plan(request, vision_checks=1), is_asked=not is_unlimited)
        if not owed and (not self._is_wanted or self._calls_to_skip >= 0):
            return None

        num_groups = query.shape[1] // group
        group_bytes = query.nbytes // num_groups
        fitting = num_groups if is_unlimited else _TENSOR_BYTES // group_bytes
        groups = turn_of(num_groups, fitting, self.turns)
        tensor_bytes = group_bytes * (groups.stop - groups.start)
        if not self._context.checker.admits(_TENSORS_PER_JOB * tensor_bytes):
            return None

        self._is_wanted = is_unlimited
        self._heads = slice(groups.start * group, groups.stop * group)
        first_head = self.layer.first_head + self._heads.start
        self._job = EncoderJob(
            layer=self.layer,
            phase="vision",
            numbering=Numbering(first_head, first_head // group),
            spec=self._spec,
            crops=crops,
            max_rows=None if is_unlimited or owed else SAMPLED_ROWS + 2 * num_images,
            seed=self.turns,
            is_asked=bool(owed) and not is_unlimited,
        )
        return self._job

    def _keep(self, name: str, x: Tensor) -> None:
        """Copy the checked heads of `x`, which is `[..., H, D]` or `[..., H * D]`."""
        if self._job is not None:
            by_head = x.reshape(-1, self.layer.num_heads, self._head_size)
            self._job.tensors[name] = to_host(by_head[:, self._heads])

    def _add_projection(
        self, module: nn.Module, args: object, output: LinearOutput
    ) -> Account | None:
        if self._job is None:
            return None
        projected = projected_rows(output)
        if self._context.budget.unlimited or projected.nbytes <= 2 * _TENSOR_BYTES:
            self._job.tensors["projected"] = to_host(projected)
        self._close()
        return "vision"

    def _close(self, has_failed: bool = False) -> None:
        job = self._job
        if job is None:
            return
        self._job = None
        if not job.tensors.keys() >= set(ATTENTION_TENSORS):
            self._context.checker.skip(Skip.STEP_FAILED if has_failed else Skip.ERROR)
        elif self._context.checker.submit(job):
            self.turns += 1
