"""Builds an engine's configuration for each case in a JSON file, and adds what came of it."""

import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs

from tests.support.in_process import load_model_class


def outcome(arguments):
    load_model_class(arguments["model"])
    config = EngineArgs(**arguments).create_engine_config()
    compilation = config.compilation_config
    return {
        "eager": config.model_config.enforce_eager,
        "graphs": compilation.cudagraph_mode.name,
        "has_sizes": bool(compilation.cudagraph_capture_sizes),
        "is_breakable": getattr(compilation, "use_breakable_cudagraph", None),
        "compiles_encoder": compilation.compile_mm_encoder,
        "async": config.scheduler_config.async_scheduling,
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    cases = json.loads(path.read_text())
    path.write_text(json.dumps({name: outcome(arguments) for name, arguments in cases.items()}))
