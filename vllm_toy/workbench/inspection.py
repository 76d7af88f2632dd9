"""What both ways of running a model share: its inputs, and the state that it is put in."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class Inputs(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


@contextlib.contextmanager
def for_inspection(model: nn.Module) -> Iterator[None]:
    """No dropout and no KV cache, until the block ends."""
    was_training = {module: module.training for module in model.modules()}
    caching_configs = []
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "use_cache", False):
            caching_configs.append(config)
    model.eval()
    for config in caching_configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching_configs:
            config.use_cache = True
        for module, training in was_training.items():
            module.training = training
