"""How the reference declines a model."""

from vllm_toy.errors import ToyError


class NoReference(ToyError):
    """The model may be sound, but transformers cannot say what it should compute."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
