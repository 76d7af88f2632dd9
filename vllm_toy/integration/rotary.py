"""The rotary layers of vLLM's decoders that we can check, and what each should compute."""

from typing import Any, NamedTuple

from torch import nn

from vllm_toy.oracle.rope.spec import RopeSpec

# Other subclasses scale, offset or split their positions.
_PLAIN = ("RotaryEmbedding", "HPURotaryEmbedding")
_OWN_FREQUENCIES = ("Llama3RotaryEmbedding", "HPULlama3RotaryEmbedding")


class Rotary(NamedTuple):
    module: nn.Module  # It is called with positions, Q and K, and returns Q and K.
    spec: RopeSpec  # Without positions.


def _spec_of(module: Any) -> RopeSpec:
    interleaved = not module.is_neox_style
    if type(module).__name__ in _OWN_FREQUENCIES:
        inv_freq = module._compute_inv_freq(module.base).tolist()
        return RopeSpec(interleaved=interleaved, inv_freq=tuple(inv_freq))
    return RopeSpec(interleaved=interleaved, theta=float(module.base), rotary_dim=module.rotary_dim)


def rotary_beside(parent: nn.Module, head_size: int) -> Rotary | None:
    """The rotary layer among an attention layer's siblings, if it is one that we can check."""
    known = _PLAIN + _OWN_FREQUENCIES
    found = [module for module in parent.children() if type(module).__name__ in known]
    if len(found) != 1 or found[0].head_size != head_size:
        return None
    return Rotary(found[0], _spec_of(found[0]))
