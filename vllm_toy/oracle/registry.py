"""The ops that can be judged, by name. This module imports no torch, so reports load quickly."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_toy.errors import InputError

if TYPE_CHECKING:
    from vllm_toy.oracle.op import Op


@dataclass(frozen=True)
class OpEntry:
    """What is known of an op without importing it."""

    name: str  # As records and cases store it.
    label: str  # As a sentence spells it.
    home: str  # Where its `Op` is, as "module:name".
    # The op is a layer's whole computation, not a step on the way. Only such checks count towards
    # a layer's phases.
    is_layer_output: bool = False


OPS: dict[str, OpEntry] = {}


def register(entry: OpEntry) -> None:
    OPS[entry.name] = entry


def op_named(name: str) -> "Op":
    """Import and return the op that records and cases call `name`."""
    if name not in OPS:
        raise InputError(f"the op {name!r} is not understood; this vllm_toy knows {', '.join(OPS)}")
    return pkgutil.resolve_name(OPS[name].home)


register(
    OpEntry(
        "attention", "attention", "vllm_toy.oracle.attention.op:ATTENTION", is_layer_output=True
    )
)
register(OpEntry("rope", "RoPE", "vllm_toy.oracle.rope.op:ROPE"))
register(OpEntry("part", "part", "vllm_toy.oracle.modules.op:PART"))
