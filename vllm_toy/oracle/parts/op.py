"""A model's part as an op, so that its cases are saved and replayed like any other."""

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.op import Case, Op, Progress
from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference
from vllm_toy.oracle.parts.examination import Examination
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.oracle.parts.spec import PartSpec


class _Part(Op[PartSpec]):
    name = "part"
    spec_type = PartSpec

    def judge(self, case: Case[PartSpec], progress: Progress | None) -> Finding:
        try:
            reference = Reference(Checkpoint(case.spec.source), case.spec.formats)
            return Examination(reference, case.tensors, case.spec).finding()
        except NoReference as error:
            return Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {error}.",))


PART = _Part()
