"""Walks up from a sick Q, K or V to the node where the trouble began."""

from dataclasses import dataclass

from torch import Tensor

from vllm_toy.workbench.signals import Signal, Symptom, describe_zeros
from vllm_toy.workbench.tape import Node

_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul", "conv2d", "convolution")
_WORDS = {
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
        place = (
            f"the parameter {self.parameter}"
            if self.parameter
            else f"{self.node.op} in {self.module or 'the model'}"
        )
        text = f"The {self.tensor} {_WORDS[self.symptom]}. That began at {place}."
        text = f"{text} {self.advice}".strip()
        return f"{text} In the {self.tensor}, {self.zeros}." if self.zeros else text


def _signal(node: Node) -> Signal | None:
    if node.op == "parameter" and node.signal is None and node.parameter is not None:
        node.signal = Signal.of(node.parameter[1])  # Only now: most are never asked about.
    return node.signal


def _culprit(node: Node, symptom: Symptom) -> Node | None:
    """The parent that passed the symptom on."""
    sick = [
        (parent, signal)
        for parent in node.parents
        if (signal := _signal(parent)) and getattr(signal, symptom)
    ]
    if node.op in _PRODUCTS and symptom != "non_finite":
        # Scattered zeros do not survive a product, and a zero bias is no fault.
        sick = [
            (parent, signal)
            for parent, signal in sick
            if (
                parent.parameter[1].ndim > 1
                if parent.parameter
                else symptom == "dead" or signal.zero_rows
            )
        ]
    # Activations first; of parameters, the weight comes before the bias.
    return min(
        (parent for parent, _ in sick),
        key=lambda parent: parent.parameter is not None,
        default=None,
    )


def _advice(node: Node, symptom: Symptom) -> str:
    if node.op == "parameter" and node.parameter is not None:
        weight = node.parameter[1]
        if symptom == "non_finite" or not (weight == 0).any():
            return "Did its values load?"
        axes = ("rows", "columns") if weight.ndim == 2 else ("entries",)
        return f"Did its values load? There, {describe_zeros(weight, axes)}."
    if symptom == "non_finite" and node.op != "input":
        return "Its inputs are finite, so this is an overflow or a division by zero."
    return ""


def trace_back(name: str, tensor: Tensor, node: Node, symptom: Symptom) -> Origin:
    """`tensor`, `[B, H, L, D]`, is what `node` computed."""
    while (parent := _culprit(node, symptom)) is not None:
        node = parent
    signal = Signal.of(tensor)
    zeros = (
        describe_zeros(tensor, ("heads", "tokens", "channels"))
        if signal and signal.many_zeros
        else None
    )
    parameter = node.parameter[0] if node.parameter else None
    return Origin(symptom, name, node, node.module, parameter, zeros, _advice(node, symptom))
