"""A spec in a user's file is understood or refused by name, and never dropped."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.cli.test_check import save
from tests.oracle.calls import qkv
from tests.oracle.paged import paged_call
from tests.support.traces import toy, toy_json
from vllm_toy import reference_attention
from vllm_toy.oracle.arguments import parse_keywords
from vllm_toy.oracle.attention.op import ATTENTION
from vllm_toy.oracle.attention.spec import AttentionSpec
from vllm_toy.oracle.op import Case
from vllm_toy.trace.case_files import to_bytes


def call(**spec):
    q, k, v = qkv(torch.float32, gain=1.5)
    return {"q": q, "k": k, "v": v, "out": reference_attention(q, k, v, **spec).float()}


def with_metadata(folder, tensors, metadata):
    save_file(tensors, folder / "call.safetensors", metadata)
    return folder / "call.safetensors"


def as_tensors(spec):
    return {name: torch.tensor(value) for name, value in spec.items()}


WAYS = {
    "pt": lambda folder, x, spec: save(folder / "call.pt", x | spec),
    "nested pt": lambda folder, x, spec: save(folder / "call.pt", x | {"kwargs": spec}),
    "npz": lambda folder, x, spec: save(folder / "call.npz", x | spec),
    "JSON in npz": lambda folder, x, spec: save(folder / "a.npz", x | {"spec": json.dumps(spec)}),
    "tensors": lambda folder, x, spec: save(folder / "call.safetensors", x | as_tensors(spec)),
    "metadata": lambda folder, x, spec: with_metadata(
        folder, x, {name: str(value) for name, value in spec.items()}
    ),
    "JSON metadata": lambda folder, x, spec: with_metadata(folder, x, {"spec": json.dumps(spec)}),
}
CAUSAL = {"is_causal": True}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ({"Is_Causal": True, "softmax_scale": 0.25}, CAUSAL | {"scale": 0.25}),
        ({"causal": 1, "isCausal": True, "sliding_window": 5}, CAUSAL | {"window": 5}),
        ({"window_size": (3, 2), "logits_soft_cap": 2.0}, {"window": (3, 2), "softcap": 2.0}),
        ({"cu_seqlens": [0, 6, 16], "max_seqlen_q": 10}, {"seq_lens": [6, 10]}),
    ],
)
def test_other_names_are_understood(tmp_path, way, stored, meant):
    assert toy("check", WAYS[way](tmp_path, call(**meant), stored))[0] == 0
    assert toy("check", WAYS[way](tmp_path, call(), stored))[0] == 1


@pytest.mark.parametrize("way", WAYS)
def test_defaults_and_sizes_change_nothing(tmp_path, way):
    stored = {"window_size": (-1, -1), "softcap": 0.0, "dropout_p": 0.0, "causal": False}
    stored |= {"seq_len": 16, "kv_heads": 4, "head_dim": 32, "seed": 1, "enable_gqa": True}
    assert toy("check", WAYS[way](tmp_path, call(), stored))[0] == 0


@pytest.mark.parametrize("way", ["pt", "npz", "metadata", "JSON metadata"])
@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"sliding_window": 5}, "'sliding_window' without is_causal"),
        ({"window_size": 5, "causal": True}, "'window_size' as one number"),
        ({"causal": True, "is_causal": False}, "disagree about is_causal"),
        ({"casual": True}, "'casual' (is it is_causal?)"),
        ({"window_left": 4}, "'window_left'"),
        ({"dropout_p": 0.1}, "'dropout_p'"),
        ({"q_descale": 2.0}, "'q_descale'"),
        ({"seq_len": 9}, "'seq_len'"),
        ({"Causal": "sometimes"}, "'Causal', but is_causal must be"),
        ({"mask_mod": "causal"}, "cannot hold a function"),
        ({"spec": "causal=True"}, "'spec'"),
        ({"attn_type": "causal"}, "'attn_type'"),
        ({"segment_ids": [0] * 8 + [1] * 8}, "'segment_ids'"),
    ],
)
def test_what_is_in_doubt_is_refused_by_name(tmp_path, way, stored, words):
    code, out, err = toy("check", WAYS[way](tmp_path, call(), stored))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_flags_settle_a_doubt(tmp_path):
    path = save(tmp_path / "call.pt", call(window=(4, 0)) | {"window_size": 5, "loss_scale": 8.0})
    code, out, _ = toy("check", path, "--window", "4,0", "--ignore", "loss_scale")
    assert code == 0
    assert "Not read from the file: loss_scale." in out


def test_a_pass_names_the_entries_that_it_did_not_read(tmp_path):
    stored = {"tau": 2.0, "model_type": "stablelm", "causal": False}
    code, finding = toy_json("check", save(tmp_path / "call.pt", call() | stored))
    assert code == 0
    assert "Not read from the file: tau, model_type." in finding["left_out"]


def test_a_dict_that_holds_itself(tmp_path):
    spec = {"causal": True}
    spec["again"] = spec
    assert toy("check", save(tmp_path / "call.pt", call(**CAUSAL) | {"spec": spec}))[0] == 0


def test_the_alignment_is_a_flag_and_its_absence_a_warning(tmp_path):
    q, k, v = qkv(torch.float32, rows=4, keys=16)
    out = reference_attention(q, k, v, is_causal=True).float()
    path = save(tmp_path / "call.npz", {"q": q, "k": k, "v": v, "o": out, "causal": np.True_})
    code, finding = toy_json("check", path, "--max-rows", 2)
    assert (code, finding["rows"], finding["rows_not_sampled"]) == (0, 8, 8)
    assert "FlashAttention aligns at the end" in finding["warnings"][0]
    assert toy("check", path, "--query-offset", "end")[0] == 1


def test_a_paged_call_under_the_names_of_vllm(tmp_path):
    paged = paged_call([1, 5], [40, 21])
    stored = {"q": paged.query, "key_cache": paged.key, "value_cache": paged.value}
    stored |= {"out": paged.output(is_causal=True), "block_tables": paged.block_table}
    stored |= {"query_start_loc": paged.cu_seqlens_q, "seqused_k": paged.cache_seqlens}
    path = save(tmp_path / "call.safetensors", stored)
    assert toy("check", path, "--causal")[0] == 0
    code, out, _ = toy("check", path, "--causal", "--cache-seqlens", "40,20")
    assert code == 1
    assert "sequence 1 of 2" in out


def our_case(folder, **spec):
    tensors = dict(zip(("query", "key", "value", "output"), call(**spec).values(), strict=True))
    path = folder / "case.safetensors"
    path.write_bytes(to_bytes(Case(ATTENTION, tensors, parse_keywords(AttentionSpec, spec))))
    with safe_open(path, "pt") as file:
        return path, file.metadata()


@pytest.mark.parametrize(
    ("spec", "version"), [({"window": 3}, 1), ({"window": (2, 1), "v_scale": 0.5}, 2)]
)
def test_only_a_case_that_an_old_reader_would_misread_has_the_new_format(tmp_path, spec, version):
    path, metadata = our_case(tmp_path, **spec)
    assert json.loads(metadata["vllm_toy"])["format_version"] == version
    assert toy("check", path)[0] == 0


def test_a_spec_that_was_added_to_our_case_is_refused(tmp_path):
    path, metadata = our_case(tmp_path)
    edited = tmp_path / "edited.safetensors"
    save_file(load_file(path), edited, metadata | {"causal": "true"})
    code, _, err = toy("check", edited)
    assert code == 2
    assert "'causal'" in err
