"""MLA's check, against kernels of both forms that round as a device does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.decoder.latent import LatentJob
from vllm_toy.trace.schema import Layer

# DeepSeek V3's sizes.
RANK = 512
PLAIN = 128
ROTARY = 64
VALUE = 128
HEADS = 2
SCALE = (PLAIN + ROTARY) ** -0.5


class Inputs:
    def __init__(self, seed, dtype, num_rows, num_keys, offset):
        """`offset` is the size of a part that all latents share, and no projection reads."""
        random = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(*shape, generator=random)

        unread = normal(RANK).sign()
        weights = normal(HEADS, PLAIN + VALUE, RANK) * RANK**-0.5
        weights -= (weights @ unread)[..., None] * unread / RANK
        self.weights = weights.to(dtype)
        self.latent = (normal(num_keys, RANK) + offset * unread).to(dtype)
        self.rotary = normal(num_keys, ROTARY).to(dtype)
        self.query = (3 * normal(num_rows, HEADS, PLAIN + ROTARY)).to(dtype)

    def product(self, equation, *operands):
        """Summed in float32, and rounded."""
        return torch.einsum(equation, *(x.float() for x in operands)).to(self.query.dtype)

    def softmax(self, logits, scale):
        """`logits` are `[rows, heads, keys]`, without the rotary part."""
        logits = logits + self.query[..., PLAIN:].float() @ self.rotary.float().T
        keys = torch.arange(len(self.latent))
        is_ahead = keys > keys[-len(logits) :, None, None]
        return (logits * scale).masked_fill(is_ahead, -torch.inf).softmax(-1).to(self.query.dtype)

    def expanded(self, scale=SCALE):
        key, value = self.product("sc,hdc->shd", self.latent, self.weights).split(PLAIN, dim=-1)
        logits = torch.einsum("lhd,shd->lhs", self.query[..., :PLAIN].float(), key.float())
        return self.product("lhs,shd->lhd", self.softmax(logits, scale), value)

    def absorbed(self, scale=SCALE):
        query = self.product("lhd,hdc->lhc", self.query[..., :PLAIN], self.weights[:, :PLAIN])
        weights = self.softmax(query.float() @ self.latent.float().T, scale)
        mean = self.product("lhs,sc->lhc", weights, self.latent)
        return self.product("lhc,hdc->lhd", mean, self.weights[:, PLAIN:])

    def finding(self, output):
        start = len(self.latent) - len(self.query)
        job = LatentJob(
            layer=Layer("layer", "decoder", 0, HEADS),
            phase="decode",
            numbering=Numbering(row=start),
            tensors={"query": self.query, "output": output},
            spec=AttentionSpec(layout="NHD", is_causal=True, scale=SCALE, query_offset=start),
            rope=[],
            request="request",
            history="own",
            keys=[self.latent[:, None]],
            values=[self.rotary[:, None]],
            history_bytes=0,
            num_cached=start,
            up_projection=self.weights,
        )
        (checked,) = job.run()
        return checked.record.finding


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    sizes=st.sampled_from([(1, 1), (1, 200), (8, 8), (8, 100)]),
    offset=st.sampled_from([0, 3, 20]),
    form=st.sampled_from(["expanded", "absorbed"]),
)
def test_a_sound_kernel_of_either_form_passes(seed, dtype, sizes, offset, form):
    inputs = Inputs(seed, dtype, *sizes, offset)
    assert inputs.finding(getattr(inputs, form)()).verdict == "rounding"


@pytest.mark.parametrize("form", ["expanded", "absorbed"])
@pytest.mark.parametrize(("num_rows", "error"), [(1, 1.1), (8, 1.02)])
def test_a_wrong_scale_is_named(form, num_rows, error):
    inputs = Inputs(0, torch.bfloat16, num_rows, 100, offset=0)
    finding = inputs.finding(getattr(inputs, form)(error * SCALE))
    assert (finding.verdict, finding.causes[0]) == ("bug", "scale")
