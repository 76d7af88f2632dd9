"""Checks of multi-head latent attention (MLA), from our own history of the latent.

MLA has two forms, which give one result and round different things. Each turns the history into
per-head operands for the ordinary check. Those are computed in float64, and then rounded as the
kernel of that form would round them.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vllm_toy.integration.attention import LatentView
from vllm_toy.integration.caches import KV
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.precision import of_dtype
from vllm_toy.shadow.checker import JobResult
from vllm_toy.shadow.decoder.cache import CacheEvidence
from vllm_toy.shadow.decoder.history import LayerTask
from vllm_toy.shadow.decoder.job import SOUND_CAUSES, DecoderJob
from vllm_toy.shadow.decoder.tap import DecoderTap


class ExpandedForm:
    """The form that projects the latent up to each head's K and V, and rounds those."""

    def __init__(self, up_projection: Tensor, value_size: int, dtype: torch.dtype) -> None:
        """`up_projection` is `[H, K's unrotated channels and then V's, rank]`."""
        self._dtype = dtype  # Of the operands.
        weights = up_projection.double()
        self._to_key = weights[:, :-value_size]
        self._to_value = weights[:, -value_size:]
        self._rank = weights.shape[-1]
        # A float32 sum over the latent's channels, in roundings of the model's dtype.
        accumulator = of_dtype(torch.float32).roundoff / of_dtype(up_projection.dtype).roundoff
        self._from_sums = accumulator * self._rank**0.5

    def query(self, query: Tensor) -> Tensor:
        """The kernel's query, from `[L, H, unrotated and then rotary channels]`."""
        return query

    def history(self, received: KV) -> KV:
        """Per-head K and V, from the latent, `[S, 1, rank]`, and the rotary key, `[S, 1, R]`."""
        latent = received.key[:, 0].double()
        rotary = received.value.double().expand(-1, len(self._to_key), -1)
        key = torch.cat([self._unrotated_key(latent), rotary], dim=-1)
        value = torch.einsum("sc,hdc->shd", latent, self._to_value)
        return KV(key.to(self._dtype), value.to(self._dtype))

    def output_roundings(self, query: Tensor, received: KV, spec: AttentionSpec) -> float:
        return math.hypot(1, self._from_sums)

    def _unrotated_key(self, latent: Tensor) -> Tensor:
        return torch.einsum("sc,hdc->shd", latent, self._to_key)


class AbsorbedForm(ExpandedForm):
    """The form that projects the query into the latent space, and rounds it and the mean latent."""

    def query(self, query: Tensor) -> Tensor:
        width = self._to_key.shape[1]
        projected = torch.einsum("lhd,hdc->lhc", query[..., :width].double(), self._to_key)
        return torch.cat([projected, query[..., width:].double()], dim=-1).to(self._dtype)

    def output_roundings(self, query: Tensor, received: KV, spec: AttentionSpec) -> float:
        """How many roundings the output carries, in the row where the mean's weighs most.

        The mean's rounding passes through the up-projection, which may cancel the mean itself, so
        it is measured against the output.
        """
        mean = self._mean_latent(query, received, spec)
        size = vector_norm(torch.einsum("lhc,hdc->lhd", mean, self._to_value), dim=-1)
        noise = vector_norm(mean * vector_norm(self._to_value, dim=1), dim=-1)
        gain = float((noise / size).nan_to_num(nan=0, posinf=0).max())
        return math.hypot(1, gain, gain * self._from_sums)

    def _unrotated_key(self, latent: Tensor) -> Tensor:
        return latent[:, None].expand(-1, len(self._to_key), -1)

    def _mean_latent(self, query: Tensor, received: KV, spec: AttentionSpec) -> Tensor:
        """The attention-weighted mean of the latents, `[L, H, rank]`."""
        assert isinstance(spec.query_offset, int)
        assert spec.scale is not None
        entries = torch.cat([received.key, received.value], dim=-1)[:, 0].double()
        logits = self.query(query).double() @ entries.T * spec.scale
        positions = spec.query_offset + torch.arange(len(query))
        is_ahead = torch.arange(len(entries)) > positions[:, None, None]
        weights = logits.masked_fill_(is_ahead, -torch.inf).softmax(dim=-1)
        return weights @ entries[:, : self._rank]


@dataclass(kw_only=True)
class LatentJob(DecoderJob):
    """The checks of an MLA layer, whose history holds the latent as K and the rotary key as V."""

    up_projection: Tensor  # [heads, K's unrotated channels and then V's, rank]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.up_projection.nbytes

    def check_attention(self, received: KV) -> JobResult:
        """Judge the output in both forms. A back end may take either, so one must fit."""
        rounded = self._forms(self.up_projection.dtype)
        checked = self._first_sound(rounded, received)
        if checked is not None:
            return checked
        diagnoses = [self._check_in(form, received, self.cache) for form in rounded]
        checked = min(diagnoses, key=_vagueness)
        if _names_a_bug(checked):
            return checked
        # The kernel may round where we do not. Exact operands get a budget for any rounding.
        return self._first_sound(self._forms(torch.float64), received) or checked

    def _forms(self, dtype: torch.dtype) -> list[ExpandedForm]:
        value_size = self.tensors["output"].shape[-1]
        return [
            kind(self.up_projection, value_size, dtype) for kind in (ExpandedForm, AbsorbedForm)
        ]

    def _first_sound(self, forms: list[ExpandedForm], received: KV) -> JobResult | None:
        # Without the cache's views, which are costly to expand.
        checks = (self._check_in(form, received, CacheEvidence()) for form in forms)
        return next((x for x in checks if x.record.finding.causes in SOUND_CAUSES), None)

    def _check_in(self, form: ExpandedForm, received: KV, cache: CacheEvidence) -> JobResult:
        query = self.tensors["query"]
        plain = DecoderJob(**_fields_of(self))
        plain.tensors = self.tensors | {"query": form.query(query)}
        plain.numbering = self.numbering._replace(kv_head=self.numbering.head)
        plain.cache = _expanded(cache, form)
        plain.spec = dataclasses.replace(
            self.spec,
            kv_heads=torch.arange(query.shape[1]),
            dtype=self.spec.dtype or of_dtype(query.dtype).name,
            output_roundings=form.output_roundings(query, received, self.spec),
        )
        if isinstance(form, AbsorbedForm):
            plain.parity = None  # Its Q and K cannot be compared with another run's.
        return plain.check_attention(form.history(received))


def _fields_of(job: DecoderJob) -> dict:
    return {field.name: getattr(job, field.name) for field in dataclasses.fields(DecoderJob)}


def _expanded(cache: CacheEvidence, form: ExpandedForm) -> CacheEvidence:
    views = [view._replace(held=form.history(view.held)) for view in cache.views]
    listed = cache.listed and cache.listed._replace(held=form.history(cache.listed.held))
    return CacheEvidence(listed=listed, views=views)


def _names_a_bug(checked: JobResult) -> bool:
    finding = checked.record.finding
    return finding.verdict == Verdict.BUG and finding.causes != ("unexplained",)


def _vagueness(checked: JobResult) -> tuple[bool, int, float]:
    """Rank a diagnosis, the most definite first.

    In the form that the kernel did not take, its roundings hide a fault or look like one.
    """
    finding = checked.record.finding
    return not _names_a_bug(checked), finding.verdict.severity, finding.relative_error


class LatentTap(DecoderTap):
    """The tap on an MLA layer. Its jobs carry the model's up-projection."""

    module: LatentView

    def _job(self, task: LayerTask, rows: range) -> LatentJob:
        up_projection = self.module.copy_up_projection(self.query_heads(task.kv_heads))
        return LatentJob(**_fields_of(super()._job(task, rows)), up_projection=up_projection)
