import resource
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.shadows import recorder
from tests.support.traces import toy, toy_json
from tests.trace import samples
from vllm_toy import load_trace
from vllm_toy.errors import InputError
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.writer import prepare_directory


@pytest.mark.parametrize("fault", ["causal_dropped", "scale", "non_finite"])
def test_a_failure_is_saved_whole_and_shrunk_to_one_head(tmp_path, fault):
    sample, writing = samples.case(fault, length=200), recorder(tmp_path, samples.LAYERS)
    writing.add(record := samples.record(sample), sample)
    (read,) = trace = load_trace(tmp_path)
    assert read.finding == record.finding
    assert trace.tensors(read)["query"].shape == (200, 4, 16)
    small = load_case(file_of(read, read.case))
    assert small.tensors["query"].shape[0] <= 16
    assert small.tensors["query"].shape[1] == small.tensors["key"].shape[1] == 1
    assert (small.judge().causes[0], small.judge().worst.head) == (fault, record.finding.worst.head)


def test_a_pass_keeps_no_tensors_and_says_how_to_get_them(tmp_path):
    recorder(tmp_path, samples.LAYERS).add(samples.record(sample := samples.case()), sample)
    (record,) = trace = load_trace(tmp_path)
    with pytest.raises(InputError, match="--toy-shadow-tensors"):
        trace.tensors(record)


def test_two_writers_share_the_cap_and_still_keep_the_first_failure_of_each_kind(tmp_path):
    writers = [recorder(tmp_path, samples.LAYERS, max_bytes=2**20) for _ in range(2)]
    passing = samples.record(sound := samples.case())
    for index in range(2000):
        passing.tensors = None
        writers[index % 2].add(passing, sound, keep=True)
    assert all(writer.status.unrecorded for writer in writers)
    for fault in ("scale", "causal_dropped", "non_finite"):
        for _ in range(5):
            writers[0].add(samples.record(sample := samples.case(fault)), sample)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 2**20
    assert [record.finding.causes[0] for record in load_trace(tmp_path) if record.case] == [
        "scale",
        "causal_dropped",
        "non_finite",
    ]


def test_a_full_disk_leaves_no_half_line_and_hides_no_bug(tmp_path):
    writing = samples.write(tmp_path, [None, None])
    size, limits = (
        (writing.writer.path / "records.jsonl").stat().st_size,
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    failing = samples.record(sample := samples.case("scale"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 50, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writing.add(failing, sample)
        writing.writer.write_status(writing.status)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writing.add(samples.record(sample := samples.case()), sample)
    code, report = toy_json("report", tmp_path)
    assert (code, report["verdict"], report["checks"], report["unrecorded"]) == (1, "bug", 3, 1)


WRITE_FOREVER = """
import itertools, sys
from tests.trace import samples
recorder, case = samples.write(sys.argv[1], []), samples.case()
record = samples.record(case)
for count in itertools.count(1):
    record.tensors = None
    recorder.add(record, case, keep=True)
    print(count, flush=True)
"""


def test_a_live_trace_can_be_reported_and_kill_9_loses_at_most_the_last_record(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITE_FOREVER, tmp_path], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            counts = [process.stdout.readline() for _ in range(50)]
            assert toy("report", tmp_path, "--min-coverage", 0.3)[0] == 0
        finally:
            process.send_signal(signal.SIGKILL)
        written = int([*counts, *process.stdout][-1])
    records = list(trace := load_trace(tmp_path))
    assert len(records) in (written, written + 1)
    assert trace.tensors(records[-1])["output"].shape == (24, 4, 16)


def test_runs_merge_by_being_copied_and_a_second_copy_counts_once(tmp_path):
    for node in ("one", "two"):
        samples.write(tmp_path / node)
        shutil.copytree(tmp_path / node, tmp_path / "merged", dirs_exist_ok=True)
    shutil.copytree(tmp_path / "two", tmp_path / "merged" / "two")
    assert toy_json("report", tmp_path / "merged")[1]["checks"] == 6


def test_an_unwritable_directory_is_refused_with_the_reason(tmp_path):
    (file := tmp_path / "file").touch()
    for path, reason in ((file, "it is a file"), (file / "below", "Not a directory")):
        with pytest.raises(InputError, match=reason):
            prepare_directory(path)
