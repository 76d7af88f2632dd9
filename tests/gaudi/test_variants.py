"""Shadow mode on vllm-gaudi with MLA, with n-gram speculation, and with Gemma 3's images."""

import contextlib
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gaudi import bed
from tests.support.checkpoints import write_decoder
from tests.support.inputs import messages, noise_images, random_tokens

pytestmark = pytest.mark.thorough

MLA = [f"model.layers.{depth}.self_attn.mla_attn.mla_attn" for depth in range(2)]
PLAIN = [f"model.layers.{depth}.self_attn.attn" for depth in range(2)]
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
# With so few tokens, every step finds drafts, and some are right.
ALPHABET = [30, 31]


@contextlib.contextmanager
def shadowed(model, folder, *flags, **options):
    with (
        mock.patch.object(bed, "PROBE", "tests.gaudi.variant_probe.Probe"),
        bed.shadowed(model, folder, "--no-toy-shadow-model", *flags, **options) as running,
    ):
        yield running
        (status,) = running.server.rpc("vllm_toy_status")
    assert (status["errors"], status["skipped"]) == (0, {})


def attention_checks(records):
    return [record for record in records if record.stage == "attention"]


@pytest.fixture(scope="module")
def latent(tmp_path_factory):
    """Without experts, which the bed lacks. Prefill is expanded here, and decode absorbed."""
    folder = tmp_path_factory.mktemp("latent")
    write_decoder(folder / "model", "deepseek_v3", first_k_dense_replace=2)
    flags = ["--block-size", bed.BLOCK_SIZE, "--max-num-batched-tokens", 128]
    with shadowed(folder / "model", folder, *flags, "--enable-prefix-caching") as running:
        yield running


def test_mla_is_sound_in_chunks_and_after_a_cached_prefix(latent):
    prompts = [random_tokens(length, seed=length) for length in (5, 37, 150)]
    with latent.recording() as records:
        latent.server.complete(prompts, ignore_eos=True)
        latent.server.complete([*prompts[1], 30], ignore_eos=True)
    assert {record.finding.verdict for record in records} == {"rounding"}
    assert len(attention_checks(records)) == len(records) / 2  # The others are of RoPE.
    for layer in MLA:
        kinds = {(x.phase, x.history) for x in attention_checks(records) if x.layer == layer}
        assert kinds == {(a, b) for a in ("prefill", "decode") for b in ("own", "cache")}


@pytest.mark.parametrize(
    ("seed", "fault", "layers", "phases", "cause"),
    [
        (1, "scale", MLA[1:], {"prefill", "decode"}, "scale"),
        (2, "mask", MLA[1:], {"prefill"}, "causal_dropped"),
        (3, "cached_latents", MLA[1:], {"prefill", "decode"}, "kv_history"),
        (4, "block_usage", MLA, {"decode"}, "wrong_keys"),
        (5, "absorbed_values_off", MLA[1:], {"decode"}, "unexplained"),
    ],
)
def test_a_fault_in_mla_is_caught_and_named(latent, seed, fault, layers, phases, cause):
    with latent.recording(fault, MLA[1]) as records:
        latent.server.complete(random_tokens(20, seed), ignore_eos=True, max_tokens=6)
    bugs = [record for record in records if record.finding.verdict == "bug"]
    assert {record.layer for record in bugs} == set(layers)
    assert {record.phase for record in bugs} == phases
    assert cause in bed.bugs(records)[MLA[1]]


@pytest.fixture(scope="module")
def speculating(checkpoint, tmp_path_factory):
    """Its model says only `ALPHABET`. With drafts, vllm-gaudi fails on `allowed_token_ids`."""
    folder = tmp_path_factory.mktemp("speculating")
    model = shutil.copytree(checkpoint("mistral"), folder / "model")
    weights = load_file(model / "model.safetensors")
    head = torch.zeros_like(weights["lm_head.weight"])
    head[ALPHABET[0]] = weights["lm_head.weight"][0]
    head[ALPHABET[1]] = -weights["lm_head.weight"][0]
    save_file(weights | {"lm_head.weight": head}, model / "model.safetensors")
    with shadowed(model, folder, "--speculative-config", NGRAM) as running:
        yield running


def speculate(running, lengths, tokens, seed):
    random = np.random.default_rng(seed)
    prompts = [random.choice(ALPHABET, length).tolist() for length in lengths]
    running.server.complete(prompts, max_tokens=tokens)


def test_drafts_are_checked_against_the_accepted_tokens(speculating):
    with speculating.recording() as records:
        speculate(speculating, (21,), tokens=14, seed=0)
    assert not bed.bugs(records)
    decodes = [record for record in attention_checks(records) if record.phase == "decode"]
    assert max(record.finding.rows for record in decodes) == 4 * 4  # Tokens and heads.
    assert {record.history for record in decodes} == {"own"}


@pytest.mark.parametrize(("fault", "cause"), [("scale", "scale"), ("cached_values", "kv_history")])
def test_a_fault_is_named_in_the_rows_of_drafts(speculating, fault, cause):
    with speculating.recording(fault, PLAIN[1]) as records:
        speculate(speculating, (20,), tokens=8, seed=len(fault))
    with_drafts = [x for x in records if x.phase == "decode" and x.finding.rows > 4]
    assert set(bed.bugs(records)) == {PLAIN[1]}
    assert cause in bed.bugs(with_drafts)[PLAIN[1]]


def test_unequal_drafts_in_a_batch_are_a_bug_of_vllm_gaudi(speculating):
    """It pads them with position 0, and so overwrites that key."""
    with speculating.recording() as records:
        speculate(speculating, (9, 21, 30), tokens=14, seed=0)
    assert bed.bugs(records) == {layer: {"kv_history"} for layer in PLAIN}
    assert all("at keys 0." in str(record.finding) for record in records if record.failed)


def test_drafts_past_a_block_boundary_are_a_bug_of_vllm_gaudi(speculating):
    """It lists only the blocks up to the step's first token."""
    with speculating.recording() as records:
        speculate(speculating, (126,), tokens=6, seed=1)
    bugs = [record for record in records if record.finding.verdict == "bug"]
    assert {record.phase for record in bugs} == {"decode"}
    assert {record.finding.causes[0] for record in bugs} == {"wrong_keys"}
    assert {record.finding.worst.row // 128 for record in bugs} == {1}


def test_image_tokens_that_stay_causal_are_a_bug_of_vllm_gaudi(checkpoint, tmp_path):
    with shadowed(checkpoint("gemma3_vision"), tmp_path) as running, running.recording() as records:
        running.server.chat(messages(noise_images()[:1], "What?"), max_tokens=1)
    decoder = bed.bugs(record for record in records if record.kind == "decoder")
    assert list(decoder.values()) == [{"causal_spurious"}] * 2
