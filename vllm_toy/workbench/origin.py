"""Traces a non-finite, dead or half-zero Q, K or V back to the node where that began."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vllm_toy.oracle.finding import Finding
from vllm_toy.oracle.wording import spans
from vllm_toy.workbench.finder import Operands
from vllm_toy.workbench.graph import Node, Symptom, TensorHealth

_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul", "conv2d", "convolution")
# The gravest comes first.
_WORDS: dict[Symptom, str] = {
    "non_finite": "holds NaN or infinity",
    "dead": "is nearly zero",
    "many_zeros": "has many exact zeros",
}


@dataclass(frozen=True)
class Origin:
    """Where a symptom shows in an attention call, and the node that first had it."""

    symptom: Symptom
    tensor: str  # Where it shows: "query", "key", "value" or "output".
    node: Node
    module: str
    parameter: str | None
    zeros: str | None  # How the zeros of that tensor lie.
    advice: str

    def __str__(self) -> str:
        if self.parameter:
            place = f"the parameter {self.parameter}"
        else:
            place = f"{self.node.op} in {self.module or 'the model'}"
        sentences = [f"The {self.tensor} {_WORDS[self.symptom]}.", f"That began at {place}."]
        if self.advice:
            sentences.append(self.advice)
        if self.zeros:
            sentences.append(f"In the {self.tensor}, {self.zeros}.")
        return " ".join(sentences)


def find_origin(node: Node, operands: Operands, finding: Finding) -> Origin | None:
    """Trace back the gravest symptom that `finding` reports for the call at `node`."""
    tensors = operands.tensors
    healths = {name: TensorHealth.of(tensors[name]) for name in operands.producers}
    for symptom in _WORDS:
        for name, health in healths.items():
            is_reported = _health_flag(symptom, name) in finding.health
            if is_reported and health is not None and health.shows(symptom):
                return _trace_back(name, tensors[name], operands.producers[name], symptom)
    if "non_finite" in finding.causes:
        return _trace_back("output", operands.output, node, "non_finite")
    return None


def _health_flag(symptom: Symptom, tensor_name: str) -> str:
    """The name of a symptom in a finding's `health`."""
    if symptom == "non_finite":
        return "non_finite_input"
    if symptom == "dead":
        return f"dead_{tensor_name}"
    return symptom


def _trace_back(name: str, tensor: Tensor, node: Node, symptom: Symptom) -> Origin:
    """Follow the symptom up from `node`, which computed `tensor`, `[B, H, L, D]`."""
    while (parent := _culprit(node, symptom)) is not None:
        node = parent
    health = TensorHealth.of(tensor)
    zeros = None
    if health is not None and health.many_zeros:
        zeros = _describe_zeros(tensor, ("heads", "tokens", "channels"))
    return Origin(
        symptom=symptom,
        tensor=name,
        node=node,
        module=node.module,
        parameter=node.parameter.path if node.parameter else None,
        zeros=zeros,
        advice=_advice(node, symptom),
    )


def _culprit(node: Node, symptom: Symptom) -> Node | None:
    """The parent that passed the symptom on."""
    sick = [parent for parent in node.parents if _passes_on(parent, node, symptom)]
    # Activations first; of parameters, the weight comes before the bias.
    return min(sick, key=lambda parent: parent.parameter is not None, default=None)


def _passes_on(parent: Node, child: Node, symptom: Symptom) -> bool:
    """Whether `parent` has the symptom, and `child`'s op would carry it over."""
    health = _health_of(parent)
    if health is None or not health.shows(symptom):
        return False
    if child.op not in _PRODUCTS or symptom == "non_finite":
        return True
    if parent.parameter is not None:
        return parent.parameter.value.ndim > 1  # A zero bias is no fault.
    return symptom == "dead" or health.zero_rows  # Scattered zeros do not survive a product.


def _health_of(node: Node) -> TensorHealth | None:
    if node.op == "parameter" and node.health is None and node.parameter is not None:
        node.health = TensorHealth.of(node.parameter.value)  # Only now: most are never asked about.
    return node.health


def _advice(node: Node, symptom: Symptom) -> str:
    if node.op == "parameter" and node.parameter is not None:
        weight = node.parameter.value
        if symptom == "non_finite" or not (weight == 0).any():
            return "Did its values load?"
        axes = ("rows", "columns") if weight.ndim == 2 else ("entries",)
        return f"Did its values load? There, {_describe_zeros(weight, axes)}."
    if symptom == "non_finite" and node.op != "input":
        return "Its inputs are finite, so this is an overflow or a division by zero."
    return ""


def _describe_zeros(x: Tensor, axes: Sequence[str]) -> str:
    """Say how the zeros of `x` lie. `axes` names its last axes, in the plural."""
    zero = (x == 0).cpu()
    if zero.all():
        return "every element is zero"
    parts = []
    for axis, name in enumerate(axes, zero.ndim - len(axes)):
        slices = zero.movedim(axis, 0).reshape(zero.shape[axis], -1)
        slice_is_zero = slices.all(dim=1)
        if _alternates(slice_is_zero):
            hint = ", which suggests a misread dtype, such as 16-bit data read at the wrong width"
            parts.append(f"every other one of the {name}{hint}")
        elif slice_is_zero.any():
            indices = slice_is_zero.nonzero().flatten().tolist()
            parts.append(f"{name} {spans(indices)}")
    layout = "; ".join(parts) or "scattered"
    return f"{zero.float().mean():.0%} of the elements are exactly zero: {layout}"


def _alternates(is_zero: Tensor) -> bool:
    """Whether all the even entries are set or all the odd ones, but not both."""
    return len(is_zero) >= 4 and bool(is_zero[0::2].all() != is_zero[1::2].all())
