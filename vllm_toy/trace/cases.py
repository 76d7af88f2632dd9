"""A case: tensors with the spec that they were checked against, in one safetensors file."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.attention.check import examine
from vllm_toy.oracle.attention.diagnosis.cache_faults import Listing
from vllm_toy.oracle.attention.spec import TENSOR_KEYWORDS, refuse_unknown
from vllm_toy.oracle.finding import Finding, Numbering, Verdict
from vllm_toy.oracle.rope.check import check_rope
from vllm_toy.trace.schema import FORMAT_VERSION, Stage, to_line

METADATA_KEY = "vllm_toy"
ATTENTION_TENSORS = ("query", "key", "value", "output")
ROPE_TENSORS = ("query_before_rope", "key_before_rope", "query_after_rope", "key_after_rope")
LISTED_TENSORS = ("listed_key", "listed_value", "listed_positions")
SPEC_TENSORS = (*TENSOR_KEYWORDS, "rows", "cached_key", "cached_value")
_ROPE_KEYWORDS = ("positions", "grids", "theta", "interleaved", "rotary_dim", "inv_freq", "dtype")


def rope_tensors(tensors: dict[str, Tensor], rows: int) -> dict[str, Tensor]:
    """The first rows, for a RoPE check, of a call whose kernel receives the rotation's result."""
    sources = (*ROPE_TENSORS[:2], "query", "key")
    return {
        name: tensors[source][:rows] for name, source in zip(ROPE_TENSORS, sources, strict=True)
    }


@dataclass(frozen=True)
class Case:
    stage: Stage
    tensors: dict[str, Tensor]
    spec: dict[str, Any] = field(default_factory=dict)  # Keywords that are not tensors.
    # Set where the tensors are slices of a model's. Otherwise findings come with advice.
    numbering: Numbering | None = None

    def keywords(self) -> dict[str, Any]:
        """The spec, with its tensors."""
        names = SPEC_TENSORS if self.stage == "attention" else _ROPE_KEYWORDS
        return {name: x for name, x in self.tensors.items() if name in names} | self.spec

    def pick(self, *names: str) -> list[Tensor]:
        if missing := [name for name in names if name not in self.tensors]:
            raise InputError(f"the case has no tensor called {missing[0]!r}")
        return [self.tensors[name] for name in names]

    def check(self, **more: Any) -> Finding:
        spec = self.keywords() | more
        if self.stage == "rope":
            refuse_unknown(spec, _ROPE_KEYWORDS)
            return check_rope(*self.pick(*ROPE_TENSORS), **spec, numbering=self.numbering)
        query, key, value, output = self.pick(*ATTENTION_TENSORS)
        if (cache_dtype := spec.pop("cache_dtype", None)) is not None:
            spec["dtype"] = cache_dtype
        is_coarse = spec.pop("coarse_by_design", False)
        listing = Listing(*self.pick(*LISTED_TENSORS)) if "listed_key" in self.tensors else None
        finding = examine((query, key, value, output), spec, self.numbering, listing, is_coarse)
        if cache_dtype is None or finding.verdict in (Verdict.BUG, Verdict.UNCHECKED):
            return finding
        evidence = (
            f"The KV cache is quantised to {cache_dtype}, and the error is within that format's "
            "budget, to which the ratio refers. --kv-cache-dtype auto avoids the loss."
        )
        return dataclasses.replace(
            finding,
            verdict=Verdict.PRECISION_LOSS,
            causes=("kv_quantised",),
            evidence=(evidence,),
            dtype=str(output.dtype).removeprefix("torch."),
        )

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def to_bytes(self) -> bytes:
        header = Header(FORMAT_VERSION, self.stage, self.spec, self.numbering)
        # safetensors refuses tensors that share memory.
        tensors = {name: x.contiguous().clone() for name, x in self.tensors.items()}
        return safetensors.torch.save(tensors, {METADATA_KEY: to_line(header).decode()})


@dataclass(frozen=True)
class Header:
    """What a case file keeps in its metadata."""

    format_version: int
    stage: Stage
    spec: dict[str, Any]
    numbering: Numbering | None
