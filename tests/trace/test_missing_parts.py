"""A trace that has lost parts, or gained copies, never passes without a word on it."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.shadows import recorder
from tests.support.traces import toy, toy_json
from tests.trace import samples
from tests.trace.launches import launch
from vllm_toy import html_report, load_trace
from vllm_toy.trace.schema import RECORDS, STATUS, Layer

BUG = {3: "scale"}


def run_of(folder, faults=None, **options):
    return launch(folder, faults, **options)[-1].writer.path


def edit_lines(run, edit):
    path = run / RECORDS
    if path.exists():
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(edit(lines)))


def truncate(path, share):
    if path.exists():
        os.truncate(path, int(share * path.stat().st_size))


def at(items, share):
    return min(int(share * len(items)), len(items) - 1)


def without(lines, share):
    return [line for index, line in enumerate(lines) if index != at(lines, share)]


def on_a_file(run, share, action):
    files = sorted(run.iterdir())
    if files:
        action(files[at(files, share)])


def copy_of(run):
    """Beside it or further down, under the same name."""
    return shutil.copytree(run, Path(tempfile.mkdtemp(dir=run.parent), run.name))


def delete_all(run, pattern):
    for path in run.glob(pattern):
        path.unlink()


DAMAGE = {
    "delete a line": lambda run, x: edit_lines(run, lambda lines: without(lines, x)),
    "repeat a line": lambda run, x: edit_lines(run, lambda ls: ls[at(ls, x) :][:1] + ls),
    "reorder lines": lambda run, x: edit_lines(run, lambda ls: ls[at(ls, x) :] + ls[: at(ls, x)]),
    "keep first lines": lambda run, x: edit_lines(run, lambda lines: lines[: at(lines, x)]),
    "cut the records": lambda run, x: truncate(run / RECORDS, x),
    "cut a file": lambda run, x: on_a_file(run, x, lambda path: truncate(path, 0.5)),
    "delete a file": lambda run, x: on_a_file(run, x, Path.unlink),
    "delete the counters": lambda run, _: delete_all(run, STATUS),
    "delete the cases": lambda run, _: delete_all(run, "*-case.safetensors"),
    "delete the run": lambda run, _: shutil.rmtree(run),
    "empty the run": lambda run, _: delete_all(run, "*"),
    "copy the run": lambda run, _: copy_of(run),
    "copy part of the run": lambda run, x: truncate(copy_of(run) / RECORDS, x),
    "rename the run": lambda run, _: run.rename(run.with_name(f"run-0{run.name}")),
}
shares = st.floats(0, 1) | st.just(1.0)  # The fault is at the end.
damages = st.lists(st.tuples(st.sampled_from(sorted(DAMAGE)), shares, shares), max_size=5)


def damaged(original, folder, steps):
    root = shutil.copytree(original, Path(folder, "trace"))
    for name, which_run, where in steps:
        runs = sorted(root.rglob("run-*"))
        if runs:
            DAMAGE[name](runs[at(runs, which_run)], where)
    return root


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """In `diverged`, no check fails, and only one record of one rank differs from `sound`."""
    root = tmp_path_factory.mktemp("launches")
    for name, faults in {"sound": None, "bug": BUG, "diverged": {3: "inputs"}}.items():
        launch(root / name, faults, ranks=2, prompts=(0, 1))
    return root


def assert_no_silent_pass(*command):
    code, out, err = toy(*command)
    assert "unexpected" not in err
    assert code != 0 or "missing" in out.lower(), out


def test_whole_traces_lack_nothing(traces):
    for command in (["report", traces / "sound"], ["diff", traces / "sound", traces / "sound"]):
        code, out, _ = toy(*command)
        assert (code, "missing" in out.lower()) == (0, False)
    assert toy("report", traces / "bug")[0] == 1
    assert toy("diff", traces / "sound", traces / "diverged")[0] == 1


LAST_LINE = ("delete a line", 1.0, 1.0)


@settings(max_examples=80, deadline=None)
@given(steps=damages)
@example(steps=[("delete the run", 1.0, 0.0)])
@example(steps=[LAST_LINE, ("delete the counters", 1.0, 0.0), ("delete the cases", 1.0, 0.0)])
def test_report_never_passes_a_damaged_trace_with_a_bug_in_silence(traces, steps):
    with tempfile.TemporaryDirectory() as folder:
        assert_no_silent_pass("report", damaged(traces / "bug", folder, steps))


@settings(max_examples=50, deadline=None)
@given(steps=damages, is_first=st.booleans())
@example(steps=[LAST_LINE], is_first=True)
@example(steps=[LAST_LINE, ("repeat a line", 1.0, 0.0), ("delete a file", 1.0, 0.7)], is_first=True)
def test_diff_never_passes_a_damaged_trace_that_diverged_in_silence(traces, steps, is_first):
    with tempfile.TemporaryDirectory() as folder:
        sides = [traces / "sound", damaged(traces / "diverged", folder, steps)]
        assert_no_silent_pass("diff", *(reversed(sides) if is_first else sides))


def test_a_missing_rank_is_no_pass_unless_the_user_chose_it(tmp_path):
    first, second = (each.writer.path for each in launch(tmp_path, BUG, ranks=2))
    shutil.rmtree(second)
    code, report = toy_json("report", tmp_path)
    assert code == 3
    assert report["missing"] == [f"1 of the 2 ranks that ran with {first} (rank 1)"]
    assert "(rank 1)" in html_report(tmp_path).html
    for chosen in ([first], [tmp_path, "--allow-incomplete"]):
        code, out, _ = toy("report", *chosen)
        assert (code, "(rank 1)" in out) == (0, True)


def test_a_saved_case_without_its_record_is_no_pass(tmp_path):
    run = run_of(tmp_path, BUG)
    edit_lines(run, lambda lines: lines[:-1])
    code, report = toy_json("report", tmp_path)
    assert (code, report["missing"][0]) == (1, f"1 of the 4 records that {run} counted")
    (run / STATUS).unlink()
    assert toy("report", tmp_path)[0] == 3


def test_a_run_is_found_at_any_depth_and_behind_links(tmp_path):
    launch(tmp_path / "trace")
    launch(tmp_path / "elsewhere" / "a" / "b" / "c", BUG)
    (tmp_path / "trace" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "trace")
    (tmp_path / "elsewhere" / "manifest.json").write_text('{"name": "a web page"}')
    assert len(load_trace(tmp_path / "trace").runs) == 2
    assert toy("report", tmp_path / "trace")[0] == 1


def test_a_run_that_cannot_be_listed_is_no_pass(tmp_path, monkeypatch):
    launch(tmp_path)
    private = run_of(tmp_path, BUG)
    scandir = os.scandir

    def as_another_user(path):
        if Path(path) == private:
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    code, report = toy_json("report", tmp_path)
    assert (code, report["missing"]) == (3, [f"{private} cannot be read: Permission denied"])


@pytest.mark.parametrize("name", ["a/{}", "z/{}", "{}.backup"])
def test_an_earlier_copy_does_not_replace_the_whole_run(tmp_path, name):
    writer = samples.write(tmp_path, [None, None]).writer
    whole = run_of(tmp_path / "trace", BUG)
    copy = shutil.copytree(whole, tmp_path / "trace" / name.format(whole.name))
    edit_lines(copy, lambda lines: lines[:2])
    shutil.copy(writer.path / STATUS, copy)
    code, report = toy_json("report", tmp_path / "trace")
    assert (code, report["checks"]) == (1, 4)
    assert f"{copy} is a copy of {whole}" in report["left_out"][-1]
    assert [run.path for run in load_trace(tmp_path / "trace").runs] == [whole]


def test_copies_that_each_hold_something_are_both_used(tmp_path):
    run = run_of(tmp_path, BUG)
    edit_lines(copy_of(run), lambda lines: lines[:3] * 9)
    assert "bug" in [finding.verdict for finding in load_trace(tmp_path).findings]
    assert "both are used" in toy("report", tmp_path)[1]


def test_one_check_in_62_layers_with_10000_errors_is_no_pass(tmp_path):
    (worker,) = launch(tmp_path, layers=62, only=[0])
    worker.status.errors = 10_000
    worker.writer.write_status(worker.status)
    code, report = toy_json("report", tmp_path)
    assert (code, report["verdict"]) == (3, "unchecked")
    assert "1 of 62 layers" in report["summary"]
    assert "10,000 of 10,001 planned checks" in report["summary"]
    assert "1 of 62 layers" in html_report(tmp_path).html
    assert toy("report", tmp_path, "--min-coverage", 0)[0] == 3
    assert toy("report", tmp_path, "--max-errors", 1)[0] == 3
    assert toy("report", tmp_path, "--min-coverage", 0.01, "--max-errors", 1)[0] == 0
    assert toy("report", tmp_path, "--min-coverage", 50)[0] == 2


@pytest.mark.parametrize(
    ("reason", "dropped", "code"), [(None, 0, 0), (None, 1, 3), ("it computes in float8", 0, 3)]
)
def test_a_tower_counts_unless_it_surely_got_no_image(tmp_path, reason, dropped, code):
    tower = [Layer(f"tower.{index}", "vision", index, 4, unchecked=reason) for index in range(3)]
    worker = recorder(tmp_path, [*tower, samples.LAYERS[0]])
    case = samples.case()
    worker.add(samples.record(case), case)
    worker.status.dropped = dropped
    worker.writer.write_status(worker.status)
    returned, out, _ = toy("report", tmp_path)
    assert returned == code
    assert "3 layers: unchecked" in out


def test_what_was_skipped_has_a_code_that_says_whether_it_bars_a_pass(tmp_path):
    _, second = launch(tmp_path, ranks=2, only=[0, 1, 2])
    shutil.rmtree(second.writer.path)
    code, report = toy_json("report", tmp_path)
    effects = {x["reason"]: (x["bars_a_pass"], x["can_be_waived"]) for x in report["unchecked"]}
    assert (code, effects["missing_results"], effects["no_check"]) == (
        3,
        (True, True),
        (False, False),
    )
    assert toy("report", tmp_path, "--allow-incomplete")[0] == 0
