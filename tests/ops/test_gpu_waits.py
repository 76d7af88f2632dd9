"""On a GPU, the serving thread only queues work. These need torch and Triton, and no vLLM."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from vllm_toy.integration.caches import PagedCache
from vllm_toy.integration.copies import fence
from vllm_toy.integration.towers.pixtral import Geometry
from vllm_toy.models.layers import PackedAttention, PixtralAttention, PixtralBlock
from vllm_toy.models.pixtral_tower import PixtralReplacement

pytestmark = pytest.mark.cuda

WIDTH, HEADS, PATCH = 256, 4, 4
_SPIN_CYCLES = 4 * 10**9


@contextlib.contextmanager
def never_waiting():
    """Keeps the GPU busy meanwhile. Whatever waits for it returns only once it is free."""
    torch.cuda.synchronize()
    torch.cuda._sleep(_SPIN_CYCLES)
    free = torch.cuda.Event()
    free.record()
    yield
    assert not free.query(), "The host waited for the GPU."


class Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


def small_tower():
    attention = PixtralAttention()
    attention.qkv_proj = Linear(WIDTH, 3 * WIDTH)
    attention.o_proj = Linear(WIDTH, WIDTH)
    attention.n_heads = HEADS
    attention.head_dim = WIDTH // HEADS
    attention.attn = PackedAttention()
    attention.interleaved = True
    block = PixtralBlock()
    block.attention = attention
    block.attention_norm = block.ffn_norm = nn.RMSNorm(WIDTH)
    block.feed_forward = nn.Linear(WIDTH, WIDTH)
    tower = PixtralReplacement()
    tower.patch_conv = nn.Conv2d(3, WIDTH, PATCH, PATCH, bias=False)
    tower.ln_pre = nn.RMSNorm(WIDTH)
    tower.transformer = nn.ModuleDict({"layers": nn.ModuleList([block])})
    tower.geometry = Geometry(PATCH, 128, WIDTH // HEADS, 1e4, interleaved=True)
    return tower


def test_reading_a_value_counts_as_waiting():
    with pytest.raises(AssertionError, match="waited"), never_waiting():
        torch.ones(1, device="cuda").item()


@torch.inference_mode()
def test_the_tower_gives_the_cpus_features_without_waiting():
    tower = small_tower()
    images = [torch.randn(3, rows * PATCH, 110 * PATCH) for rows in (110, 7, 64)]
    expected = torch.cat(tower.encode(images))
    tower.to("cuda", torch.bfloat16)
    tower.encode(images[::-1])  # Loads the kernels, and leaves other offsets cached.
    with never_waiting():
        features = tower.encode(images)
    error = torch.cat(features).cpu() - expected
    assert error.norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("float8", [None, "float8_e4m3fn"])
def test_a_long_history_is_read_from_the_cache_without_waiting(float8):
    values = torch.randn(2**14, 2, 16, 64, device="cuda").to(torch.float8_e4m3fn)
    storage = values.view(torch.uint8) if float8 else values.bfloat16()
    scales = torch.tensor([1.0, 4.0], device="cuda")
    layer = SimpleNamespace(head_size=32, num_kv_heads=2, _k_scale=scales, _v_scale=scales)
    cache = PagedCache(layer, torch.bfloat16, float8)
    slots = torch.randperm(2**18)
    cache.read(storage, slots, slice(1, 2))  # Loads the kernels.
    with never_waiting():
        key, value = cache.read(storage, slots, slice(1, 2))
        wait_for_copies = fence(storage.device)
    wait_for_copies()
    expected = values.bfloat16().cpu()[:, 1].flatten(0, 1)[slots] * (4 if float8 else 1)
    assert torch.equal(torch.cat([key, value], dim=-1)[:, 0], expected)
