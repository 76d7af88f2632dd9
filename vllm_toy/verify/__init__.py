"""A whole model against transformers: workload, outputs, parts, narrowing down.

`vllm_toy.verify` names both this package and its function, so calling the package calls that.
"""

import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_toy.verify.result import Verification


class _Callable(types.ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> "Verification":
        from vllm_toy.verify.api import verify

        return verify(*args, **kwargs)


sys.modules[__name__].__class__ = _Callable
