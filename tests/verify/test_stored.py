"""`verify --record` and `--recorded`, and the stored format between them."""

import json
import math
import os
import shlex
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from tests.support.traces import toy, toy_json
from tests.verify.stored_fixture import WRONG, weights, write_checkpoint
from tests.verify.test_command import SMALL
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import Source
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.engine_runs import (
    EngineRun,
    StoredAnswer,
    StoredGap,
    finish_recording,
    from_line,
    new_recording,
    open_recording,
)
from vllm_toy.trace.schema import to_line
from vllm_toy.verification import judge_run
from vllm_toy.verification.exchange import Answer, Request
from vllm_toy.verification.launching import EngineFailed
from vllm_toy.verification.stored import answer_of, gap_of, stored_answer, stored_gap
from vllm_toy.verification.traits import Trait

FIXTURE = Path(__file__).parents[1] / "trace/version_3/recording"
WITHOUT_VLLM = """
import sys
sys.modules["vllm"] = None
from vllm_toy.cli.main import main
sys.exit(main())
"""
LOST = stored_gap(Skipped(Reason.ENGINE_LOST, "the rest of the workload", "the engine died"))


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def rewritten(folder, change):
    """A whole recording of the fixture's engines, with each run changed."""
    runs = [x._replace(run=change(x.run)) for x in open_recording(FIXTURE).runs]
    with new_recording(folder):
        for _, rows in runs:
            shutil.copytree(rows, folder / rows.name, ignore=shutil.ignore_patterns("run.json"))
        finish_recording(folder, runs)
    return folder


def with_source(**fields):
    def change(run):
        source = replace(run.checkpoint.source, **fields)
        return replace(run, checkpoint=replace(run.checkpoint, source=source))

    return change


def refusal(*arguments):
    code, out, err = toy("verify", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1), err
    assert "unexpected" not in err
    return err


def test_the_first_format_is_judged_without_vllm(model):
    command = [sys.executable, "-c", WITHOUT_VLLM, "verify", model, "--recorded", FIXTURE, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout)
    wrong = [part for part in report["parts"] if part["verdict"] != "rounding"]
    assert (done.returncode, [part["name"] for part in wrong]) == (1, [WRONG]), report["summary"]
    assert (report["outputs"]["verdict"], wrong[0]["causes"]) == ("rounding", ["gain"])
    header = json.loads((FIXTURE / "recording.json").read_text())
    assert (report["versions"], report["engine_flags"]) == (header["versions"], ["-cc.mode=3"])
    assert "torch" in report["judged_with"]
    assert "Expected for 35 tokens" in done.stderr
    assert toy("check", wrong[0]["case"])[0] == 1


@pytest.mark.engine
@pytest.mark.usefixtures("_warm_engines")
def test_a_recording_is_private_and_judges_as_the_command_does(checkpoint, tmp_path):
    folder = tmp_path / "new" / "my run"
    flags = [*SMALL, "--worker-extension-cls", "tests.verify.planted.LargeMlps"]
    own = ["--hf-token", "a-secret", "--context", 256, "--record", folder, "--json"]
    before = os.umask(0)
    try:
        code, out, err = toy("verify", checkpoint("qwen3"), *flags, *own)
    finally:
        os.umask(before)
    said = json.loads(out)
    assert (code, said["verdict"], said["unchecked"]) == (0, None, []), said
    assert "of disk" in err
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert path.is_dir() or b"a-secret" not in path.read_bytes()

    moved = shutil.copytree(checkpoint("qwen3"), tmp_path / "elsewhere")
    code, report = toy_json("verify", moved, *shlex.split(said["next"])[3:])
    assert (code, report["first"], report["model"]) == (1, "model.layers.0.mlp", str(moved))
    assert report["engine_flags"] == [str(x) for x in flags if x != "--quick"]
    assert report["requests"][-1]["prompt_length"] == 248
    assert "preemption" in str(report["unchecked"])


@pytest.mark.parametrize(
    ("second", "code", "words"),
    [
        (EngineRun("model"), 0, "two engines"),
        (EngineRun("model", gaps=(LOST,)), 3, "the engine died"),
        (EngineFailed("vLLM stopped: no room"), 3, "no room"),
    ],
)
def test_a_recording_that_cannot_pass_says_so(tmp_path, second, code, words):
    first = replace(open_recording(FIXTURE).runs[0].run, why_parts_hidden="it speculates")
    first = with_source(trust_remote_code=True, revision="abc")(first)
    with mock.patch("vllm_toy.verification.engines.run_job", side_effect=[first, second]):
        got, out, _ = toy("verify", "model", "--record", tmp_path / "run")
    assert (got, words in out) == (code, True)
    assert f"--recorded {tmp_path}/run --trust-remote-code --revision=abc\n" in out
    assert len(open_recording(tmp_path / "run").runs) == 2


def test_what_was_lost_in_recording_bars_a_pass_when_it_is_judged(model, tmp_path):
    def change(run):
        is_eager = "--enforce-eager" in run.flags
        failed = EngineRun(run.model, flags=run.flags, why_not_started="no room")
        return failed if is_eager else replace(run, gaps=(LOST,))

    code, report = toy_json("verify", model, "--recorded", rewritten(tmp_path / "run", change))
    assert (code, report["outputs"]["verdict"]) == (3, "rounding")
    assert all(words in str(report["unchecked"]) for words in ("the engine died", "no room"))


@pytest.mark.parametrize("error", [EngineFailed("vLLM stopped"), KeyboardInterrupt()])
def test_a_recording_that_fails_leaves_nothing(tmp_path, error):
    (tmp_path / "empty").mkdir()
    with mock.patch("vllm_toy.verification.engines.run_job", side_effect=error):
        codes = {toy("verify", "model", "--record", tmp_path / x)[0] for x in ("new", "empty")}
    assert codes in ({2}, {130})
    assert ((tmp_path / "new").exists(), os.listdir(tmp_path / "empty")) == (False, [])


def test_nothing_is_overwritten(copy):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert "it is not empty" in refusal("model", "--record", copy)
    assert "it is a file" in refusal("model", "--record", copy / "recording.json")
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before


def test_an_unfinished_recording_is_recognised(tmp_path):
    with new_recording(tmp_path / "run"):
        assert "was interrupted" in refusal("model", "--recorded", tmp_path / "run")


def test_other_folders_and_newer_formats_are_refused(copy, model):
    assert "does not exist" in refusal(model, "--recorded", copy / "absent")
    assert "has no recording.json" in refusal(model, "--recorded", model)
    (copy / "recording.json").write_text('{"format_version": 4, "versions": 7}')
    assert "format version 4" in refusal(model, "--recorded", copy)


@pytest.mark.parametrize("damage", ["removed", "cut", "changed"])
def test_damage_to_any_file_is_refused(copy, model, damage):
    paths = sorted(copy.glob("engine-*/*"))
    assert len(paths) == 8
    for path in paths + [copy / "recording.json"] * (damage == "cut"):
        data = path.read_bytes()
        half = len(data) // 2
        rest = bytes([data[half] ^ 1]) + data[half + 1 :] if damage == "changed" else b""
        path.write_bytes(data[:half] + rest)
        if damage == "removed":
            path.unlink()
        err = refusal(model, "--recorded", copy)
        assert ("is damaged" in err, path.name in err) == (True, True), err
        path.write_bytes(data)


def test_another_checkpoint_is_refused(tmp_path):
    other = write_checkpoint(tmp_path / "other", rms_norm_eps=1e-5)
    assert "differ in their configuration" in refusal(other, "--recorded", FIXTURE)
    write_checkpoint(other)
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.norm.weight"):
        save_file(weights() | {name: weights(seed=1)[name]}, other / "model.safetensors")
        assert "differ in their weights" in refusal(other, "--recorded", FIXTURE)


def test_the_same_checkpoint_may_be_saved_again_in_shards(tmp_path):
    folder = write_checkpoint(tmp_path / "shards", transformers_version="9.9")
    (folder / "model.safetensors").unlink()
    tensors = list(weights().items())
    for number in range(2):
        save_file(dict(tensors[number::2]), folder / f"part-{number}.safetensors")
    found = judge_run.located(open_recording(FIXTURE).runs[0], judge_run.Location(str(folder)))
    assert found.run.checkpoint.source.model == str(folder)


def test_a_checkpoint_that_changes_while_it_is_judged_is_unchecked(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    recorded = judge_run.located(open_recording(FIXTURE).runs[1], judge_run.Location(str(folder)))
    save_file(weights(seed=1), tmp_path / "new")

    def replace_the_weights(*progress):
        if (tmp_path / "new").exists():
            (tmp_path / "new").replace(folder / "model.safetensors")

    found = judge_run.judge_run(recorded, None, progress=replace_the_weights)
    assert (found.verdict, "the checkpoint changed" in str(found)) == ("unchecked", True)


def test_the_file_does_not_decide_that_code_runs_or_where_downloads_go():
    places = dict.fromkeys(("download_dir", "config_path", "tokenizer", "code_revision"), "theirs")
    stored = Source("org/model", "abc", {"auto_map": {}}, trust_remote_code=True, **places)
    plain = judge_run._source(stored, judge_run.Location("org/model"))
    assert plain == Source("org/model", "abc", {"auto_map": {}})
    trusted = judge_run._source(stored, judge_run.Location("org/model", trust_remote_code=True))
    assert trusted == Source("org/model", trust_remote_code=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"overrides": {"text_config": {"_attn_implementation": "org/kernel"}}},
        {"processor_options": {"videos": ["some/file.mp4"]}},
    ],
)
def test_a_file_that_names_a_kernel_or_a_path_is_refused(model, tmp_path, fields):
    folder = rewritten(tmp_path / "run", with_source(**fields))
    assert "a recording may not" in refusal(model, "--recorded", folder)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--record a --recorded b", "--recorded does not go with --record"),
        ("--record a --narrow", "--narrow does not go with --record"),
        ("--record a --html b", "--html does not go with --record"),
        ("--record a --reference-device cpu", "--reference-device does not go with --record"),
        ("--record a --url u", "--record does not go with --url"),
        ("--context 9 --url u", "--context does not go with --url"),
        ("--recorded a --prompt hi", "--prompt does not go with --recorded"),
        ("--recorded a --context 9", "--context does not go with --recorded"),
        (f"--recorded {FIXTURE} -tp 2", "-tp does not go with --recorded"),
        ("--context 0", "0 is not a number of tokens"),
        ("--reference-device cuda:99", "cannot run on cuda:99"),
        ("--reference-device abacus --url u", "no device 'abacus'"),
    ],
)
def test_flags_that_make_no_sense_are_refused_by_name(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in refusal("model", *flags.split())
    assert os.listdir(tmp_path) == []


tokens = st.lists(st.integers(0, 2**20), min_size=1, max_size=5).map(tuple)


@given(
    sent=tokens | st.text(st.characters()),
    prompt=tokens,
    logprobs=st.dictionaries(st.integers(0, 99), st.dictionaries(st.integers(0, 9), st.floats())),
    traits=st.lists(st.sampled_from(Trait)).map(tuple),
)
def test_an_answer_comes_back_as_it_was(sent, prompt, logprobs, traits):
    request = Request("a", sent, 3, "salt", False, (), traits, True, 4)
    answer = Answer(request, prompt, (1, 2), logprobs, 16, "7")
    found = answer_of(from_line(to_line(stored_answer(answer)), StoredAnswer))
    assert repr(found) == repr(answer)  # NaN equals nothing.


@pytest.mark.parametrize("mode", ["CMYK", "RGBA", "L"])
def test_a_picture_comes_back_as_it_is_displayed(mode):
    picture = Image.effect_mandelbrot((9, 5), (-2, -1, 1, 1), 20).convert(mode)
    media = (Media.from_image(picture),)
    answer = Answer(Request("a", "text", 1, "", media=media), (1,), (2,), {0: {2: -math.inf}})
    [found] = answer_of(stored_answer(answer)).request.media
    assert as_displayed(found.open_image()).tobytes() == as_displayed(picture).tobytes()


def test_a_gap_keeps_its_effect_even_if_its_code_is_unknown():
    gaps = [Skipped(reason, "what", "why", 3) for reason in Reason]
    assert [gap_of(from_line(to_line(stored_gap(x)), StoredGap)) for x in gaps] == gaps
    unknown = [gap_of(StoredGap("new", "what", "why", bars)) for bars in (True, False)]
    assert [gap.bars_a_pass for gap in unknown] == [True, False]
