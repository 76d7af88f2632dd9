"""Checks of multi-head latent attention (MLA), from our own history of the latent."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.latent import LatentView
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.precision import of_dtype
from vllm_toy.shadow.decoder.cache_reader import CacheEvidence
from vllm_toy.shadow.decoder.history import LayerTask
from vllm_toy.shadow.decoder.job import SOUND_CAUSES, DecoderJob
from vllm_toy.shadow.decoder.latent_forms import AbsorbedForm, ExpandedForm
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.jobs import JobResult


@dataclass(kw_only=True)
class LatentJob(DecoderJob):
    """Its history holds the latent as K, and the rotary key as V."""

    up_projection: Tensor  # [heads, K's unrotated channels and then V's, rank]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.up_projection.nbytes

    def check_attention(self, received: KV) -> JobResult:
        """A back end may take either form in any step, so a result that suits one is sound."""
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
    """In the form that the kernel did not take, its roundings hide a fault or look like one."""
    finding = checked.record.finding
    return not _names_a_bug(checked), finding.verdict.severity, finding.relative_error


class LatentTap(DecoderTap):
    module: LatentView

    def _job(self, task: LayerTask, rows: range) -> LatentJob:
        up_projection = self.module.copy_up_projection(self.query_heads(task))
        return LatentJob(**_fields_of(super()._job(task, rows)), up_projection=up_projection)
