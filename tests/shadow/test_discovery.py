"""Decoder layers that cannot be checked are listed with the reason."""

import pkgutil
from types import SimpleNamespace

import pytest
import torch

from tests.support import checkpoints
from tests.support.modules import vllm_context
from tests.support.shadows import recorder
from tests.support.traces import toy
from vllm_toy.integration.attention import remember_arguments
from vllm_toy.integration.caches import PagedCache
from vllm_toy.integration.requests import Requests
from vllm_toy.integration.runners import PackedRunner, runner_for
from vllm_toy.shadow.discovery import Discovery


@pytest.fixture
def config():
    from vllm.config import ModelConfig

    with vllm_context() as config:
        config.model_config = ModelConfig(checkpoints.GPT2, dtype="bfloat16")
        yield config


def discovered(model, config, runner):
    return Discovery.of(model, config, runner, config.model_config.hf_text_config)


def plain_attention(prefix="attn"):
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.flex_attention import FlexAttentionBackend

    remember_arguments()
    return Attention(4, 32, 0.2, prefix=prefix, attn_backend=FlexAttentionBackend)


def test_an_unknown_runner_is_listed_as_unchecked(config, tmp_path):
    runner = runner_for(SimpleNamespace(kv_cache_config=None), Requests(parity=False))
    discovery = discovered(torch.nn.ModuleDict({"attn": plain_attention()}), config, runner)
    recorder(tmp_path, discovery.layers)
    code, out, _ = toy("report", tmp_path)
    assert code == 3
    assert "metadata layout is unknown" in out


def test_other_kinds_of_mla_and_state_space_layers_are_listed_with_the_reason(config):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    class Sparse(MLAAttention):
        pass

    for name, kind in (("mla", Sparse), ("mixer", MambaMixer2)):
        layer = object.__new__(kind)  # Their kernels need a GPU.
        torch.nn.Module.__init__(layer)
        config.compilation_config.static_forward_context[name] = layer
    mla, mixer = discovered(torch.nn.Module(), config, None).layers
    assert "Sparse is a model's own kind of MLA" in mla.unchecked
    assert "state-space" in mixer.unchecked


def test_a_draft_models_layers_are_listed_beside_the_targets(config):
    config.speculative_config = SimpleNamespace()
    config.scheduler_config.async_scheduling = False
    model = torch.nn.ModuleDict({"attn": plain_attention()})
    plain_attention(prefix="draft.attn")
    model_runner = SimpleNamespace(kv_cache_config=SimpleNamespace(kv_cache_groups=[]))
    target, draft = discovered(model, config, PackedRunner(model_runner, Requests(False))).layers
    assert target.unchecked is None
    assert "draft model" in draft.unchecked


def test_linear_attention_is_listed_beside_the_layers_that_can_be_checked(config):
    from vllm.model_executor.models.qwen3_next import QwenGatedDeltaNetAttention

    linear = object.__new__(QwenGatedDeltaNetAttention)
    torch.nn.Module.__init__(linear)
    config.compilation_config.static_forward_context["linear"] = linear
    model = torch.nn.ModuleDict({"linear": linear, "attn": plain_attention()})
    model_runner = SimpleNamespace(kv_cache_config=SimpleNamespace(kv_cache_groups=[]))
    first, second = discovered(model, config, PackedRunner(model_runner, Requests(False))).layers
    assert "linear attention" in first.unchecked
    assert second.unchecked is None


def test_a_model_that_calls_itself_not_causal_is_unchecked(config):
    config.model_config.hf_text_config.is_causal = False
    (layer,) = discovered(torch.nn.ModuleDict({"attn": plain_attention()}), config, None).layers
    assert "not causal" in layer.unchecked


def test_a_layer_with_a_flex_mask_of_its_own_is_unchecked(config):
    attention = plain_attention()
    attention.logical_mask_mod = lambda batch, head, query, key: key % 2 == 0
    (layer,) = discovered(torch.nn.ModuleDict({"attn": attention}), config, None).layers
    assert "mask of its own" in layer.unchecked


@pytest.mark.filterwarnings("ignore:cutlass:DeprecationWarning")
@pytest.mark.parametrize(
    "impl",
    [
        "flash_attn.FlashAttentionImpl",
        "flashinfer.FlashInferImpl",
        "flex_attention.FlexAttentionImpl",
        "triton_attn.TritonAttentionImpl",
    ],
)
def test_the_caches_of_vllms_gpu_back_ends_are_read(config, impl):
    kind = pkgutil.resolve_name(f"vllm.v1.attention.backends.{impl}")
    model_runner = SimpleNamespace(kv_cache_config=SimpleNamespace(kv_cache_groups=[]))
    runner = PackedRunner(model_runner, Requests(parity=False))
    assert runner.cache_layout(SimpleNamespace(impl=object.__new__(kind))) is PagedCache
