"""Verdicts, warnings and origins for the attention calls of one run."""

import functools
import html
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from vllm_toy.oracle.attention.call import build_call
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.oracle.keywords import as_keywords, parse_keywords
from vllm_toy.oracle.op import Case
from vllm_toy.text import printable
from vllm_toy.trace.verdict import Results, conclude
from vllm_toy.workbench.custom import CustomAttention
from vllm_toy.workbench.declared import Declared
from vllm_toy.workbench.finder import FoundCall
from vllm_toy.workbench.masks import mask_warnings
from vllm_toy.workbench.origin import Origin, find_origin
from vllm_toy.workbench.steps import Steps
from vllm_toy.workbench.graph import Node
from vllm_toy.workbench.expectations import UnseenLayer, modules_that_ran, unseen_layers

UNRECOGNISED = (
    "what happens between Q times K and the product with V is not a formula that the oracle knows"
)
_NO_SOFTCAP = "The layer has a softcap, and this call applies none; eager attention would."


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
        elif finding.not_exercised:
            lines.append(f"Not exercised: {', '.join(finding.not_exercised)}.")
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
    # Layers that ran, and mix tokens in a way that cannot be checked.
    unchecked: list[UnseenLayer] = field(default_factory=list)
    modules: list[str] = field(default_factory=list, repr=False)  # All that ran, in order.

    @property
    def _results(self) -> Results:
        by_module = defaultdict(list)
        for node in self.nodes:
            by_module[node.module].append(node.finding.verdict)
        parts = [worst_of(verdicts) for verdicts in by_module.values()]
        return Results(parts + [Verdict.UNCHECKED] * len(self.unchecked))

    @property
    def verdict(self) -> Verdict:
        """It is `unchecked` if nothing failed, but under half of the layers were checked."""
        return conclude(self._results).verdict

    def __str__(self) -> str:
        lines = [str(node) for node in self.nodes]
        for layer in self.unchecked:
            lines.append(printable(f"{layer.module}: unchecked, because {layer.reason}"))
        if not self.nodes:
            return "\n".join([*lines, "unchecked: no attention was found in this run."])
        results = self._results
        headline = (
            f"{self.verdict}: {len(self.nodes)} attention nodes. Checked: attention only, "
            f"in {results.parts_checked} of {len(results.parts)} layers."
        )
        origins = [node.origin for node in self.nodes if node.origin is not None]
        if origins:
            headline += f" The model is unhealthy. {printable(origins[0])}"
        return "\n".join([*lines, headline])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def evaluate_run(
    model: nn.Module,
    tape: Sequence[Node],
    calls: Sequence[FoundCall],
    padding: Tensor | None = None,
    custom: CustomAttention | None = None,
) -> Evaluation:
    """`padding` is the model's `attention_mask`."""
    modules = dict(model.named_modules())
    nodes = []
    for call in calls:
        declared = Declared.by(modules.get(call.node.module))
        nodes.append(_evaluate(call, padding, declared, custom))
    ran = modules_that_ran(tape)
    return Evaluation(nodes, unseen_layers(model, ran, {node.module for node in nodes}), ran)


def _not_exercised(case: Case[AttentionSpec], declared: Declared, num_keys: int) -> tuple[str, ...]:
    features = []
    if declared.window is not None and num_keys <= declared.window:
        features.append("window")
    if case.spec.softcap is not None or case.spec.sinks is not None:
        # Without a numbering, the oracle also tries the call without each feature.
        idle = replace(case, numbering=None).judge().not_exercised
        features += [feature for feature in idle if feature in ("softcap", "sinks")]
    return tuple(features)


def _evaluate(
    call: FoundCall, padding: Tensor | None, declared: Declared, custom: CustomAttention | None
) -> AttentionNode:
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
    if finding.verdict != Verdict.BUG:
        finding = replace(finding, not_exercised=_not_exercised(case, declared, problem.num_keys))
    warnings = mask_warnings(problem, padding, declared)
    if declared.has_softcap and spec.softcap is None:
        warnings += (_NO_SOFTCAP,)
    parents = [*operands.makers.values(), *node.parents]
    return AttentionNode(
        name=node.name,
        module=node.module,
        parents=list(dict.fromkeys(parents)),
        children=node.children,
        finding=finding,
        steps=Steps(problem),
        origin=find_origin(node, operands, finding),
        warnings=warnings,
        custom_finding=None if custom is None else custom.judge(problem),
        case=case,
    )
