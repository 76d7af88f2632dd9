"""A model's part as an op, so that its cases are saved and replayed like any other."""

from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.oracle.modules import saved
from vllm_toy.oracle.modules.examination import Examination
from vllm_toy.oracle.modules.spec import PartSpec
from vllm_toy.oracle.op import Case, Op, Progress
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import NoReference


class _Part(Op[PartSpec]):
    name = "part"
    spec_type = PartSpec

    def judge(self, case: Case[PartSpec], progress: Progress | None) -> Finding:
        saved.require_whole(case)
        try:
            reference = ReferenceModel(Checkpoint(case.spec.source), case.spec.formats)
            saved.require_parts(case, reference)
            examination = Examination(reference, case.tensors, case.spec)
            examined = examination.run()
        except NoReference as error:
            return Finding(Verdict.UNCHECKED, evidence=(f"There is no reference: {error}.",))
        saved.require_same_reference(case, examined.rows)
        return examination.finding(examined)

    def case_format(self, spec: PartSpec) -> int:
        return 2


PART = _Part()
