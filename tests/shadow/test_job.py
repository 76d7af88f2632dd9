"""Decoder checks without an engine: a float8 cache, and features that no row exercised."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_toy.integration.caches import KV, Float8Scales
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Numbering
from vllm_toy.shadow.decoder.cache import CacheEvidence, CacheView, QuantisedCache
from vllm_toy.shadow.decoder.job import DecoderJob
from vllm_toy.trace.case_files import load_case, to_bytes
from vllm_toy.trace.schema import Layer

NUM_KEYS = 100
SCALE = 32**-0.5
FLOAT8 = torch.float8_e4m3fn
QUANTISED = ("precision_loss", ("kv_quantised",))


def inputs(num_rows=1, gain=3**0.5):
    query = gain * torch.randn(num_rows, 4, 32)
    history = KV(gain * torch.randn(NUM_KEYS, 2, 32), torch.randn(NUM_KEYS, 2, 32))
    return query.bfloat16(), KV(*(x.bfloat16() for x in history))


def attend(query, history, scale=SCALE, window=NUM_KEYS, softcap=None, weights_in=torch.float32):
    key, value = (x.float().repeat_interleave(2, dim=1) for x in history)
    logits = torch.einsum("lhd,shd->hls", query.float(), key) * scale
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    distance = torch.arange(NUM_KEYS)[-len(query) :, None] - torch.arange(NUM_KEYS)
    logits = logits.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    weights = (logits - logits.amax(-1, keepdim=True)).exp() * 256
    rounded = weights.to(weights_in).float() / weights.sum(-1, keepdim=True)
    return torch.einsum("hls,shd->lhd", rounded, value).bfloat16()


def stored(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FLOAT8).float() * scale


def scales(key=1.0, value=1.0, query=None):
    by_head = torch.tensor([[1.0], [1.5]])
    by_query = None if query is None else query * by_head.repeat_interleave(2, dim=0)
    return Float8Scales(key * by_head, value * by_head, by_query)


def cached(history, given):
    return KV(stored(history.key, given.key), stored(history.value, given.value))


def run(query, history, output, given=None, held=None, images=None, **fields):
    start = NUM_KEYS - len(query)
    spec = AttentionSpec(
        layout="NHD",
        is_causal=True,
        scale=SCALE,
        query_offset=start,
        kv_heads=torch.tensor([0, 0, 1, 1]),
    )
    job = DecoderJob(
        layer=Layer("layer", "decoder", 0, 4),
        phase="decode" if len(query) == 1 else "prefill",
        numbering=Numbering(row=start),
        tensors={"query": query.bfloat16(), "output": output},
        spec=dataclasses.replace(spec, cache_dtype=given and "float8_e4m3fn", **fields),
        rope=[],
        request="request",
        history="own",
        keys=[history.key],
        values=[history.value],
        history_bytes=0,
        num_cached=start,
        images=images,
        quantised=given and QuantisedCache("float8_e4m3fn", given),
    )
    if given is not None:
        read = KV(*(x.bfloat16() for x in held or cached(history, given)))
        job.cache = CacheEvidence(views=[CacheView(read)])
    return list(job.run())


def verdict(checks):
    finding = checks[0].record.finding
    return finding.verdict, finding.causes[:1]


SCALES = st.sampled_from([1.0, 0.25, 0.037, 0.3])


@settings(max_examples=25)
@given(SCALES, SCALES, st.none() | SCALES, st.sampled_from([1, 9]))
def test_a_sound_kernel_on_a_float8_cache(key_scale, value_scale, query_scale, num_rows):
    query, history = inputs(num_rows)
    given = scales(key_scale, value_scale, query_scale)
    weights_in = torch.float32
    if query_scale is not None:
        query = stored(query, given.query)
        weights_in = FLOAT8
    output = attend(query, cached(history, given), weights_in=weights_in)
    assert verdict(run(query, history, output, given)) == QUANTISED


# Under the last scale, bfloat16 cannot hold K and V, and a kernel is allowed to round them.
@pytest.mark.parametrize(("scale", "error"), [(1.0, 1.05), (0.25, 1.05), (0.037, 1.5)])
def test_a_fault_in_one_decode_row_is_named_and_replays(scale, error, tmp_path):
    query, history = inputs()
    given = scales(scale, scale)
    output = attend(query, cached(history, given), scale=error * SCALE)
    checks = run(query, history, output, given)
    assert verdict(checks) == ("bug", ("scale",))
    path = tmp_path / "case.safetensors"
    path.write_bytes(to_bytes(checks[0].case.shrunk(checks[0].record.finding)))
    assert load_case(path).judge().causes[:1] == ("scale",)


@pytest.mark.parametrize("error", [0.7, 1.3])
def test_weights_in_float8_hide_no_wrong_scale_in_one_decode_row(error, tmp_path):
    query, history = inputs(gain=0.8)
    given = scales(query=0.25)
    query = stored(query, given.query)
    output = attend(query, cached(history, given), error * SCALE, window=24, weights_in=FLOAT8)
    checks = run(query, history, output, given, window=24)
    assert verdict(checks) == ("bug", ("scale",))
    path = tmp_path / "case.safetensors"
    path.write_bytes(to_bytes(checks[0].case.shrunk(checks[0].record.finding)))
    assert load_case(path).judge().causes[:1] == ("scale",)


@pytest.mark.parametrize("gain", [0, 0.1, 0.2, 1, 8])
@pytest.mark.parametrize("window", [1, 3, 24, NUM_KEYS])
def test_weights_that_round_alike_or_underflow_are_no_wrong_scale(gain, window):
    """With small logits, all weights round to 1, as if the scale were 0."""
    query, history = inputs(gain=gain)
    given = scales(query=0.25)
    query = stored(query, given.query)
    output = attend(query, cached(history, given), window=window, weights_in=FLOAT8)
    assert verdict(run(query, history, output, given, window=window)) == QUANTISED


def test_a_cache_written_without_its_scale_is_blamed():
    query, history = inputs()
    given = scales(0.25, 0.5)
    held = cached(KV(history.key * 0.25, history.value * 0.5), given)
    assert verdict(run(query, history, attend(query, held), given, held)) == (
        "bug",
        ("kv_history",),
    )


def test_a_tie_may_be_rounded_either_way():
    query, history = inputs()
    given = scales()
    held = cached(KV(*(x.float() * (1 + 1e-6) for x in history)), given)
    assert not torch.equal(held.key, cached(history, given).key)
    assert verdict(run(query, history, attend(query, held), given, held)) == QUANTISED


def test_prefill_may_take_its_new_tokens_unquantised():
    query, history = inputs(num_rows=20)
    given = scales()
    pairs = zip(cached(history, given), history, strict=True)
    mixed = KV(*(torch.cat([old[:-20], new[-20:]]) for old, new in pairs))
    assert verdict(run(query, history, attend(query, mixed), given)) == QUANTISED


def test_a_scale_that_clips_the_keys_is_a_bug():
    query, history = inputs()
    given = scales(key=0.002)
    output = attend(query, cached(history, given))
    assert verdict(run(query, history, output, given)) == ("bug", ("kv_scale",))


@pytest.mark.parametrize(
    ("gain", "features", "unused"),
    [
        (1.0, {"window": NUM_KEYS, "softcap": 50.0}, ("window", "softcap")),
        (1.0, {"window": NUM_KEYS - 1, "softcap": 50.0}, ("softcap",)),
        (2.0, {"window": 512, "softcap": 5.0}, ("window",)),
        (1.0, {}, ()),
    ],
)
def test_features_that_no_row_exercised_are_recorded(gain, features, unused):
    query, history = inputs(num_rows=4, gain=gain)
    (check,) = run(query, history, attend(query, history, **features), **features)
    assert (check.record.finding.verdict, check.record.finding.not_exercised) == (
        "rounding",
        unused,
    )
    if "softcap" in features:
        ignoring = attend(query, history, **features | {"softcap": None})
        passes = verdict(run(query, history, ignoring, **features))[0] == "rounding"
        assert passes == ("softcap" in unused)


def test_a_step_that_ends_inside_an_image_is_a_bug():
    """The kernel is right for the keys that there are, but the image has more."""
    query, history = inputs()
    output = attend(query, history)
    assert verdict(run(query, history, output, images=[range(90, NUM_KEYS)])) == ("rounding", ())
    checks = run(query, history, output, images=[range(90, NUM_KEYS + 1)])
    assert verdict(checks) == ("bug", ("wrong_keys",))
    assert "--disable-chunked-mm-input" in checks[0].record.finding.evidence[0]
