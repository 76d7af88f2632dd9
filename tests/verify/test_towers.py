"""Towers for video and sound, part by part, wherever in a step their media stand."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

import vllm_toy
from scripts.benchmarks.whole_model.planting import planted
from tests.engine.compare import greedy
from tests.support.in_process import in_process
from tests.support.media import picture, sound, video
from tests.support.traces import toy, toy_json
from tests.verify.engines import assert_all_is_rounding, engine, wrong_parts
from vllm_toy.results.skipped import Reason
from vllm_toy.verification.workload.builder import QUESTION

pytestmark = pytest.mark.engine
THOROUGH = pytest.mark.thorough


def messages(media):
    content = [{"type": f"{x.modality}_url", f"{x.modality}_url": {"url": x.url}} for x in media]
    return [{"role": "user", "content": [*content, {"type": "text", "text": QUESTION}]}]


def verify(llm, *waves, save=None):
    """Each wave lists its requests, and each request its media. They are sent as chats."""

    def chat(builder, name, media):
        request = builder.request(name, builder.question_about(media), 4, media)
        return replace(request, body={"messages": messages(media)})

    def steps(builder):
        for first, wave in enumerate(waves):
            yield [chat(builder, f"{first}.{second}", media) for second, media in enumerate(wave)]

    with mock.patch("vllm_toy.verification.workload.plan._built_in_steps", steps):
        return vllm_toy.verify(llm, save=save)


def assert_every_part_is_right(found):
    assert_all_is_rounding(found)
    gaps = [x for x in found.unchecked if x.bars_a_pass or x.reason == Reason.PARTS_MERGED]
    assert not gaps, str(found)


def kinds(found):
    return {part.name: part.kind for part in found.parts}


def test_qwen2_audio_is_judged_part_by_part(checkpoint):
    tower = "model.audio_tower.layers"
    with engine(checkpoint("qwen2_audio"), max_num_batched_tokens=1024) as llm:
        # Their odd numbers of frames give no token, so they shift the next sound's rows.
        one, two, three = sound(0.62), sound(0.9, rate=22050), sound(0.46)
        found = verify(llm, [[one], [two], [three]], [[two, sound(0.5)]])
        assert_every_part_is_right(found)
        assert kinds(found).items() >= {
            ("model.audio_tower.conv2", "audio"),
            (f"{tower}.1.self_attn", "attention"),
            (f"{tower}.1.fc1", "mlp"),
            ("model.audio_tower.layer_norm", "norm"),
            ("model.multi_modal_projector", "projector"),
            ("model.language_model.layers.1.mlp", "mlp"),
        }

        mlp, projector = "audio_tower.layers.1.fc2", "multi_modal_projector"
        with planted(llm, "too_large", mlp), planted(llm, "too_large", projector):
            found = verify(llm, [[sound(0.62)], [sound(0.9)]])
        assert wrong_parts(found) == {f"model.{x}": "gain" for x in (mlp, projector)}, str(found)


def test_padding_that_is_attended(checkpoint, tmp_path):
    with engine(checkpoint("qwen2_audio")) as llm, padding_attended(llm):
        found = verify(llm, [[sound(0.62)]], save=tmp_path)
    layers = (f"model.audio_tower.layers.{x}.self_attn" for x in (0, 1))
    assert wrong_parts(found) == dict.fromkeys(layers, "mask_dropped"), str(found)
    code, out, _ = toy("check", found.first.case)
    assert (code, "mask_dropped" in out) == (1, True), out


def test_a_trace_calls_an_audio_tower_audio(checkpoint, tmp_path):
    shadow = {"replace": False, "shadow": tmp_path, "shadow_budget": "all"}
    with in_process(checkpoint("qwen2_audio"), shadow, enforce_eager=True) as llm:
        llm.chat(messages([sound(0.62)]), greedy(2))
    code, report = toy_json("report", tmp_path)
    tower = [layer for layer in report["layers"] if "audio_tower" in layer["name"]]
    assert code == 0, report
    assert [(x["kind"], x["phases"]) for x in tower] == [("audio", {"audio": 1})] * 2


@contextlib.contextmanager
def padding_attended(llm):
    """The tower takes all 30 seconds for sound, and only its result is cut to length."""
    (tower,) = llm.apply_model(lambda model: model.audio_tower)
    sound_forward = tower.forward

    def forward(features, lengths):
        rows = sound_forward(features, [features.shape[-1]] * len(features))
        by_sound = zip(rows.chunk(len(features)), lengths, strict=True)
        return torch.cat([x[: (int(length) + 1) // 4] for x, length in by_sound])

    with mock.patch.object(tower, "forward", forward):
        yield


@THOROUGH
def test_audio_flamingo(checkpoint):
    with engine(checkpoint("audioflamingo3"), max_num_batched_tokens=1024) as llm:
        found = verify(llm, [[sound(0.62)], [sound(1.3)]])
    assert_every_part_is_right(found)
    assert {"audio", "projector"} <= set(kinds(found).values())


@THOROUGH
def test_in_granite_speech_a_longer_sound_changes_a_shorter_one(checkpoint):
    with engine(checkpoint("granite_speech"), max_num_batched_tokens=1024) as llm:
        assert_every_part_is_right(verify(llm, [[sound(0.62)]]))
        found = verify(llm, [[sound(0.62)], [sound(1.3)]])
    assert (found.first.finding.verdict, found.first.requests) == ("bug", ("0.0",)), str(found)


@THOROUGH
def test_glm_asr_agrees_with_transformers_only_without_padding(checkpoint):
    with engine(checkpoint("glmasr"), max_num_batched_tokens=1024) as llm:
        assert_every_part_is_right(verify(llm, [[sound(30)]]))
        found = verify(llm, [[sound(0.9)]])
    assert (found.first.name, found.first.kind) == ("model.audio_tower.layers", "audio"), str(found)


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("qwen3_vl", marks=THOROUGH)])
def test_video_and_pictures_in_shared_steps_and_chunks(checkpoint, family):
    with engine(checkpoint(family), max_num_batched_tokens=96) as llm:
        slow, wide = video(6, fps=0.5), picture(308, 196)
        together = [[slow], [picture(84, 56), video(8, fps=2)], [wide, picture(252, 168)]]
        found = verify(llm, together, [[wide], [picture(56, 56), slow]])
        assert_every_part_is_right(found)

        mlp = "language_model.model.layers.1.mlp"
        with planted(llm, "too_large", mlp), planted(llm, "too_large", "visual.blocks.1.mlp"):
            found = verify(llm, [[video(4, fps=2), picture(84, 56)], [picture(56, 84)]])
    wrong = ("model.visual.blocks.1.mlp", "model.language_model.layers.1.mlp")
    assert wrong_parts(found) == dict.fromkeys(wrong, "gain"), str(found)


@THOROUGH
def test_an_encoder_cache_that_gives_another_picture(checkpoint):
    with engine(checkpoint("qwen2_5_vl"), mm_processor_cache_gb=0) as llm:
        hasher = "vllm.multimodal.hasher.MultiModalHasher.hash_kwargs"
        with mock.patch(hasher, return_value="the same"):
            found = verify(llm, [[picture(84, 56)]], [[picture(84, 56)]])
    assert (found.first.name, found.first.requests) == ("model.visual.blocks", ("1.0",)), str(found)


def test_frames_stand_at_their_times(checkpoint):
    with engine(checkpoint("qwen2_5_vl")) as llm:
        # The first one's pairs of frames span 1.026 seconds, which bfloat16 rounds down.
        assert_every_part_is_right(verify(llm, [[video(40, fps=3), video(6, fps=1.5)]]))

        (model,) = llm.apply_model(lambda model: model)
        grids = model.iter_mm_grid_thw
        per_second = model.config.vision_config.tokens_per_second

        def one_second(features):
            return ((*grid, per_second) for *grid, _ in grids(features))

        with mock.patch.object(model, "iter_mm_grid_thw", one_second):
            found = verify(llm, [[video(6, fps=0.5)]])
    assert found.first.name == "model.language_model.layers.0.self_attn", str(found)
    assert found.first.finding.causes[0] == "rope_grid", str(found)
    assert "counts as one second, where it spans 4 seconds" in found.first.finding.evidence[0]
