"""Checks of multi-head latent attention (MLA), from our own history of the latent."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_toy.integration.caches import KV
from vllm_toy.integration.latent import LatentView
from vllm_toy.oracle.finding import Verdict, worst_of
from vllm_toy.oracle.precision import of_dtype
from vllm_toy.shadow.decoder.cache_reader import CacheEvidence
from vllm_toy.shadow.decoder.history import Task
from vllm_toy.shadow.decoder.job import SOUND_CAUSES, DecoderJob
from vllm_toy.shadow.decoder.latent_forms import Absorbed, Expanded
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.jobs import Checked


@dataclass(kw_only=True)
class LatentJob(DecoderJob):
    """Its history holds the latent as K, and the rotary key as V."""

    up_projection: Tensor  # [heads, K's unrotated channels and then V's, rank]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.up_projection.nbytes

    def _check_attention(self, received: KV) -> Checked:
        """A back end may take either form in any step, so a result that suits one is sound."""
        value_size = self.tensors["output"].shape[-1]
        forms = [kind(self.up_projection, value_size) for kind in (Expanded, Absorbed)]
        for form in forms:  # Without the cache's views, which are costly to expand.
            checked = self._check_in(form, received, CacheEvidence())
            if checked.record.finding.causes in SOUND_CAUSES:
                return checked
        expanded, absorbed = (self._check_in(form, received, self.cache) for form in forms)
        return absorbed if _says_more(absorbed, expanded) else expanded

    def _check_in(self, form: Expanded, received: KV, cache: CacheEvidence) -> Checked:
        query = self.tensors["query"]
        plain = DecoderJob(**_fields_of(self))
        plain.tensors = self.tensors | {"query": form.query(query)}
        plain.numbering = self.numbering._replace(kv_head=self.numbering.head)
        plain.cache = _expanded(cache, form)
        plain.spec = dataclasses.replace(
            self.spec,
            kv_heads=torch.arange(query.shape[1]),
            # The expanded operands are exact, and the kernel's were rounded to this.
            dtype=self.spec.dtype or of_dtype(query.dtype).name,
            output_roundings=form.output_roundings(query, received, self.spec),
        )
        if isinstance(form, Absorbed):
            plain.parity = None  # Its Q and K cannot be compared with another run's.
        return plain._check_attention(form.history(received))


def _fields_of(job: DecoderJob) -> dict:
    return {field.name: getattr(job, field.name) for field in dataclasses.fields(DecoderJob)}


def _expanded(cache: CacheEvidence, form: Expanded) -> CacheEvidence:
    views = [view._replace(held=form.history(view.held)) for view in cache.views]
    listed = cache.listed and cache.listed._replace(held=form.history(cache.listed.held))
    return CacheEvidence(listed=listed, views=views)


def _says_more(checked: Checked, other: Checked) -> bool:
    """Whether it has the milder verdict, or names a bug that the other cannot."""
    ours = checked.record.finding
    theirs = other.record.finding
    if ours.verdict != theirs.verdict:
        return worst_of([ours.verdict, theirs.verdict]) == theirs.verdict
    return theirs.verdict == Verdict.BUG and theirs.causes == ("unexplained",) != ours.causes


class LatentTap(DecoderTap):
    module: LatentView

    def _job(self, task: Task, rows: range) -> LatentJob:
        up_projection = self.module.copy_up_projection(self.query_heads(task))
        return LatentJob(**_fields_of(super()._job(task, rows)), up_projection=up_projection)
