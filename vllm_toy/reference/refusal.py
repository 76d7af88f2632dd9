"""How the reference declines a model, and whose fault an error is."""

import sys
import traceback

from vllm_toy.errors import ToyError


class NoReference(ToyError):
    """The model may be sound, but transformers cannot say what it should compute."""


class OwnError(ToyError):
    """Our code failed. That says nothing of the model or of transformers."""


def own_error(error: BaseException) -> OwnError:
    what = f"{type(error).__name__}: {first_line(error)}"
    ours = [place for place in _places(error) if place.startswith("vllm_toy.")]
    where = f", in {ours[-1]}" if ours else ""
    return OwnError(f"vllm_toy hit an error of its own ({what}{where})")


def attributed(error: Exception) -> Exception:
    """Restate an error from the reference's pass as transformers' or as ours, by its traceback."""
    if isinstance(error, ToyError | MemoryError):
        return error
    libraries = {"torch", *sys.stdlib_module_names}
    places = [place for place in _places(error) if place.partition(".")[0] not in libraries]
    # The noise only hands the model's ops on to torch.
    while places and places[-1].endswith(".__torch_function__"):
        places.pop()
    if places and places[-1].startswith("transformers"):  # Remote code's package starts so too.
        return NoReference(f"transformers cannot run it: {first_line(error)}")
    return own_error(error)


def _places(error: BaseException) -> list[str]:
    """Each frame's module and function, outermost first."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [f"{x.f_globals.get('__name__')}.{x.f_code.co_name}" for x in frames]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
