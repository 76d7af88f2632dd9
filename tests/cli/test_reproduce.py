"""`vllm-toy reproduce`: the folder stands by itself, and its formulas are the oracle's."""

import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support import shadows
from tests.support.traces import toy, toy_json
from tests.trace import passes, samples
from vllm_toy import reference_attention
from vllm_toy.oracle.arguments import keywords_of, parse_keywords
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.finding import Location, Numbering
from vllm_toy.oracle.op import Case
from vllm_toy.oracle.rope.exact import rotation_of
from vllm_toy.oracle.rope.op import ROPE, ROPE_TENSORS
from vllm_toy.oracle.rope.spec import RopeSpec
from vllm_toy.report import wording
from vllm_toy.report.reproduction.folder import EXTRACTS, attention_extract, rope_extract
from vllm_toy.report.reproduction.scripts import attention, rope
from vllm_toy.trace.case_files import to_bytes

REQUEST = "cmpl-secret-0-0123abcd"
WITHOUT_US = """
import runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "vllm_toy", "transformers", "msgspec"]))
for script in sys.argv[1:]:
    runpy.run_path(script, run_name="__main__")
"""
HEADS, KV_HEADS, SIZE = 4, 2, 8


def rope_case(spec, kernel_spec, length):
    before = [torch.randn(length, heads, SIZE, dtype=torch.float64) for heads in (HEADS, KV_HEADS)]
    after = [rotation_of(kernel_spec, length, SIZE).apply(x) for x in before]
    tensors = dict(zip(ROPE_TENSORS, before + after, strict=True))
    return Case(ROPE, tensors, spec, Numbering(8, 4, 100))


def table(text):
    """The rows that a script printed: row, channel, expected, got and error."""
    lines = re.findall(r"^ +\d+ +\d+ +\S+ +\S+ +\S+$", text, re.MULTILINE)
    return [[float(word) for word in line.split()] for line in lines]


def test_the_folders_run_without_us_and_show_the_fault(tmp_path):
    recorder = shadows.recorder(tmp_path / "trace", samples.LAYERS)
    for layer, fault in [(0, None), (2, "causal_dropped"), (1, "scale")]:
        case = samples.case(fault)
        recorder.add(samples.record(case, layer, request=REQUEST), case)
    code, found = toy_json("reproduce", tmp_path / "trace", "--out", tmp_path / "a")
    assert (code, found["causes"]) == (0, ["scale"])
    positions = tuple(range(100, 140))
    turned = rope_case(RopeSpec(positions), RopeSpec(positions, interleaved=False), 40)
    (tmp_path / "rope.safetensors").write_bytes(to_bytes(turned))
    code, out, _ = toy("reproduce", tmp_path / "rope.safetensors", "-o", tmp_path / "b")
    assert code == 0
    assert "can still reveal a prompt" in out

    scripts = [tmp_path / name / "reproduce.py" for name in "ab"]
    command = [sys.executable, "-I", "-c", WITHOUT_US, *scripts]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    of_attention, of_rope = printed.split("bug (rope_pairing")
    assert "In layers.1, prefill." in of_attention
    assert "the scale is 0.5" in of_attention
    saved = load_file(found["case"])
    query, key, value = (saved[name][:, 0] for name in ("query", "key", "value"))
    rows = table(of_attention)
    assert len(rows) == len(query)
    for x, (row, channel, expected, got, _) in zip(query, rows, strict=True):
        seen = slice(int(row) + 1)
        for number, scale in ((expected, 0.25), (got, 0.5)):
            result = (scale * key[seen] @ x).softmax(0) @ value[seen]
            assert number == pytest.approx(float(result[int(channel)]), abs=1e-5)
    assert len(table(of_rope)) == 32
    assert all(100 <= row < 140 and error > 0.05 for row, *_, error in table(of_rope))

    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o700
    for file in (tmp_path / "a").iterdir():
        assert b"secret" not in file.read_bytes()
        assert bytes(tmp_path) not in file.read_bytes()


def plain_call(draw):
    batch, rows, keys = 2, draw(st.integers(1, 20)), draw(st.integers(1, 20))
    spec = {}
    shape = draw(st.sampled_from(["dense", "seq_lens", "key_indices", "compressed"]))
    if shape == "seq_lens":
        keys = rows
        spec["seq_lens"] = [rows // 3, rows - rows // 3]
    if shape == "key_indices":
        spec["key_indices"] = torch.randint(-1, keys, (batch, rows, 5))
    query = torch.randn(batch, HEADS, rows, SIZE)
    key, value = torch.randn(2, batch, KV_HEADS, keys, SIZE)
    if shape == "compressed":
        spec["compressed_key"], spec["compressed_value"] = torch.randn(2, batch, KV_HEADS, 3, SIZE)
        keys += 3
    bias = torch.randn(batch, HEADS, rows, keys)
    masks = [None, bias > -0.5, bias[0, 0] > 0, bias, bias.where(bias > 0, -1e9)]
    spec["attn_mask"] = masks[draw(st.integers(0, len(masks) - 1))]
    spec["inverse_rope"] = torch.randn(rows, 4) if draw(st.booleans()) else None
    return query, key, value, spec


def ragged_call(draw):
    query = torch.randn(9, HEADS, SIZE)
    if draw(st.booleans()):
        key, value = torch.randn(2, 17, KV_HEADS, SIZE)
        return query, key, value, {"cu_seqlens_q": [0, 4, 9], "cu_seqlens_k": [0, 11, 17]}
    key, value = torch.randn(2, 6, 4, KV_HEADS, SIZE)
    spec = {"block_table": torch.randperm(6).view(2, 3), "cache_seqlens": [10, 7]}
    if draw(st.booleans()):
        return torch.randn(2, 3, HEADS, SIZE), key, value, spec
    return query, key, value, {**spec, "cu_seqlens_q": [0, 4, 9]}


@settings(max_examples=200)
@given(st.data(), st.integers(0, 2**16))
def test_the_script_computes_what_the_oracle_does(data, seed):
    torch.manual_seed(seed)
    draw = data.draw
    is_ragged = draw(st.booleans())
    query, key, value, spec = (ragged_call if is_ragged else plain_call)(draw)
    choices = {
        "is_causal": [True],
        "query_offset": [0, 3, "end"],
        "window": [1, 4, (2, 0), (1, 3), (-1, 2), (2, -1), (2, 2), (0, 1)],
        "scale": [0.7],
        "softcap": [1.5],
        "sinks": [[0.5, -torch.inf, 2.0, -1.0]],
        "alibi_slopes": [[0.5, 0.25, 0.1, 0.0]],
        "kv_heads": [[1, 0, 0, 1]],
        "k_scale": [0.5, [0.3, 2.0]],
        "v_scale": [0.25],
    }
    spec |= {name: draw(st.none() | st.sampled_from(values)) for name, values in choices.items()}
    if spec["k_scale"] is not None and "compressed_key" not in spec:
        key, value = key.to(torch.float8_e4m3fn), value.to(torch.float8_e4m3fn)
    output = reference_attention(query, key, value, **spec)
    tensors = {"query": query, "key": key, "value": value, "output": output}
    case = Case(ATTENTION, tensors, parse_keywords(AttentionSpec, spec))
    batch = draw(st.integers(0, query.ndim - 3))
    rows = query.shape[-3] if is_ragged else query.shape[2]
    cell = Location(batch, draw(st.integers(0, HEADS - 1)), draw(st.integers(0, rows - 1)))
    extract = attention_extract(case, cell)
    assert cell.row in extract.tensors["rows"] + extract.first_row
    expected, _ = attention.expected(extract.tensors, json.loads(json.dumps(extract.spec)))
    torch.testing.assert_close(expected, extract.tensors["got"], rtol=1e-9, atol=1e-12)


def test_every_keyword_of_the_formula_has_been_thought_of():
    """A new keyword needs a line in the script and in the test above, or a refusal."""
    keywords = keywords_of(AttentionSpec)
    assert keywords.index("dtype") == 23
    assert set(wording.REPRODUCIBLE) == set(EXTRACTS)


@given(st.booleans(), st.integers(0, HEADS - 1), st.integers(0, 23), st.integers(0, 5))
def test_the_script_rotates_as_the_oracle_does(interleaved, head, row, variant):
    positions = tuple(range(500, 524))
    factors = {"short_factor": (1.0,) * 4, "long_factor": (1.0, 2.0, 3.0, 4.0)}
    keywords = [
        {"positions": positions, "rotary_dim": 4},
        {"positions": positions, "inv_freq": (1.0, 0.1, 0.03)},
        {"grids": ((2, 3), (3, 6))},
        {"positions": (positions, positions[::-1], (7,) * 24), "mrope_section": (2, 1, 1)},
        {"positions": positions, "scaling": "yarn", "factor": 4.0, "attention_factor": 1.2},
        {"positions": positions, "scaling": "longrope", "original_length": 64, **factors},
    ][variant]
    spec = RopeSpec(interleaved=interleaved, **keywords)
    extract = rope_extract(rope_case(spec, spec, 24), Location(0, head, row))
    for name in ("query", "key"):
        expected = rope.expected(name, extract.tensors, json.loads(json.dumps(extract.spec)))
        torch.testing.assert_close(expected, extract.tensors[f"got_{name}"], rtol=0, atol=1e-11)


def test_a_users_file_with_a_wrong_log_sum_exp_and_nan_in_a_hidden_key(tmp_path, monkeypatch):
    query, key, value = torch.randn(3, 2, 2, 6, SIZE)
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    logits = (query @ key.mT * SIZE**-0.5).where(torch.ones(6, 6).tril() > 0, -torch.inf)
    lse = logits.logsumexp(-1)
    wrong = lse.clone()
    wrong[1, 1, 4] += 1
    key, value = (F.pad(x, (0, 0, 0, 1), value=torch.nan) for x in (key, value))
    tensors = {"query": query.clone(), "key": key, "value": value, "output": output, "lse": wrong}
    save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / "own.safetensors")
    monkeypatch.chdir(tmp_path)
    assert toy("reproduce", "own.safetensors", "--causal")[0] == 0
    kept = load_file("reproduction/tensors.safetensors")
    spec = json.loads((tmp_path / "reproduction/case.json").read_text())["spec"]
    expected, expected_lse = attention.expected(kept, spec)
    torch.testing.assert_close(expected.float(), output[1, 1])
    torch.testing.assert_close(expected_lse.float(), lse[1, 1])
    assert torch.equal(kept["got_lse"], wrong[1, 1])


def test_what_cannot_be_reproduced_is_refused_in_one_line(tmp_path):
    samples.write(tmp_path / "sound", faults=(None,))
    samples.write(tmp_path / "wrong")
    passes.with_parts(tmp_path / "part", [passes.failure("layers.1.mlp")])
    sound_case = next((tmp_path / "sound").glob("*/*-tensors.safetensors"))
    new = ("--out", tmp_path / "new")
    refusals = {
        "has no failure": (tmp_path / "sound", *new),
        "request other has no failure": (tmp_path / "wrong", "--request", "other", *new),
        "none in attention or RoPE": (tmp_path / "part", *new),
        "within rounding": (sound_case, *new),
        "does not exist": (tmp_path / "absent", *new),
        "is in the way": (tmp_path / "wrong", "--out", tmp_path / "sound"),
        "cannot write": (tmp_path / "wrong", "--out", sound_case / "below"),
    }
    for words, arguments in refusals.items():
        code, _, err = toy("reproduce", *arguments)
        assert (code, err.count("\n")) == (2, 1)
        assert words in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["part", "sound", "wrong"]
