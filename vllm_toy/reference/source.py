"""What a reference is made from, and the errors that say why there is none.

Engines and commands import this module, so it needs neither torch nor transformers.
"""

import sys
import traceback
from dataclasses import dataclass, field

from vllm_toy.errors import ToyError, is_out_of_memory


@dataclass(frozen=True)
class Source:
    """Where a checkpoint is, and the engine's flags that change how it is read."""

    model: str  # A hub name or a folder.
    revision: str | None = None
    overrides: dict[str, object] = field(default_factory=dict)  # As --hf-overrides.
    trust_remote_code: bool = False
    max_model_len: int | None = None  # vLLM picks LongRoPE's factors by it, once.
    processor_options: dict[str, object] = field(default_factory=dict)
    download_dir: str | None = None
    config_path: str | None = None  # If the configuration does not lie with the weights.
    tokenizer: str | None = None  # If the tokenizer does not lie with the weights.
    tokenizer_revision: str | None = None
    code_revision: str | None = None
    has_mistral_images: bool = False  # The engine takes its pixels from mistral_common.
    media_options: dict[str, dict[str, object]] = field(default_factory=dict)  # --media-io-kwargs


@dataclass(frozen=True)
class Formats:
    """The number formats that the device declares, as torch names them."""

    dtype: str
    kv_cache: str | None = None  # If it is float8.
    linear: str | None = None  # If linear layers quantise their operands to float8.
    rounds_logits: bool = False  # Attention keeps its logits in bfloat16, by design.
    uses_tf32: bool = False  # Products of float32 are in TF32, by design.
    masked_token_ids: tuple[int, ...] = ()  # Their logits are minus infinity, by design.


class NoReference(ToyError):
    """There is no reference to judge by: transformers cannot say what this model should compute."""


class OwnError(ToyError):
    """An error in vllm_toy's own code, which says nothing of the model or of transformers."""


def own_error(error: BaseException) -> OwnError:
    """Restate `error` as ours, naming the innermost of our functions that it passed."""
    what = f"{type(error).__name__}: {first_line(error)}"
    ours = [place for place in _places(error) if place.startswith("vllm_toy.")]
    where = f", in {ours[-1]}" if ours else ""
    restated = OwnError(f"vllm_toy hit an error of its own ({what}{where})")
    restated.__cause__ = error  # It may say that memory ran out.
    return restated


def attributed(error: Exception) -> Exception:
    """Restate an error from the reference's pass as transformers' or as ours, by its traceback."""
    if isinstance(error, ToyError | MemoryError):
        return error
    if is_out_of_memory(error):  # It hits whoever allocates next.
        return NoReference("memory ran out")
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
    """The first line of an error's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
