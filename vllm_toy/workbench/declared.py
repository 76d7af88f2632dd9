"""What a layer says of its own attention, which a call's arguments need not show."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Declared:
    is_causal: bool = False
    window: int | None = None  # A call has it only as part of its mask.
    has_softcap: bool = False

    @classmethod
    def by(cls, module: nn.Module | None) -> "Declared":
        return cls(
            is_causal=getattr(module, "is_causal", False) is True,
            window=_window(module),
            has_softcap=bool(getattr(module, "attn_logit_softcapping", None)),
        )


def _window(module: nn.Module | None) -> int | None:
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None)
    index = getattr(module, "layer_idx", None)
    if layer_types and index in range(len(layer_types)) and "sliding" not in layer_types[index]:
        return None
    window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
    return window if isinstance(window, int) and window > 0 else None
