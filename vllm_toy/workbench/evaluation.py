"""Judges the attention calls of one run, and holds the results that `ToyModel` returns."""

import functools
import html
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from vllm_toy.oracle.arguments import as_keywords, parse_keywords
from vllm_toy.oracle.attention.call import build_call
from vllm_toy.oracle.attention.check import examine
from vllm_toy.oracle.attention.exact import INTERMEDIATES, intermediate
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.problem import Problem, Tensors
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.oracle.op import Case
from vllm_toy.results.report import PartResult, Report
from vllm_toy.text import printable
from vllm_toy.workbench.expectations import (
    DeclaredAttention,
    UnseenLayer,
    call_warnings,
    modules_that_ran,
    unseen_layers,
    visible_keys,
)
from vllm_toy.workbench.finder import FoundCall
from vllm_toy.workbench.graph import Node
from vllm_toy.workbench.origin import Origin, find_origin

UNRECOGNISED = (
    "what happens between Q times K and the product with V is not a formula that the oracle knows"
)


class StepArray(np.ndarray):
    """One step of attention in float64: `[B, H, L, keys]`, or for the output `[B, H, L, D]`."""

    @property
    def _finite(self) -> np.ndarray:
        return np.asarray(self)[np.isfinite(self)]

    @property
    def range(self) -> tuple[float, float]:
        """The least and greatest finite element. Hidden logits are minus infinity."""
        finite = self._finite
        if not finite.size:
            return np.nan, np.nan
        return float(finite.min()), float(finite.max())

    @property
    def norm(self) -> float:
        """The norm of the finite elements."""
        return float(np.linalg.norm(self._finite))

    @property
    def zero_share(self) -> float:
        return float((np.asarray(self) == 0).mean())

    @property
    def summary(self) -> str:
        low, high = self.range
        sizes = f"{low:.3g} to {high:.3g}, norm {self.norm:.3g}"
        return f"{list(self.shape)}, {sizes}, {self.zero_share:.0%} zeros"


class AttentionSteps(Mapping[str, StepArray]):
    """The steps of one attention call by name, each computed by the oracle when asked for."""

    def __init__(self, problem: Problem | None) -> None:
        self._problem = problem
        self._names = () if problem is None else INTERMEDIATES

    def __getitem__(self, name: str) -> StepArray:
        if self._problem is None or name not in self._names:
            raise KeyError(f"{name!r}; the steps are: {', '.join(self) or 'none'}")
        step = intermediate(self._problem, name)
        return step.cpu().numpy().view(StepArray)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return "\n".join(f"{name:17} {step.summary}" for name, step in self.items())


@dataclass(eq=False)
class AttentionNode:
    """One attention call: its place in the graph, and the oracle's finding on it."""

    name: str
    module: str
    parents: list[Node] = field(repr=False)
    children: list[Node] = field(repr=False)
    finding: Finding
    steps: AttentionSteps = field(repr=False)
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
    """The attention calls of one run, and the layers that could not be checked."""

    nodes: list[AttentionNode]
    # Layers that ran, and mix tokens in a way that cannot be checked.
    unchecked: list[UnseenLayer] = field(default_factory=list)
    modules: list[str] = field(default_factory=list, repr=False)  # All that ran, in order.

    @property
    def _layers(self) -> tuple[PartResult, ...]:
        by_module = defaultdict(list)
        for node in self.nodes:
            by_module[node.module].append(node.finding.verdict)
        verdicts = [(module, worst_of(each)) for module, each in by_module.items()]
        verdicts += [(layer.module, Verdict.UNCHECKED) for layer in self.unchecked]
        return tuple(PartResult(name, "attention", Finding(verdict)) for name, verdict in verdicts)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict; `unchecked` if none failed and under half of the layers have one."""
        return Report(layers=self._layers).verdict

    def __str__(self) -> str:
        lines = [str(node) for node in self.nodes]
        for layer in self.unchecked:
            lines.append(printable(f"{layer.module}: unchecked, because {layer.reason}"))
        if not self.nodes:
            return "\n".join([*lines, "unchecked: no attention was found in this run."])
        layers = self._layers
        checked = sum(layer.verdict != Verdict.UNCHECKED for layer in layers)
        headline = (
            f"{self.verdict}: {len(self.nodes)} attention nodes. Checked: attention only, "
            f"in {checked} of {len(layers)} layers."
        )
        origins = [node.origin for node in self.nodes if node.origin is not None]
        if origins:
            headline += f" The model is unhealthy. {printable(origins[0])}"
        return "\n".join([*lines, headline])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@dataclass(frozen=True)
class CustomAttention:
    """A user's own attention function, to be judged on the inputs of the model's calls."""

    function: Callable[..., object]
    as_numpy: bool

    def judge(self, problem: Problem) -> Finding:
        """Call the function on `[B, H, L, D]` tensors with one KV head per query head."""
        key = problem.key[:, problem.kv_heads]
        value = problem.value[:, problem.kv_heads]
        spec = AttentionSpec(
            attn_mask=_whole_mask(problem),
            scale=problem.scale,
            softcap=problem.softcap,
            sinks=problem.sinks,
        )
        inputs = [self._copy(x) for x in (problem.query, key, value)]
        output = self.function(*inputs, **self._keywords(spec))
        return examine(Tensors(problem.query, key, value, output), spec)

    def _keywords(self, spec: AttentionSpec) -> dict[str, object]:
        """The call's settings, under those keywords that the function takes."""
        offered = {
            "attn_mask": spec.attn_mask,
            "mask": spec.attn_mask,
            "attention_mask": spec.attn_mask,
            "scale": spec.scale,
            "softcap": spec.softcap,
            "sinks": spec.sinks,
        }
        named = _parameter_names(self.function)
        return {name: self._copy(value) for name, value in offered.items() if name in named}

    def _copy(self, value: object) -> object:
        """Copy a tensor for the function, which may write into its arguments."""
        if not isinstance(value, Tensor):
            return value
        if not self.as_numpy:
            return value.clone()
        tensor = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has none.
        return tensor.cpu().numpy().copy()


def evaluate_run(
    model: nn.Module,
    ops: Sequence[Node],
    calls: Sequence[FoundCall],
    padding: Tensor | None = None,
    custom: CustomAttention | None = None,
) -> Evaluation:
    """Judge each of `calls`. `padding` is the model's `attention_mask`."""
    modules = dict(model.named_modules())
    nodes = []
    for call in calls:
        declared = DeclaredAttention.by(modules.get(call.node.module))
        nodes.append(_evaluate(call, padding, declared, custom))
    ran = modules_that_ran(ops)
    return Evaluation(nodes, unseen_layers(model, ran, {node.module for node in nodes}), ran)


def _evaluate(
    call: FoundCall,
    padding: Tensor | None,
    declared: DeclaredAttention,
    custom: CustomAttention | None,
) -> AttentionNode:
    node, operands = call
    if operands is None:
        return AttentionNode(
            name=node.name,
            module=node.module,
            parents=node.parents,
            children=node.children,
            finding=Finding(Verdict.UNCHECKED, evidence=(f"Here {UNRECOGNISED}.",)),
            steps=AttentionSteps(None),
        )
    # The model chose these values, so they pass the same checks as a user's.
    spec = parse_keywords(AttentionSpec, as_keywords(operands.spec))
    problem = build_call(operands.query, operands.key, operands.value, spec).problem
    case = Case(ATTENTION, operands.tensors, spec, Numbering())
    finding = case.judge()
    if finding.verdict != Verdict.BUG:
        finding = replace(finding, not_exercised=_not_exercised(case, declared, problem.num_keys))
    parents = [*operands.producers.values(), *node.parents]
    return AttentionNode(
        name=node.name,
        module=node.module,
        parents=list(dict.fromkeys(parents)),
        children=node.children,
        finding=finding,
        steps=AttentionSteps(problem),
        origin=find_origin(node, operands, finding),
        warnings=call_warnings(problem, padding, declared),
        custom_finding=None if custom is None else custom.judge(problem),
        case=case,
    )


def _not_exercised(
    case: Case[AttentionSpec], declared: DeclaredAttention, num_keys: int
) -> tuple[str, ...]:
    """The features of the layer that have no effect on these inputs."""
    features = []
    if declared.window is not None and num_keys <= declared.window:
        features.append("window")
    if case.spec.softcap is not None or case.spec.sinks is not None:
        # Without a numbering, the oracle also tries the call without each feature.
        idle = replace(case, numbering=None).judge().not_exercised
        features += [feature for feature in idle if feature in ("softcap", "sinks")]
    return tuple(features)


def _whole_mask(problem: Problem) -> Tensor:
    """All masking in one tensor: boolean, unless there is a bias, which that cannot hold."""
    visible = visible_keys(problem)
    given = problem.attn_mask
    if isinstance(given, Tensor) and given.is_floating_point() and given[visible].any():
        return given.where(visible, -torch.inf)
    return visible


def _parameter_names(function: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Torch's own SDPA has no signature.
        return ["attn_mask", "scale"]
