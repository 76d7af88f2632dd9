"""Requests that show a fault to be live, and the comparison of their answers."""

import math
import random
from collections.abc import Sequence
from typing import Any

from PIL import Image

# Ordinary tokens in every generated checkpoint.
_TOKENS = range(16, 256)


def tokens(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(_TOKENS, k=length)


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Patches of random colour."""
    coarse = Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(8 * 8 * 3))
    return coarse.resize((width, height))


def answers(llm: Any, prompts: Sequence[Any], **sampling: Any) -> list[Any]:
    """Send one batch, greedy by default, and return each answer's tokens, text and logprobs.

    A prompt is a text, a list of token ids, or one of vLLM's dictionaries.
    """
    from vllm import SamplingParams

    defaults = {"temperature": 0, "max_tokens": 4, "logprobs": 0, "ignore_eos": True, "seed": 0}
    prompts = [{"prompt_token_ids": x} if isinstance(x, list) else x for x in prompts]
    outputs = llm.generate(prompts, SamplingParams(**defaults | sampling), use_tqdm=False)
    return [summary(answer) for output in outputs for answer in output.outputs]


def summary(answer: Any) -> list[Any]:
    """The tokens, text and logprobs of a `vllm.CompletionOutput`."""
    chosen = zip(answer.token_ids, answer.logprobs or (), strict=False)
    return [list(answer.token_ids), answer.text, [x[t].logprob for t, x in chosen if t in x]]


def differ(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) != len(second) or any(differ(a, b, tolerance) for a, b in pairs)
    if isinstance(first, float) and isinstance(second, float):
        are_both_nan = math.isnan(first) and math.isnan(second)
        return not are_both_nan and not math.isclose(first, second, abs_tol=tolerance)
    return bool(first != second)
