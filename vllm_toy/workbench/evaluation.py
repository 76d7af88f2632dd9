"""Verdicts, warnings and origins for the attention calls of one run."""

import functools
import html
from dataclasses import dataclass, field

from torch import Tensor

from vllm_toy.oracle.attention.call import build_call
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.oracle.keywords import as_keywords, parse_keywords
from vllm_toy.oracle.op import Case
from vllm_toy.text import printable
from vllm_toy.workbench.custom import CustomAttention
from vllm_toy.workbench.finder import FoundCall
from vllm_toy.workbench.masks import mask_warnings
from vllm_toy.workbench.origin import Origin, find_origin
from vllm_toy.workbench.steps import Steps
from vllm_toy.workbench.tape import Node

UNRECOGNISED = (
    "what happens between Q times K and the product with V is not a formula that the oracle knows"
)


@dataclass(eq=False)
class AttentionNode:
    name: str
    module: str
    parents: list[Node] = field(repr=False)
    children: list[Node] = field(repr=False)
    finding: Finding
    steps: Steps = field(repr=False)
    origin: Origin | None = None
    warnings: tuple[str, ...] = ()
    custom_finding: Finding | None = None  # On the function that was passed to `evaluation`.
    # What was judged, with `[B, H, L, D]` tensors. None for an unknown formula.
    case: Case[AttentionSpec] | None = field(default=None, repr=False)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Query, key, value and output, each `[B, H, L, D]`."""
        return {} if self.case is None else dict(self.case.tensors)

    @functools.cached_property
    def spec(self) -> dict[str, object]:
        """The keywords with which `check_attention` judges those tensors."""
        return {} if self.case is None else as_keywords(self.case.spec)

    def __str__(self) -> str:
        finding = self.finding
        lines = [
            f"{self.module} ({self.name}): {finding.verdict}, "
            f"at {finding.budget_ratio:.2g} of its budget"
        ]
        if finding.verdict != Verdict.ROUNDING or finding.health:
            lines += str(finding).split("\n")
        lines += self.warnings
        if self.origin is not None:
            lines.append(str(self.origin))
        custom = self.custom_finding
        if custom is not None:
            outcome = custom if custom.causes else custom.verdict
            lines += f"Your function: {outcome}".split("\n")
        return "\n  ".join(map(printable, lines))


@dataclass(eq=False)
class Evaluation:
    nodes: list[AttentionNode]

    @property
    def verdict(self) -> Verdict:
        return worst_of(node.finding.verdict for node in self.nodes)

    def __str__(self) -> str:
        if not self.nodes:
            return "unchecked: no attention was found in this run."
        headline = f"{self.verdict}: {len(self.nodes)} attention nodes."
        origins = [node.origin for node in self.nodes if node.origin is not None]
        if origins:
            headline += f" The model is unhealthy. {printable(origins[0])}"
        return "\n".join([*map(str, self.nodes), headline])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def evaluate(
    call: FoundCall, padding: Tensor | None, is_causal: bool, custom: CustomAttention | None = None
) -> AttentionNode:
    """`padding` is the model's `attention_mask`. `is_causal` is what the layer says of itself."""
    node, operands = call
    if operands is None:
        return AttentionNode(
            name=node.name,
            module=node.module,
            parents=node.parents,
            children=node.children,
            finding=Finding(Verdict.UNCHECKED, evidence=(f"Here {UNRECOGNISED}.",)),
            steps=Steps(None),
        )
    # The model chose these values, so they pass the same checks as a user's.
    spec = parse_keywords(AttentionSpec, as_keywords(operands.spec))
    problem = build_call(operands.query, operands.key, operands.value, spec).problem
    case = Case(ATTENTION, operands.tensors, spec, Numbering())
    finding = case.judge()
    parents = [*operands.makers.values(), *node.parents]
    return AttentionNode(
        name=node.name,
        module=node.module,
        parents=list(dict.fromkeys(parents)),
        children=node.children,
        finding=finding,
        steps=Steps(problem),
        origin=find_origin(node, operands, finding),
        warnings=mask_warnings(problem, padding, is_causal),
        custom_finding=None if custom is None else custom.judge(problem),
        case=case,
    )
