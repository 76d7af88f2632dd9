"""FlexAttention's arguments, against torch's own FlexAttention."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

from tests.oracle.calls import qkv
from vllm_toy import check_attention, reference_attention
from vllm_toy.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

DOCUMENTS = torch.tensor([[0] * 15 + [1] * 25, [0] * 31 + [1] * 9])
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


def causal(b, h, q, k):
    return q >= k


def same_document(b, h, q, k):
    return DOCUMENTS[b][q] == DOCUMENTS[b][k]


def window_by_head(b, h, q, k):
    return (q - k).abs() <= 2 + 3 * h


def alibi(score, b, h, q, k):
    return score + SLOPES[h] * (k - q)


def capped_and_causal(score, b, h, q, k):
    return torch.where(q >= k, 3 * torch.tanh(score / 3), -torch.inf)


def sharpened(score, b, h, q, k):
    return score * 30


def inputs(dtype=torch.float32):
    entries = [qkv(dtype, rows=40, kv_heads=2, gain=1.5) for _ in range(2)]
    return [torch.cat(pair) for pair in zip(*entries, strict=True)]


def flex(tensors, mask_mod=None, score_mod=None):
    """Output and log-sum-exp. Uncompiled, some versions round the logits unless given float32."""
    mask = mask_mod and create_block_mask(mask_mod, 2, 4, 40, 40, "cpu", BLOCK_SIZE=8)
    wide = [x.float() for x in tensors]
    output, aux = flex_attention(
        *wide, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return output.to(tensors[0].dtype), aux.lse


@pytest.mark.parametrize(
    ("dtype", "mask_mod", "score_mod"),
    [
        (torch.bfloat16, and_masks(causal, same_document), alibi),
        (torch.float16, window_by_head, capped_and_causal),
        (torch.float32, None, sharpened),
    ],
)
def test_flex_attention_is_within_rounding(dtype, mask_mod, score_mod):
    tensors = inputs(dtype)
    output, lse = flex(tensors, mask_mod, score_mod)
    finding = check_attention(*tensors, output, mask_mod=mask_mod, score_mod=score_mod, lse=lse)
    assert (finding.verdict, finding.rows, finding.not_exercised) == ("rounding", 320, ())
    assert check_attention(*tensors, output, mask_mod=mask_mod).verdict == "bug"
    if mask_mod:
        block_mask = create_block_mask(mask_mod, 2, 4, 40, 40, "cpu", BLOCK_SIZE=8)
        again = check_attention(*tensors, output, mask_mod=block_mask, score_mod=score_mod, lse=lse)
        assert again == finding
        assert check_attention(*tensors, output, score_mod=score_mod).verdict == "bug"


def test_functions_that_the_kernel_was_not_given_are_named():
    tensors = inputs(torch.bfloat16)
    output, _ = flex(tensors)
    finding = check_attention(*tensors, output, mask_mod=same_document)
    assert finding.causes[0] == "mask_dropped"
    assert "mask_mod" in str(finding)
    assert check_attention(*tensors, output, score_mod=alibi).causes[0] == "score_mod_dropped"


def test_functions_that_change_nothing_are_not_exercised():
    tensors = inputs()
    spec = {"mask_mod": lambda b, h, q, k: q - k < 512, "score_mod": lambda s, b, h, q, k: s + b}
    output = reference_attention(*tensors).float()
    assert check_attention(*tensors, output, **spec).not_exercised == ("mask_mod", "score_mod")


def test_functions_combine_with_other_keywords():
    tensors = inputs()
    bias = torch.randn(40, 40)
    ahead = torch.arange(40) - torch.arange(40)[:, None]
    whole = (bias + SLOPES[:, None, None] * ahead).masked_fill(ahead > 0, -torch.inf)
    shared = {"softcap": 4.0, "window": 9}
    torch.testing.assert_close(
        reference_attention(*tensors, mask_mod=causal, score_mod=alibi, attn_mask=bias, **shared),
        reference_attention(*tensors, attn_mask=whole, **shared),
        atol=1e-6,
        rtol=0,
    )


def test_a_block_mask_hides_the_blocks_that_it_does_not_list():
    tensors = inputs()
    counts = torch.ones(1, 1, 5, dtype=torch.int32)
    own_first = (torch.arange(5)[:, None] + torch.arange(5)).remainder(5).int()[None, None]
    diagonal = BlockMask.from_kv_blocks(counts, own_first, BLOCK_SIZE=8)
    expected = reference_attention(*tensors, seq_lens=[8] * 5)
    torch.testing.assert_close(reference_attention(*tensors, mask_mod=diagonal), expected)


def test_a_long_mask_is_evaluated_in_parts():
    calls = []

    def own_key(b, h, q, k):
        calls.append(None)
        return q == k

    q, k, v = qkv(rows=32768, heads=1, size=8)
    finding = check_attention(q, k, v, v, mask_mod=own_key, max_rows=1024)
    assert (finding.verdict, finding.rows) == ("rounding", 1024)
    assert len(calls) >= 1024 * 32768 / 2**22


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"mask_mod": torch.ones(40, 40)}, "must be a function of"),
        ({"mask_mod": alibi}, "mask_mod raised TypeError"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "must return one boolean"),
        ({"score_mod": lambda s, b, h, q, k: s > 0}, "must return one number"),
        ({"mask_mod": create_block_mask(causal, 1, 1, 40, 32, "cpu")}, "does not fit"),
    ],
)
def test_bad_functions_get_one_line(spec, words):
    tensors = inputs()
    with pytest.raises(InputError, match=words) as error:
        check_attention(*tensors, tensors[0], **spec)
    assert "\n" not in str(error.value)
