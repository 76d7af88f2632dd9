"""Experts, MLA, linear attention and other families on the host, against transformers."""

import pytest
import transformers as tf

from tests.engine.compare import assert_greedy_like_transformers, greedy
from tests.support.checkpoints import DECODERS, TEXT, write_decoder
from tests.support.engines import offline
from tests.support.in_process import in_process
from tests.support.inputs import random_tokens

# More requests than slots, and more tokens than a step takes: steps mix chunks with decodes.
CRAMPED = {"max_model_len": 384, "max_num_seqs": 3, "max_num_batched_tokens": 100}
PROMPTS = [{"prompt_token_ids": random_tokens(n, n)} for n in (23, 300, 70, 1, 2, 129)]


def assert_served_right(llm, model, caches_prefixes=True):
    assert_greedy_like_transformers(model, llm.generate(PROMPTS, greedy(12, prompt_logprobs=2)))
    again = llm.generate(PROMPTS, greedy(12))
    assert_greedy_like_transformers(model, again)
    assert any(output.num_cached_tokens for output in again) == caches_prefixes


@pytest.mark.thorough
@pytest.mark.parametrize("family", DECODERS)
def test_each_family(checkpoint, family):
    with in_process(checkpoint(family), **CRAMPED) as llm:
        assert_served_right(llm, checkpoint(family))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "q_lora_rank": None}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_next", {"linear_value_head_dim": 16, "linear_conv_kernel_dim": 3}),
    ],
)
def test_other_settings_without_prefix_caching(tmp_path, family, overrides):
    write_decoder(tmp_path, family, seed=1, **overrides)
    with in_process(tmp_path, enable_prefix_caching=False, **CRAMPED) as llm:
        assert_served_right(llm, tmp_path, caches_prefixes=False)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
        ("qwen3_moe", {"enable_expert_parallel": True}),
    ],
)
def test_two_ranks(checkpoint, family, options):
    with offline(checkpoint(family), tensor_parallel_size=2, **CRAMPED, **options) as llm:
        assert_served_right(llm, checkpoint(family))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("mamba2", "state-space layers"),
        ("deepseek_v32", "sparse attention"),
        ("gpt_oss", "experts with the activation swigluoai"),
    ],
)
def test_what_does_not_run_is_refused_by_name(tmp_path, model_type, named):
    sizes = TEXT if model_type == "gpt_oss" else {}
    config = tf.AutoConfig.for_model(model_type, **sizes)
    config.architectures = [tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(tmp_path)
    engine = in_process(tmp_path, load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16")
    with pytest.raises(Exception, match=f"host platform does not support .*{named}"), engine:
        pass
