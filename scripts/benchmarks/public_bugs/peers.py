"""Two rules of vLLM's own tests, which compare greedy answers with transformers.

Each is tried on eight ordinary prompts, as in those tests, and then also on the prompts of the
case's proof. That is its best case: somebody has already found the prompts that show the fault.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers as tf
from vllm import SamplingParams

from scripts.benchmarks.public_bugs import engines, proofs
from scripts.benchmarks.whole_model.top_five import Choice, agree

_SENTENCE = "A ferry leaves the harbour at dawn, and the gulls follow it as far as the lighthouse."
_NUM_PROMPTS = 8
_NUM_TOKENS = 32
_TOP = 5
_SLOW_SIZES = (4, 8)  # Prompts and tokens, where a step takes half a second.
# The limits of `accuracy_utils.py`, on the error of teacher-forced logprobs.
_MAX_ERROR = 0.5
_MAX_MEAN_ERROR = 0.1


class Batch(NamedTuple):
    prompts: list[dict[str, Any]]
    num_tokens: int


@contextlib.contextmanager
def noting_batches(llm: Any) -> Iterator[list[Batch]]:
    """Collect the batches that pass through `llm.generate`."""
    batches: list[Batch] = []
    generate = llm.generate

    def noting(prompts: Any, sampling_params: Any = None, **options: Any) -> Any:
        listed = prompts if isinstance(prompts, list) else [prompts]
        parameters = sampling_params if isinstance(sampling_params, list) else [sampling_params]
        longest = max(getattr(each, "max_tokens", None) or _NUM_TOKENS for each in parameters)
        batches.append(Batch([{"prompt": x} if isinstance(x, str) else x for x in listed], longest))
        return generate(prompts, sampling_params, **options)

    with mock.patch.object(llm, "generate", noting):
        yield batches


def failed_rules(
    llm: Any, batches: Sequence[Batch] | None = None, is_slow: bool = False
) -> list[str]:
    """Name the rules that the engine fails on `batches`, or else on the ordinary prompts."""
    reference = _reference(Path(llm.model_config.model))
    engines.forget(llm)
    if batches is None:
        sizes = _SLOW_SIZES if is_slow else (_NUM_PROMPTS, _NUM_TOKENS)
        batches = [reference.ordinary_batch(*sizes)]
    failed = set()
    for prompts, num_tokens in batches:
        greedy = SamplingParams(
            temperature=0, max_tokens=num_tokens, logprobs=_TOP, ignore_eos=True
        )
        outputs = llm.generate(prompts, greedy, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            [answer] = output.outputs
            if (expected := reference.logprobs(prompt, list(answer.token_ids))) is not None:
                failed |= set(_failures(answer, expected))
    return sorted(failed)


def _failures(answer: Any, expected: torch.Tensor) -> Iterator[str]:
    """`expected` is transformers' logprobs along the answer, `[tokens, vocabulary]`."""
    steps = list(zip(answer.token_ids, answer.logprobs, strict=False))
    if len(steps) != len(expected) or any(token not in best for token, best in steps):
        yield from ("top five", "limits")  # Either test would stop with an error.
        return
    # Up to the first difference, teacher forcing gives what transformers would generate.
    theirs = [Choice(int(x.argmax()), set(x.topk(_TOP).indices.tolist())) for x in expected]
    if not agree([Choice(token, set(best)) for token, best in steps], theirs):
        yield "top five"
    got = torch.tensor([best[token].logprob for token, best in steps])
    errors = (got - expected[range(len(steps)), list(answer.token_ids)]).abs()
    if not (errors.max() < _MAX_ERROR and errors.mean() < _MAX_MEAN_ERROR):
        yield "limits"


class _Reference:
    """transformers' model. It runs in float32, so that it adds no noise of its own."""

    def __init__(self, folder: Path) -> None:
        config = tf.AutoConfig.from_pretrained(folder)
        self._has_vision = hasattr(config, "vision_config")
        kind = tf.AutoModelForImageTextToText if self._has_vision else tf.AutoModelForCausalLM
        if hasattr(config, "audio_config") and not self._has_vision:
            kind = getattr(tf, config.architectures[0])
        self._model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._processor = tf.AutoProcessor.from_pretrained(folder)

    def ordinary_batch(self, num_prompts: int, num_tokens: int) -> Batch:
        prompts: list[dict[str, Any]] = [
            {"prompt": _SENTENCE[3 * index : 40 + 6 * index]} for index in range(num_prompts)
        ]
        if self._has_vision:
            for seed, prompt in enumerate(prompts):
                prompt["prompt"] = self._placeholder() + prompt["prompt"]
                prompt["multi_modal_data"] = {"image": proofs.picture(112, 84, seed)}
        return Batch(prompts, num_tokens)

    def _placeholder(self) -> str:
        if not self._processor.chat_template:
            return str(self._processor.image_token)
        return str(
            self._processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
        )

    @torch.no_grad()
    def logprobs(self, prompt: dict[str, Any], answer: list[int]) -> torch.Tensor | None:
        """Return `[len(answer), vocabulary]`, or None for a prompt that is not text or pictures."""
        media = prompt.get("multi_modal_data", {})
        if "prompt" in prompt and set(media) <= {"image"}:
            images = {"images": media["image"]} if media else {}
            inputs = dict(self._processor(text=prompt["prompt"], return_tensors="pt", **images))
        elif "prompt_token_ids" in prompt and not media and "prompt_embeds" not in prompt:
            inputs = {"input_ids": torch.tensor([prompt["prompt_token_ids"]])}
        else:
            return None
        # Generation feeds the answer as text, even where it holds a picture's placeholder.
        inputs.pop("attention_mask", None)
        forced = _Forced(answer, inputs["input_ids"].shape[1])
        result = self._model.generate(
            **inputs,
            attention_mask=torch.ones_like(inputs["input_ids"]),
            do_sample=False,
            max_new_tokens=len(answer),
            eos_token_id=None,
            logits_processor=[forced],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(result.logits).log_softmax(-1)


class _Forced(tf.LogitsProcessor):
    """Makes generation follow a given answer."""

    def __init__(self, answer: list[int], prompt_length: int) -> None:
        self._answer = answer
        self._prompt_length = prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, self._answer[input_ids.shape[1] - self._prompt_length]] = 0
        return forced


_reference = functools.cache(_Reference)
