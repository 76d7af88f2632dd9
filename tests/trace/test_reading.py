import json
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shadows import recorder
from tests.support.traces import toy, toy_json
from tests.trace import samples
from vllm_toy import load_trace
from vllm_toy.trace.schema import Layer

STORED = Path(__file__).with_name("version_1")


@pytest.fixture
def run(tmp_path):
    return samples.write(tmp_path).writer.path


def test_a_trace_stored_in_format_1_opens_whole():
    code, report = toy_json("report", STORED)
    assert (code, [layer["causes"] for layer in report["layers"] if layer["causes"]]) == (
        1,
        [["rope_pairing"], ["kv_history"]],
    )
    trace = load_trace(STORED)
    assert {record.finding.verdict for record in trace} == {"rounding", "bug"}
    for record in trace:
        if record.case:
            assert (
                toy_json("check", f"{record.run}/{record.case}")[1]["causes"][0]
                == record.finding.causes[0]
            )
        if record.tensors and record.stage == "attention":
            assert torch.allclose(
                trace.attention_weights(record, head=1).sum(dim=1), torch.tensor(1.0).double()
            )
    assert len(toy_json("diff", STORED, STORED)[1]["layers"]) == 5


def test_weights_and_per_head_kv_follow_the_formula(run):
    trace = load_trace(run)
    record = next(trace.records("layers.1"))
    tensors, (key, value) = trace.tensors(record), trace.head_kv(record, head=2)
    assert torch.equal(value, tensors["value"][:, 1])
    logits = (tensors["query"][:, 2].double() @ key.double().T / 4).masked_fill(
        torch.ones(24, 24).triu(1) > 0, -torch.inf
    )
    torch.testing.assert_close(
        trace.attention_weights(record, 2, rows=[9, 3]), logits.softmax(-1)[[9, 3]]
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda x: x.replace(b"\n", b"\r\n"),
        lambda x: b"\xef\xbb\xbf" + x,
        lambda x: x + b"\n\n",
        lambda x: x.rstrip(),
    ],
    ids=["CRLF", "BOM", "blank lines", "no last newline"],
)
def test_files_that_an_editor_saved_read_the_same(run, save):
    before = toy_json("report", run)
    for file in run.glob("*.json*"):
        file.write_bytes(save(file.read_bytes()))
    assert toy_json("report", run) == before


def test_a_torn_last_line_is_dropped_but_a_damaged_middle_one_is_an_error(run):
    lines = (path := run / "records.jsonl").read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines)[:-20])
    assert len(load_trace(run).findings) == 2
    path.write_bytes(lines[0] + lines[1][:40] + b"\n" + lines[2])
    code, _, err = toy("report", run)
    assert code == 2
    assert "damaged at line 2" in err


def test_a_newer_format_is_refused(run):
    (run / "manifest.json").write_text(
        json.dumps({"format_version": 2, "layers": "in some new way"})
    )
    code, _, err = toy("report", run)
    assert code == 2
    assert "format version 2" in err


@pytest.fixture(scope="module")
def failing_run(tmp_path_factory):
    return samples.write(tmp_path_factory.mktemp("trace")).writer.path


@given(
    st.sampled_from(["manifest.json", "records.jsonl", "status.json"]),
    st.floats(0, 1),
    st.integers(0, 400),
    st.binary(max_size=4),
)
def test_damage_gives_one_line_or_the_bug_but_never_a_pass(
    failing_run, name, where, removed, inserted
):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(failing_run, Path(folder, "run")) / name
        data = path.read_bytes()
        path.write_bytes(
            data[: (start := int(where * len(data)))] + inserted + data[start + removed :]
        )
        code, _, err = toy("report", folder)
    assert (code, err.count("\n")) in ((1, 0), (2, 1))


def test_nothing_checked_is_never_a_pass(tmp_path):
    assert toy("report", tmp_path)[0] == 3
    recorder(tmp_path, samples.LAYERS)
    code, report = toy_json("report", tmp_path)
    assert (code, report["verdict"], report["checks"], len(report["layers"])) == (
        3,
        "unchecked",
        0,
        3,
    )
    assert toy("report", tmp_path / "missing")[0] == 2


def test_names_and_request_ids_stay_text(tmp_path):
    name = "\x1b[2J[bold]layer[/bold] :smile:"
    record = samples.record(sample := samples.case("scale"), request="id\r\x1b]0;title\x07")
    record.layer = name
    recorder(tmp_path, [Layer(name, "decoder", 0, 4)], model="[/oops]\x9b").add(record, sample)
    out = toy("report", tmp_path)[1]
    assert out.replace("\n", "").isprintable()
    assert "[bold]layer[/bold] :smile:" in out


def test_a_summary_holds_no_more_for_many_findings_than_for_few(run):
    lines = (run / "records.jsonl").read_bytes()

    def peak(copies):
        (run / "records.jsonl").write_bytes(lines * copies)
        tracemalloc.start()
        try:
            assert toy_json("report", run)[1]["checks"] == 3 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) * 2 > peak(10_000)


def test_report_loads_neither_torch_nor_vllm(run):
    script = "import sys, vllm_toy.cli.main as m; m.main(sys.argv[1:]); "
    script += "sys.exit(len({'torch', 'vllm'} & set(sys.modules)))"
    result = subprocess.run(
        [sys.executable, "-c", script, "report", run], capture_output=True, text=True
    )
    assert (result.returncode, "A bug in layers.2 (scale)" in result.stdout) == (0, True)
