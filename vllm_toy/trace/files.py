from vllm_toy.trace.case_files import load_case

__all__ = ["load_case"]
