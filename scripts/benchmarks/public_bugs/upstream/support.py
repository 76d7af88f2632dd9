"""What the cases share: their checkpoints, and ways into an engine of this process."""

import functools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import transformers as tf

from tests.support.checkpoints import TEXT, randomise, write_decoder

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TEKKEN_SPECIAL_TOKENS = 1000  # The bytes follow them.
_TEKKEN_TOKENS = 1536


def around(owner: Any, name: str, faulty: Callable[..., Any]) -> AbstractContextManager[object]:
    """Patch a function, so that `faulty` gets the sound one and then its arguments."""
    sound = getattr(owner, name)

    @functools.wraps(sound)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return faulty(sound, *args, **kwargs)

    return mock.patch.object(owner, name, patched)


def core_of(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core


def runner_of(llm: Any) -> Any:
    return core_of(llm).model_executor.driver_worker.worker.model_runner


def chat_llama(folder: Path) -> None:
    """As in Llama 3, the tokenizer adds BOS, and the chat template starts with one."""
    write_decoder(folder, "llama")
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)


def tekken_mistral(folder: Path) -> None:
    """A Mistral with the first tokens of Mistral's own tokenizer."""
    write_decoder(folder, "mistral", vocab_size=_TEKKEN_TOKENS)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    tekken = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    ordinary = _TEKKEN_TOKENS - TEKKEN_SPECIAL_TOKENS
    tekken["vocab"] = tekken["vocab"][:ordinary]
    tekken["config"] |= {"default_vocab_size": _TEKKEN_TOKENS, "num_vocab_tokens": ordinary}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def phimoe(folder: Path) -> None:
    other_decoder("phimoe", num_local_experts=4, attention_bias=True, lm_head_bias=True)(folder)
    path = folder / "config.json"
    released = {"architectures": ["PhiMoEForCausalLM"]}  # transformers now spells it otherwise.
    path.write_text(json.dumps(json.loads(path.read_text()) | released))


def decoder(family: str, **settings: Any) -> Callable[[Path], None]:
    """A family that the tests generate, with other settings."""
    return lambda folder: write_decoder(folder, family, **settings)


def other_decoder(model_type: str, *, without: str = "", **settings: Any) -> Callable[[Path], None]:
    """Any family of transformers, at the tests' usual sizes. `without` names one to leave out."""

    def write(folder: Path) -> None:
        write_decoder(folder, "llama")  # For its tokenizer.
        sizes = {name: size for name, size in TEXT.items() if name != without}
        config = tf.AutoConfig.for_model(model_type, **sizes | settings)
        randomise(tf.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)

    return write
