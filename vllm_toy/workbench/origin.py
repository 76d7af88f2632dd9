"""Walks up from a sick Q, K or V to the node where the trouble began."""

from dataclasses import dataclass

from torch import Tensor

from vllm_toy.oracle.finding import Finding
from vllm_toy.workbench.finder import Operands
from vllm_toy.workbench.signals import Signal, Symptom, describe_zeros
from vllm_toy.workbench.graph import Node

_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul", "conv2d", "convolution")
# The gravest comes first.
_WORDS: dict[Symptom, str] = {
    "non_finite": "holds NaN or infinity",
    "dead": "is nearly zero",
    "many_zeros": "has many exact zeros",
}


@dataclass(frozen=True)
class Origin:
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


def _signal(node: Node) -> Signal | None:
    if node.op == "parameter" and node.signal is None and node.parameter is not None:
        node.signal = Signal.of(node.parameter.value)  # Only now: most are never asked about.
    return node.signal


def _passes_on(parent: Node, child: Node, symptom: Symptom) -> bool:
    signal = _signal(parent)
    if signal is None or not signal.shows(symptom):
        return False
    if child.op not in _PRODUCTS or symptom == "non_finite":
        return True
    if parent.parameter is not None:
        return parent.parameter.value.ndim > 1  # A zero bias is no fault.
    return symptom == "dead" or signal.zero_rows  # Scattered zeros do not survive a product.


def _culprit(node: Node, symptom: Symptom) -> Node | None:
    """The parent that passed the symptom on."""
    sick = [parent for parent in node.parents if _passes_on(parent, node, symptom)]
    # Activations first; of parameters, the weight comes before the bias.
    return min(sick, key=lambda parent: parent.parameter is not None, default=None)


def _advice(node: Node, symptom: Symptom) -> str:
    if node.op == "parameter" and node.parameter is not None:
        weight = node.parameter.value
        if symptom == "non_finite" or not (weight == 0).any():
            return "Did its values load?"
        axes = ("rows", "columns") if weight.ndim == 2 else ("entries",)
        return f"Did its values load? There, {describe_zeros(weight, axes)}."
    if symptom == "non_finite" and node.op != "input":
        return "Its inputs are finite, so this is an overflow or a division by zero."
    return ""


def _trace_back(name: str, tensor: Tensor, node: Node, symptom: Symptom) -> Origin:
    """`tensor`, `[B, H, L, D]`, is what `node` computed."""
    while (parent := _culprit(node, symptom)) is not None:
        node = parent
    signal = Signal.of(tensor)
    zeros = None
    if signal is not None and signal.many_zeros:
        zeros = describe_zeros(tensor, ("heads", "tokens", "channels"))
    return Origin(
        symptom=symptom,
        tensor=name,
        node=node,
        module=node.module,
        parameter=node.parameter.path if node.parameter else None,
        zeros=zeros,
        advice=_advice(node, symptom),
    )


def _health_flag(symptom: Symptom, tensor_name: str) -> str:
    """What a finding's `health` calls it."""
    if symptom == "non_finite":
        return "non_finite_input"
    if symptom == "dead":
        return f"dead_{tensor_name}"
    return symptom


def find_origin(node: Node, operands: Operands, finding: Finding) -> Origin | None:
    """Of the gravest trouble that `finding` reports in the attention call at `node`."""
    tensors = operands.tensors
    signals = {name: Signal.of(tensors[name]) for name in operands.makers}
    for symptom in _WORDS:
        for name, signal in signals.items():
            is_reported = _health_flag(symptom, name) in finding.health
            if is_reported and signal is not None and signal.shows(symptom):
                return _trace_back(name, tensors[name], operands.makers[name], symptom)
    if "non_finite" in finding.causes:
        return _trace_back("output", operands.output, node, "non_finite")
    return None
