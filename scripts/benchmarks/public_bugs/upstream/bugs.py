"""Wrong-output bugs of vllm-project/vllm, in the order in which searches of its tracker gave them.

The first searches asked for wrong output in general. The next asked for it with each of vLLM's
features in turn, and the last five bugs came up while the causes of others were looked up. Crashes,
duplicates and behaviour that was meant are left out. The symptoms are model-labelled.
"""

from scripts.benchmarks.public_bugs.case import Bug

_TRACKER = "https://github.com/vllm-project/vllm"

BUGS = (
    Bug(
        "n-without-replacement",
        f"{_TRACKER}/pull/858",
        "The first tokens of one request's n answers are drawn without replacement.",
    ),
    Bug(
        "gemma3-head-tied",
        f"{_TRACKER}/issues/20549",
        "A Gemma 3 that has a head of its own gets the embedding as its head.",
    ),
    Bug(
        "stale-padding-slots",
        f"{_TRACKER}/pull/36580",
        "A graph's padding rows write to cache slots that an earlier step left behind.",
    ),
    Bug(
        "mla-lse-layout",
        f"{_TRACKER}/issues/26042",
        "MLA merges a prompt's chunks with their log-sum-exps in the wrong layout.",
    ),
    Bug(
        "hybrid-drafts-in-prefill",
        f"{_TRACKER}/pull/30618",
        "A hybrid model's prefill chunk takes in draft tokens.",
        waits_for="Mamba hybrids",
    ),
    Bug(
        "lora-multi-step",
        f"{_TRACKER}/pull/9689",
        "An adapter gives wrong answers when several steps are scheduled at once.",
        waits_for="LoRA",
    ),
    Bug(
        "mrope-under-speculation",
        f"{_TRACKER}/pull/10350",
        "After a picture, Qwen-VL scores drafts without the offset of its positions.",
    ),
    Bug(
        "chunked-attention-in-graphs",
        f"{_TRACKER}/pull/28739",
        "Llama 4's chunked attention runs in full graphs, which it does not support.",
    ),
    Bug(
        "compiled-blank-images",
        f"{_TRACKER}/pull/35917",
        "A compiled vision model ignores the embeddings of its pictures.",
    ),
    Bug(
        "pooling-mode-ignored",
        f"{_TRACKER}/issues/45995",
        "A newer pooling configuration is not read, and another pooling is used.",
        waits_for="embedders",
    ),
    Bug(
        "prompt-logprob-texts",
        f"{_TRACKER}/pull/6223",
        "The texts of prompt logprobs repeat earlier tokens.",
    ),
    Bug(
        "lora-prompt-logprobs",
        f"{_TRACKER}/issues/16668",
        "Prompt logprobs are computed with the wrong adapters.",
        waits_for="LoRA",
    ),
    Bug(
        "logprobs-after-a-chunk",
        f"{_TRACKER}/pull/29216",
        "Under speculation, requests behind an unfinished prefill get others' logprobs.",
    ),
    Bug(
        "async-penalties",
        f"{_TRACKER}/issues/27878",
        "Under async scheduling, penalties do not see the generated tokens.",
    ),
    Bug(
        "async-pooling-race",
        f"{_TRACKER}/pull/31584",
        "Under async scheduling, embeddings are read before they are ready.",
        waits_for="embedders",
    ),
    Bug(
        "sampler-rows-by-type",
        f"{_TRACKER}/issues/1179",
        "Logits are sorted by the kind of sampling, and the parameters are not.",
    ),
    Bug(
        "n-answers-overwritten",
        f"{_TRACKER}/pull/16863",
        "When outputs queue up, one request's n answers overwrite each other.",
    ),
    Bug(
        "grammar-masks-others",
        f"{_TRACKER}/pull/22963",
        "A request without a grammar has all tokens masked beside one that has.",
    ),
    Bug(
        "grammar-lost-drafts",
        f"{_TRACKER}/issues/54437",
        "With drafts, async scheduling and a pipeline, tokens escape the grammar.",
    ),
    Bug(
        "recompute-after-failed-load",
        f"{_TRACKER}/issues/49250",
        "After a connector's load fails, the prompt is recomputed from the wrong place.",
    ),
    Bug(
        "falcon-kv-heads",
        f"{_TRACKER}/pull/1164",
        "The cache of Falcon-40B is laid out for the wrong number of heads.",
    ),
    Bug(
        "bitsandbytes-grouped-queries",
        f"{_TRACKER}/issues/5569",
        "bitsandbytes splits the projections of grouped queries wrongly.",
        waits_for="quantised weights",
    ),
    Bug(
        "quantised-mixtral-qkv",
        f"{_TRACKER}/pull/15552",
        "A quantised Mixtral's attention projections are not loaded properly.",
        waits_for="quantised weights",
    ),
    Bug(
        "negative-router-logits",
        f"{_TRACKER}/pull/37605",
        "A float8 kernel picks the wrong experts if all router logits are negative.",
        waits_for="quantised weights",
    ),
    Bug(
        "nvfp4-routing-method",
        f"{_TRACKER}/pull/43223",
        "An NVFP4 kernel is told to use another routing method than the model's.",
        waits_for="quantised weights",
    ),
    Bug(
        "shared-experts-input",
        f"{_TRACKER}/pull/28942",
        "Shared experts read an input that the routed experts have overwritten.",
    ),
    Bug(
        "glm-rotary-halved",
        f"{_TRACKER}/issues/16904",
        "GLM halves the rotary width of a shared RoPE module once for each layer.",
    ),
    Bug(
        "positions-stop-at-window",
        f"{_TRACKER}/issues/2064",
        "Mistral and Mixtral give nonsense once a request is longer than the window.",
    ),
    Bug(
        "decode-ignores-window",
        f"{_TRACKER}/issues/23969",
        "The xFormers back end does not apply the sliding window in decode.",
    ),
    Bug(
        "chat-double-bos",
        f"{_TRACKER}/pull/16081",
        "`LLM.chat` adds a second BOS to a template that starts with one.",
    ),
    Bug(
        "split-characters",
        f"{_TRACKER}/issues/8627",
        "With Mistral's tokenizer, characters that span tokens come out as U+FFFD.",
    ),
    Bug(
        "stop-token-in-text",
        f"{_TRACKER}/issues/14623",
        "The token that stopped an answer stays in its text.",
    ),
    Bug(
        "ragged-model-length",
        f"{_TRACKER}/issues/10891",
        "With a `max_model_len` of 1,199, a batch's second request goes wrong.",
    ),
    Bug(
        "phimoe-expert-weights",
        f"{_TRACKER}/pull/8293",
        "Phi-3.5-MoE does not load its experts' weights.",
    ),
    Bug(
        "mla-empty-context",
        f"{_TRACKER}/pull/15492",
        "MLA gives NaN for a new prompt that shares a step with a continued one.",
    ),
    Bug(
        "window-on-full-layers",
        f"{_TRACKER}/issues/49795",
        "A window that no layer of VaultGemma uses is applied to all of them.",
    ),
    Bug(
        "graphs-past-128k",
        f"{_TRACKER}/pull/27114",
        "If the model's length is over 131,072, graphs capture the wrong kernel.",
    ),
    Bug(
        "gemma3n-window-everywhere",
        f"{_TRACKER}/pull/21863",
        "Gemma 3n's global layers get the window of its local ones.",
    ),
    Bug(
        "gemma3-layer-types",
        f"{_TRACKER}/pull/21927",
        "A Gemma 3 with `layer_types` and no pattern gets a window in every layer.",
    ),
)

# What could be read of these threads names no cause.
_SKIPPED = {
    "issues": (
        *(29436, 3131, 2788, 13828, 50435, 6760, 1464, 18414, 7845, 5543, 14392),
        *(12199, 14232, 21471, 6285, 9423, 27287, 42781, 20217, 20426, 25262, 15381),
        *(21288, 13133, 19876, 14126, 4547, 17476, 10286, 5693, 4831, 41284, 16832),
    ),
    "pull": (*(47902, 14255, 2318, 18631, 14253, 16795),),
}
SKIPPED = tuple(f"{_TRACKER}/{kind}/{n}" for kind, numbers in _SKIPPED.items() for n in numbers)
