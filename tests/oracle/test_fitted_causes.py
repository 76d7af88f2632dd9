"""Faults that are named by fitting, each with the fitted value in its evidence."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scripts.benchmarks.verdicts import kernels
from tests.oracle.calls import qkv
from vllm_toy import check_attention

CAUSAL = {"is_causal": True}
WINDOW = CAUSAL | {"window": 32}
KEYS = torch.arange(96)
ROWS = KEYS[:, None]
SINKS = torch.linspace(2, 4, 8)
SLOPES = 2 ** (-torch.arange(1, 17) / 2)
IMAGE = (KEYS >= 8) & (KEYS < 24)
WITH_IMAGE = {"attn_mask": (KEYS <= ROWS) | (IMAGE & IMAGE[:, None])}


def tensors(rows, keys, dtype=torch.bfloat16):
    return qkv(dtype, rows, keys, heads=8, size=64)


def at_end(rows, keys):
    return CAUSAL | {"query_offset": keys - rows}


def assert_cause(finding, cause, words):
    """`words` is a pattern."""
    assert (finding.verdict, finding.causes) == ("bug", (cause,)), str(finding)
    assert re.search(f"Cause: .*{words}", str(finding)), str(finding)


def numbers_after(words, finding):
    listed = re.search(rf"{words} \[(.*?)\]", str(finding))[1]
    return [float(number) for number in listed.split(", ")]


@pytest.mark.parametrize(
    ("intended", "seen", "words"),
    [
        (WINDOW, (KEYS <= ROWS) & (KEYS // 32 == ROWS // 32), "chunks of 32"),
        (CAUSAL, (KEYS <= ROWS) & (KEYS // 23 == ROWS // 23), "chunks of 23"),
        (WINDOW, (KEYS <= ROWS) & (KEYS >= (ROWS - 31) // 16 * 16), "block of 16, rounded down"),
        (WINDOW, (KEYS <= ROWS) & (KEYS > ROWS - 45), "the window is 45"),
        (WINDOW, (KEYS <= ROWS + 1) & (KEYS > ROWS - 32), r"last key of each row is off by \+1"),
        (CAUSAL, WITH_IMAGE["attn_mask"], "see ahead to key 23"),
        ({}, (KEYS < 40) | (KEYS >= 56), "keys 40-55 are skipped"),
        ({}, ((KEYS >= 70) & (KEYS < 74)) * math.log(2), "keys 70-73 are counted twice"),
    ],
)
def test_wrong_keys_by_a_rule(intended, seen, words):
    call = tensors(96, 96)
    finding = check_attention(*call, kernels.tiled(*call, attn_mask=seen), **intended)
    assert_cause(finding, "wrong_keys", words)


@settings(max_examples=10)
@example(16, 2, torch.bfloat16)
@example(63, 13, torch.bfloat16)
@given(st.integers(1, 90), st.integers(2, 100), st.sampled_from([torch.bfloat16, torch.float32]))
def test_any_run_that_a_decode_row_saw_is_found_exactly(first, length, dtype):
    call = tensors(1, 200, dtype)
    keys = torch.arange(200)
    output = kernels.tiled(*call, attn_mask=(keys >= first) & (keys < first + length))
    finding = check_attention(*call, output, **at_end(1, 200))
    assert_cause(finding, "wrong_keys", f"sees keys {first}-{first + length - 1}, not keys 0-199")


def test_a_window_that_one_row_ignores_is_named_beside_its_run_of_keys():
    call = tensors(96, 96)
    output = kernels.tiled(*call, **WINDOW)
    output[:, :, 70] = kernels.tiled(*call, **CAUSAL)[:, :, 70]
    finding = check_attention(*call, output, **WINDOW)
    assert finding.causes == ("window_dropped", "wrong_keys")
    assert "row 70 sees keys 0-70, not keys 39-70" in finding.evidence[1]


def test_rows_that_follow_no_rule_are_fitted_one_by_one():
    call = tensors(12, 96)
    first = torch.randint(0, 40, (12, 1))
    output = kernels.tiled(*call, attn_mask=(first <= KEYS) & (first + 30 > KEYS))
    finding = check_attention(*call, output)
    row = finding.worst.row
    words = f"row {row} sees keys {int(first[row])}-{int(first[row]) + 29}, not keys 0-95, and"
    assert_cause(finding, "wrong_keys", words)


@pytest.mark.parametrize(("rows", "count"), [(96, 1), (1, 1), (1, 7)])
def test_slots_too_many_that_hold_zeros(rows, count):
    q, k, v = tensors(rows, 96)
    spec = at_end(rows, 96) | {"window": 32 if rows > 1 else 8}
    mask = F.pad(kernels.dense_bias(rows, 96, spec), (0, count))
    padded = [F.pad(x, (0, 0, 0, count)) for x in (k, v)]
    finding = check_attention(q, k, v, kernels.tiled(q, *padded, attn_mask=mask), **spec)
    assert_cause(finding, "wrong_keys", f"{count} slots? too many")


def test_image_tokens_that_should_see_each_other():
    call = tensors(96, 96)
    finding = check_attention(*call, kernels.tiled(*call, **CAUSAL), **WITH_IMAGE)
    assert "causal_spurious" in finding.causes[:2]


@pytest.mark.parametrize(
    ("computed", "words"),
    [(SINKS + math.log(2), "counted twice"), (SINKS * 1.5, "multiplied by 1.5")],
)
def test_sinks(computed, words):
    call = tensors(4, 40)
    spec = at_end(4, 40)
    output = kernels.tiled(*call, sinks=computed, **spec)
    assert_cause(check_attention(*call, output, sinks=SINKS, **spec), "sinks_wrong", words)


def test_the_sinks_of_other_heads():
    call = tensors(4, 40)
    finding = check_attention(*call, kernels.tiled(*call, sinks=SINKS.flip(0)), sinks=SINKS)
    assert finding.causes == ("sinks_wrong",)
    assert numbers_after("heads 0-7 are", finding) == pytest.approx(SINKS.flip(0), abs=0.05)


@pytest.mark.parametrize("computed", [SLOPES[:8], SLOPES[8:].flip(0), -SLOPES[8:]])
def test_alibi_slopes(computed):
    call = tensors(32, 96)
    spec = at_end(32, 96)
    output = kernels.tiled(*call, alibi_slopes=computed, **spec)
    finding = check_attention(*call, output, alibi_slopes=SLOPES[8:], **spec)
    assert finding.causes == ("alibi_wrong",)
    assert numbers_after("heads 0-7 are", finding) == pytest.approx(computed, rel=0.02)


@pytest.mark.parametrize(
    ("part_of", "log_weights", "words"),
    [
        (lambda j: j >= 128, lambda lse: lse / math.log(2), r"0-127 and keys 128-139 .*1\.44 "),
        (lambda j: j // 35, torch.zeros_like, "runs of 35 keys .* plain mean"),
        (lambda j: j >= 50, lambda lse: lse.roll(3, 2), "0-49 and keys 50-139 .* wrong weights"),
    ],
)
def test_partial_results_merged_wrongly(part_of, log_weights, words):
    q, k, v = tensors(12, 140)
    spec = at_end(12, 140)
    parts = part_of(torch.arange(140))
    masks = [parts == part for part in parts.unique()]
    logits = kernels.Inputs.of(q, k, v, spec).logits(torch.float32)
    log_sums = torch.stack([logits[..., mask].logsumexp(-1) for mask in masks])
    outputs = torch.stack([kernels.exact(q, k, v, attn_mask=mask, **spec) for mask in masks])
    merged = (log_weights(log_sums).softmax(0)[..., None] * outputs).sum(0).bfloat16()
    assert_cause(check_attention(q, k, v, merged, **spec), "split_merge", words)


@pytest.mark.parametrize(
    ("k_used", "v_used", "words"),
    [
        (1, 1, "ignored, so K is scaled by 1 and V by 1, not by 0.25 and 0.5"),
        (0.0625, 0.25, r"K is scaled by 0\.062\d and V by 0\.25,"),
        (torch.linspace(0.1, 0.8, 8)[:, None, None], 0.5, r"K is scaled by \[0\.(1|099\d?), 0\.2"),
    ],
)
def test_float8_scales(k_used, v_used, words):
    q, k, v = tensors(1, 300)
    k = (k / 0.25).to(torch.float8_e4m3fn)
    v = (v / 0.5).to(torch.float8_e4m3fn)
    output = kernels.exact(q, k.float() * k_used, v.float() * v_used).bfloat16()
    assert_cause(check_attention(q, k, v, output, k_scale=0.25, v_scale=0.5), "kv_scale", words)


def test_a_scale_that_leaves_only_the_first_key_is_not_put_down_to_the_triangle_alone():
    q, k, v = tensors(1, 40)
    k[:, :, 0] = q[:, :, 0] * 0.75
    finding = check_attention(q, k, v, kernels.tiled(q, k, v, scale=1.0), **at_end(1, 40))
    assert set(finding.causes[:2]) == {"causal_misaligned", "scale"}
    assert "Possible cause" in finding.evidence[0]
    assert "with the same output" in finding.evidence[1]
    assert "Cause" not in str(finding)


def test_a_scale_that_leaves_one_key_in_one_row_is_listed_beside_that_key():
    q, k, v = tensors(40, 40)
    k[:, :, 7] = q[:, :, 30] * 0.75
    output = kernels.tiled(q, k, v)
    output[:, :, 30] = kernels.tiled(q, k, v, scale=1.0)[:, :, 30]
    finding = check_attention(q, k, v, output)
    assert finding.causes[:2] == ("wrong_keys", "scale")
    assert "Cause" not in str(finding)


def test_a_merge_that_doubles_a_run_of_keys_is_listed_beside_that_run():
    q, k, v = qkv(rows=1, keys=90, heads=1, size=64)
    logits = kernels.Inputs.of(q, k, v, {}).logits(torch.float64)
    # At these odds, reading a base-2 log-sum-exp as natural gives the second part twice its weight.
    log_odds = math.log(2) / (1 / math.log(2) - 1)
    bias = torch.zeros(90)
    bias[89:] = log_odds - logits[..., 89:].logsumexp(-1) + logits[..., :89].logsumexp(-1)
    output = kernels.tiled(q, k, v, attn_mask=bias + math.log(2) * (torch.arange(90) >= 89))
    finding = check_attention(q, k, v, output, attn_mask=bias)
    assert set(finding.causes) == {"wrong_keys", "split_merge"}
    assert "Cause" not in str(finding)


def test_a_cause_that_leaves_other_heads_wrong_is_not_firm():
    call = tensors(32, 32)
    output = kernels.tiled(*call, **CAUSAL)
    output[:, 0] = kernels.tiled(*call)[:, 0]
    assert "Cause in head 0" in str(check_attention(*call, output, **CAUSAL))
    output[:, 5] += 0.02 * torch.randn(32, 64)
    finding = check_attention(*call, output, **CAUSAL)
    assert finding.causes == ("causal_dropped",)
    assert "Likely cause in head 0" in str(finding)


def test_one_percent_of_scale_shows_in_one_decode_row_of_a_coarse_kernel():
    call = qkv(rows=1, keys=200, heads=4, size=64, gain=1.5)
    finding = check_attention(*call, kernels.eager(*call, scale=0.1265))
    assert (finding.verdict, finding.causes[0]) == ("bug", "scale")


@settings(max_examples=25)
@given(st.integers(0, 2**31))
def test_a_rounded_log_sum_is_not_taken_for_a_fault_that_rescales_rows(seed):
    torch.manual_seed(seed)
    q, k, v = qkv(rows=1, keys=60, heads=2, size=64, gain=1.7)
    # Like a trained model's first token, it draws attention and has next to no value.
    k[:, :, 0] = q[:, :, 0] * 0.15
    v[:, :, 0] = 0
    spec = at_end(1, 60) | {"window": 59, "sinks": torch.tensor([2.0, 3.0])}
    finding = check_attention(q, k, v, kernels.two_pass(q, k, v, **spec), **spec)
    assert finding.verdict != "bug", str(finding)


@pytest.mark.parametrize(
    ("intended", "seen", "cause", "words"),
    [
        ((8, 4), (9, 4), "window_off_by_one", r"\(9, 4\), not \(8, 4\)"),
        ((8, 8), (8, 7), "window_off_by_one", r"\(8, 7\), not \(8, 8\)"),
        ((8, 0), (7, 0), "window_off_by_one", r"\(7, 0\), not \(8, 0\)"),
        ((8, -1), (9, 99), "window_off_by_one", r"\(9, -1\), not \(8, -1\)"),
        ((-1, 4), (99, 99), "window_dropped", r"\(-1, 4\) is ignored"),
    ],
)
def test_window_pairs(intended, seen, cause, words):
    call = qkv(rows=96)
    output = kernels.tiled(*call, attn_mask=(ROWS - seen[0] <= KEYS) & (ROWS + seen[1] >= KEYS))
    assert_cause(check_attention(*call, output, window=intended), cause, words)


def test_flex_functions_that_are_ignored():
    call = qkv()
    output = kernels.tiled(*call)
    finding = check_attention(*call, output, mask_mod=lambda b, h, i, j: (i + j) % 3 > 0)
    assert_cause(finding, "mask_dropped", "mask_mod is ignored")
    finding = check_attention(*call, output, score_mod=lambda s, b, h, i, j: s + j % 3)
    assert_cause(finding, "score_mod_dropped", "score_mod is ignored")


class Paged:
    """Three sequences with two queries each, in a cache of 24 blocks of 16."""

    lengths = (70, 37, 100)

    def __init__(self):
        self.query = torch.randn(3, 2, 4, 64).bfloat16()
        self.key, self.value = torch.randn(2, 24, 16, 2, 64).bfloat16()
        self.table = torch.tensor(random.Random(0).sample(range(24), 21)).view(3, 7)

    def check(self, table=None, lengths=lengths, **spec):
        """The kernel is given `table` and `lengths` instead."""
        table = self.table if table is None else table
        outputs = []
        for query, blocks, length in zip(self.query, table, lengths, strict=True):
            read = [x[blocks].flatten(0, 1)[:length] for x in (self.key, self.value)]
            call = [x.transpose(0, 1)[None] for x in (query, *read)]
            outputs.append(kernels.tiled(*call, **at_end(2, length), **spec).transpose(1, 2))
        paged = {"block_table": self.table, "cache_seqlens": self.lengths, **CAUSAL, **spec}
        return check_attention(self.query, self.key, self.value, torch.cat(outputs), **paged)


@pytest.mark.parametrize("spec", [{}, {"window": 60}])
@pytest.mark.parametrize("entries", [[2], [6], [3, 5]])
def test_wrong_blocks_are_named(entries, spec):
    paged = Paged()
    table = paged.table.clone()
    table[2, entries] = table[0, : len(entries)]
    finding = paged.check(table, **spec)
    for entry in entries:
        words = (
            f"block {table[2, entry]}, not block {paged.table[2, entry]}, for keys {16 * entry}-"
        )
        assert_cause(finding, "wrong_keys", f"sequence 2 reads .*{words}")


def test_the_blocks_of_another_sequence():
    paged = Paged()
    finding = paged.check(paged.table[[0, 0, 2]])
    assert_cause(finding, "wrong_keys", "sequence 1 reads the row of the block table of sequence 0")


@pytest.mark.parametrize("length", [36, 38, 48, 20, 70])
def test_a_wrong_length_is_named(length):
    finding = Paged().check(lengths=(70, length, 100))
    assert finding.causes[0] == "wrong_keys"
    assert f"the length of sequence 1 is {length}, not 37" in str(finding)


def test_nan_past_the_length():
    paged = Paged()
    paged.value[paged.table[1, 2], 5:] = torch.nan
    assert paged.check().verdict == "rounding"
    output = torch.full_like(paged.query, torch.nan)[1:2]
    spec = {"block_table": paged.table[1:2], "cache_seqlens": [37]}
    finding = check_attention(paged.query[1:2], paged.key, paged.value, output, **spec)
    assert finding.causes == ("non_finite",)
    assert f"block {paged.table[1, 2]} past the length of 37" in str(finding)


@pytest.mark.parametrize(
    ("first", "end", "offset", "cause", "words"),
    [
        (30, 80, 0, "causal_misaligned", "top-left"),
        (27, 80, 49, "wrong_keys", "sequence 1 reads the packed keys 27-79, not 30-79"),
        (0, 80, 76, "mask_dropped", "sequence 1 reads the packed keys 0-79, not 30-79"),
        (30, 86, 52, "wrong_keys", "the length of sequence 1 is 56, not 50"),
    ],
)
def test_packed_sequences(first, end, offset, cause, words):
    q, k, v = qkv(rows=12, keys=100, size=64)
    reads = [(0, 30, 26), (first, end, offset), (80, 100, 16)]
    outputs = [
        kernels.tiled(rows, k[:, :, a:b], v[:, :, a:b], query_offset=position, **CAUSAL)
        for rows, (a, b, position) in zip(q.split(4, dim=2), reads, strict=True)
    ]
    packed = [x[0].transpose(0, 1) for x in (q, k, v, torch.cat(outputs, dim=2))]
    offsets = {"cu_seqlens_q": [0, 4, 8, 12], "cu_seqlens_k": [0, 30, 80, 100]}
    finding = check_attention(*packed, **offsets, **CAUSAL)
    assert finding.causes[0] == cause
    assert re.search(f"[Cc]ause: .*{words}", str(finding)), str(finding)
    assert "sequence 1 " in str(finding)
