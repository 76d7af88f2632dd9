"""Verdicts, warnings and origins for the attention calls of one run."""

import html
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vllm_toy.oracle.attention.check import check_attention, examine
from vllm_toy.oracle.attention.exact.visibility import HIDING_BIAS
from vllm_toy.oracle.attention.problem import Problem
from vllm_toy.oracle.attention.spec import parse_call
from vllm_toy.oracle.finding import Finding, Numbering, Verdict, worst_of
from vllm_toy.text import printable
from vllm_toy.workbench.finder import Call
from vllm_toy.workbench.origin import Origin, trace_back
from vllm_toy.workbench.signals import Signal, Symptom
from vllm_toy.workbench.steps import Steps
from vllm_toy.workbench.tape import Node

UNRECOGNISED = (
    "what happens between Q times K and the product with V is not a formula that the oracle knows"
)
_INPUTS = ("query", "key", "value")
_MASK_NAMES = ("attn_mask", "mask", "attention_mask")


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
    tensors: dict[str, Tensor] = field(default_factory=dict, repr=False)  # Each [B, H, L, D].
    spec: dict[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        finding = self.finding
        lines = [
            f"{self.module} ({self.name}): {finding.verdict}, "
            f"at {finding.budget_ratio:.2g} of its budget"
        ]
        if finding.verdict != Verdict.ROUNDING or finding.health:
            lines += str(finding).split("\n")
        lines += [*self.warnings, *([str(self.origin)] if self.origin else [])]
        if (custom := self.custom_finding) is not None:
            lines += f"Your function: {custom if custom.causes else custom.verdict}".split("\n")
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
        if origin := next((node.origin for node in self.nodes if node.origin), None):
            headline += f" The model is unhealthy. {printable(origin)}"
        return "\n".join([*map(str, self.nodes), headline])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def _visible(problem: Problem) -> Tensor:
    """Boolean, and broadcasts to `[B, H, L, S]`."""
    visible = torch.ones(
        1, 1, problem.num_rows, problem.num_keys, dtype=torch.bool, device=problem.query.device
    )
    if isinstance(mask := problem.attn_mask, Tensor):
        visible = mask if mask.dtype == torch.bool else mask > HIDING_BIAS
    return visible.tril() if problem.is_causal else visible


def _warnings(problem: Problem, padding: Tensor | None, is_causal: bool) -> tuple[str, ...]:
    """`padding` is the model's `attention_mask`. `is_causal` is what the layer says of itself."""
    visible, found = _visible(problem), []
    if padding is not None and problem.attn_mask is not None and visible.all():
        found.append("A mask was given, but it hides nothing.")
    if padding is not None and padding.shape == (len(problem.query), problem.num_keys):
        real = padding.to(visible.device) != 0
        real_rows = (
            real[:, None, -problem.num_rows :, None]
            if problem.num_rows <= problem.num_keys
            else True
        )
        visible = visible & real_rows  # What padding itself attends to does not matter.
        if (visible & ~real[:, None, None]).any():
            found.append("Padded keys get weight.")
    if is_causal and visible.triu(problem.num_keys - problem.num_rows + 1).any():
        found.append("Future keys get weight, though the layer is causal.")
    return tuple(found)


def _origin(call: Call, finding: Finding) -> Origin | None:
    signals = {name: Signal.of(call.tensors[name]) for name in _INPUTS}
    symptoms: tuple[Symptom, ...] = ("non_finite", "dead", "many_zeros")
    for symptom in symptoms:
        for name, signal in signals.items():
            flag = {"non_finite": "non_finite_input", "dead": f"dead_{name}"}.get(symptom, symptom)
            if flag in finding.health and signal and getattr(signal, symptom):
                return trace_back(name, call.tensors[name], call.sources[name], symptom)
    if "non_finite" in finding.causes:
        return trace_back("output", call.tensors["output"], call.node, "non_finite")
    return None


def _try_function(function: Callable[..., Any], problem: Problem, as_numpy: bool) -> Finding:
    """Call it with one KV head per query head, and with all masking in one mask."""
    inputs = [problem.query, problem.key[:, problem.kv_heads], problem.value[:, problem.kv_heads]]
    mask, given = _visible(problem), problem.attn_mask
    if isinstance(given, Tensor) and given.is_floating_point() and given[mask].any():
        mask = given.where(mask, -torch.inf)  # A bias, which a boolean cannot hold.
    spec = {
        "attn_mask": mask,
        "scale": problem.scale,
        "softcap": problem.softcap,
        "sinks": problem.sinks,
    }

    def convert(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return (
            (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy().copy()
            if as_numpy
            else x.clone()
        )

    try:
        accepted = list(inspect.signature(function).parameters)
    except ValueError:  # Torch's own SDPA has no signature.
        accepted = ["attn_mask", "scale"]
    offered = spec | dict.fromkeys(_MASK_NAMES, mask)
    output = function(
        *map(convert, inputs),
        **{name: convert(x) for name, x in offered.items() if name in accepted},
    )
    return check_attention(inputs[0], inputs[1], inputs[2], output, **spec)


def evaluate(
    call: Call,
    padding: Tensor | None,
    is_causal: bool,
    function: Callable[..., Any] | None = None,
    as_numpy: bool = False,
) -> AttentionNode:
    node = call.node
    if not call.tensors:
        finding = Finding(Verdict.UNCHECKED, evidence=(f"Here {UNRECOGNISED}.",))
        return AttentionNode(
            node.name, node.module, node.parents, node.children, finding, Steps(None)
        )
    query, key, value, output = (call.tensors[name] for name in (*_INPUTS, "output"))
    problem = parse_call(query, key, value, call.spec).problem
    finding = examine((query, key, value, output), call.spec, Numbering())
    return AttentionNode(
        name=node.name,
        module=node.module,
        parents=list(dict.fromkeys([*call.sources.values(), *node.parents])),
        children=node.children,
        finding=finding,
        steps=Steps(problem),
        origin=_origin(call, finding),
        warnings=_warnings(problem, padding, is_causal),
        custom_finding=None if function is None else _try_function(function, problem, as_numpy),
        tensors=call.tensors,
        spec=call.spec,
    )
