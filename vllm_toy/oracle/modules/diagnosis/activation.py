"""Another activation function than the checkpoint's, such as GELU's tanh form for the exact one."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from vllm_toy.oracle.modules.diagnosis.isolated import Isolated
from vllm_toy.oracle.modules.diagnosis.target import Fit

CAUSE = "activation"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "the exact GELU": F.gelu,
    "GELU's tanh approximation": functools.partial(F.gelu, approximate="tanh"),
    "GELU's sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "ReLU": F.relu,
}


def _is_activation(module: nn.Module) -> bool:
    is_of_transformers = type(module).__module__ == activations.__name__
    return is_of_transformers or isinstance(module, nn.GELU | nn.SiLU | nn.ReLU)


def _instead(
    function: Callable[[Tensor], Tensor], module: nn.Module, args: tuple[Tensor], result: Tensor
) -> Tensor:
    return function(args[0])


def alternatives(module: nn.Module) -> list[str]:
    """The names of the functions to try. There are none if it has no activation."""
    return list(_FUNCTIONS) if any(map(_is_activation, module.modules())) else []


@contextlib.contextmanager
def replaced(module: nn.Module, name: str) -> Iterator[None]:
    """Meanwhile every activation inside `module` is the one of this name."""
    hook = functools.partial(_instead, _FUNCTIONS[name])
    with contextlib.ExitStack() as hooks:
        for activation in filter(_is_activation, module.modules()):
            hooks.enter_context(activation.register_forward_hook(hook))
        yield


def condition(name: str) -> str:
    return f"its activation is {name}, which is not the checkpoint's"


def fits(part: Isolated) -> Iterator[Fit]:
    for name in alternatives(part.module):
        with replaced(part.module, name):
            predicted = part.run()
        yield part.target.fit(CAUSE, condition(name), predicted)
