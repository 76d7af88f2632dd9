"""Holds an engine's results against transformers'."""

import functools

import torch
from transformers import AutoModelForCausalLM


@functools.lru_cache(maxsize=1)
def reference_model(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def reference_logits(model, output):
    """`[tokens, vocabulary]`: row i predicts token i + 1 of the prompt and the completion."""
    tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    return reference_model(str(model))(torch.tensor([tokens])).logits[0, :-1]


def assert_greedy_like_transformers(model, outputs):
    for output in outputs:
        expected = reference_logits(model, output).log_softmax(-1)
        completion, start = output.outputs[0], len(output.prompt_token_ids) - 1
        assert list(completion.token_ids) == expected[start:].argmax(-1).tolist()
        steps = [
            *enumerate((output.prompt_logprobs or [None])[1:]),
            *enumerate(completion.logprobs, start),
        ]
        errors = [
            abs(got.logprob - expected[row, token])
            for row, step in steps
            for token, got in step.items()
        ]
        assert max(errors) < 1e-3


def greedy(tokens, **more):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=3, **more)


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)
