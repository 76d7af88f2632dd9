"""Requests that differ in their sampling, for the tests of the tap around the sampler."""

from tests.support.inputs import random_tokens

# A greedy token follows from its logits, history and mask, so any slip of the tap shows in it.
PENALISED = {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 2}
MIXED = [
    PENALISED | {"repetition_penalty": 2},
    {"temperature": 0, "structured_outputs": {"regex": "([a-c][0-3]){99}"}},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 5, "seed": 1},
    {"temperature": 0.7, "top_k": 5, "seed": 1},
    {"temperature": 0, "structured_outputs": {"regex": "([x-z][7-9]){99}"}},
    {"temperature": 1.3, "top_p": 0.5, "frequency_penalty": 1},
    PENALISED | {"allowed_token_ids": [30, 31, 32, 33]},
]


def generate(llm, settings, tokens, lengths=(5, 40, 23), **more):
    """Send one request for each of `settings`, all at once. Requests with a seed share a prompt."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    prompts, parameters = [], []
    for number, each in enumerate(settings):
        keywords = {"max_tokens": tokens, "ignore_eos": True} | each | more
        if "structured_outputs" in each:
            keywords["structured_outputs"] = StructuredOutputsParams(**each["structured_outputs"])
        number = each.get("seed", number)
        prompts.append({"prompt_token_ids": random_tokens(lengths[number % len(lengths)], number)})
        parameters.append(SamplingParams(**keywords))
    return llm.generate(prompts, parameters, use_tqdm=False)


def distort(patch, llm, change):
    """Make the sampler of an engine in this process draw from `change(logits)`."""
    (kind,) = llm.collective_rpc(lambda worker: type(worker.model_runner.sampler))
    call = kind.__call__
    patch.setattr(kind, "__call__", lambda self, logits, *args: call(self, change(logits), *args))
