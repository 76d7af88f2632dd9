"""The rule of vLLM's model tests, which compares greedy answers with those of transformers."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as tf
from vllm import SamplingParams

from vllm_toy.verification.workload.builder import prose
from vllm_toy.verification.workload.generated_media import picture
from vllm_toy.verification.workload.media import THIN_SIZES

# As in those tests.
_NUM_PROMPTS = 8
_NUM_TOKENS = 32
_TOP = 5


class Choice(NamedTuple):
    token: int
    best: set[int]


class TopFive:
    def __init__(self, folder: Path, dtype: str) -> None:
        texts = [prose(1, str(seed))[:60] for seed in range(_NUM_PROMPTS)]
        self._prompts: list[dict[str, Any]] = [{"prompt": text} for text in texts]
        has_tower = hasattr(tf.AutoConfig.from_pretrained(folder), "vision_config")
        kind = tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM
        model = kind.from_pretrained(folder, dtype=getattr(torch, dtype))
        processor = tf.AutoProcessor.from_pretrained(folder)
        self._expected = []
        for prompt in self._prompts:
            images = {}
            if has_tower:
                images["images"] = picture(*THIN_SIZES[0])
                prompt["prompt"] += "[IMG]"
                prompt["multi_modal_data"] = {"image": images["images"]}
            inputs = processor(text=prompt["prompt"], return_tensors="pt", **images)
            self._expected.append(_generate(model, inputs))

    def passes(self, llm: Any) -> bool:
        # Or a fault would be hidden by what earlier runs left behind.
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        parameters = SamplingParams(
            temperature=0, max_tokens=_NUM_TOKENS, logprobs=_TOP, ignore_eos=True
        )
        outputs = llm.generate(self._prompts, parameters, use_tqdm=False)
        for output, expected in zip(outputs, self._expected, strict=True):
            [answer] = output.outputs
            pairs = zip(answer.token_ids, answer.logprobs, strict=True)
            if not agree([Choice(token, set(best)) for token, best in pairs], expected):
                return False
        return True


def _generate(model: Any, inputs: Any) -> list[Choice]:
    result = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=_NUM_TOKENS,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = [logits[0] for logits in result.logits]
    return [Choice(int(row.argmax()), set(row.topk(_TOP).indices.tolist())) for row in rows]


def agree(got: list[Choice], expected: list[Choice]) -> bool:
    for ours, theirs in zip(got, expected, strict=True):
        if ours.token != theirs.token:
            return ours.token in theirs.best and theirs.token in ours.best
    return True
