"""Device-aware Pixtral attention for vLLM, and a float64 check of any attention.

Names load on first use, so that importing the package imports neither torch nor vLLM.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_toy.oracle.attention.check import (
        assert_attention_close,
        check_attention,
        reference_attention,
    )
    from vllm_toy.oracle.finding import Finding, Verdict
    from vllm_toy.oracle.rope.check import check_rope
    from vllm_toy.plugin import enable
    from vllm_toy.report.trace_view import html_report
    from vllm_toy.trace.reader import load_trace
    from vllm_toy.verification.api import assert_model_close, verify
    from vllm_toy.workbench.toy_model import ToyModel

__version__ = "0.1.0"
# Read now, since vLLM may set it too when it starts an engine. It loads its plugins before that.
_USERS_THREADS = os.environ.get("OMP_NUM_THREADS", "")

__all__ = [
    "Finding",
    "ToyModel",
    "Verdict",
    "assert_attention_close",
    "assert_model_close",
    "check_attention",
    "check_rope",
    "enable",
    "html_report",
    "load_trace",
    "ops",
    "reference_attention",
    "verify",
]

_HOMES = {
    "Finding": "oracle.finding",
    "ToyModel": "workbench.toy_model",
    "Verdict": "oracle.finding",
    "assert_attention_close": "oracle.attention.check",
    "assert_model_close": "verification.api",
    "check_attention": "oracle.attention.check",
    "check_rope": "oracle.rope.check",
    "enable": "plugin",
    "html_report": "report.trace_view",
    "load_trace": "trace.reader",
    "reference_attention": "oracle.attention.check",
    "verify": "verification.api",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("vllm_toy.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"vllm_toy.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'vllm_toy' has no attribute {name!r}")
