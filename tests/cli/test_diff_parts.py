"""`vllm-toy diff` on the parts and the logits."""

import re
from xml.etree import ElementTree

import pytest

from tests.support.traces import toy, toy_json
from tests.trace.launches import launch
from tests.trace.passes import PARTS, add_rows, failure, with_parts


def record(folder, failures=(), faults=None, **options):
    recorder = with_parts(folder, failures, faults=faults)
    add_rows(recorder, range(12), **options)
    return recorder


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    record(folder)
    return folder


def test_rows_are_matched_by_key_however_they_were_batched(sound, tmp_path):
    recorder = with_parts(tmp_path)
    for positions in ([7, 2, 11], [0], [5, 6, 1]):
        add_rows(recorder, positions)
    code, diff = toy_json("diff", sound, tmp_path)
    assert (code, diff["missing"], diff["parts_left_out"]) == (0, [], [])
    assert [part["name"] for part in diff["parts"]] == [part.name for part in PARTS]
    assert [part["rows"] for part in diff["parts"][-2:]] == [7, 4]
    assert "14 of 14 parts, with the logits" in diff["summary"]
    assert not any("attention only" in line for line in (diff["covered"], *diff["left_out"]))


@pytest.mark.parametrize("name", ["embed", "layers.3.mlp", "logits"])
def test_a_fault_outside_attention_is_found(sound, tmp_path, name):
    record(tmp_path / "b", gains={name: 1.01})
    code, diff = toy_json("diff", sound, tmp_path / "b", "--junit", tmp_path / "out.xml")
    assert (code, diff["first"], diff["first_layer"]) == (1, name, None)
    assert f"part at {name}. Its outputs differ by 0.01," in diff["summary"]
    cases = ElementTree.parse(tmp_path / "out.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == [f"part {name}", "verdict"]


@pytest.mark.parametrize(
    ("gains", "first"),
    [
        ({"layers.1.mlp": 1.01, "logits": 5}, "layers.1.mlp"),
        ({"layers.2.norm": 1.01, "logits": 5}, "layers.2.norm"),
        ({"layers.2.attn": 1.01, "logits": 5}, "layers.2"),
    ],
)
def test_the_first_and_the_largest_difference_are_named(sound, tmp_path, gains, first):
    record(tmp_path, faults={2: "gain"}, gains=gains)
    code, out, _ = toy("diff", sound, tmp_path)
    assert code == 1
    assert f"The traces part at {first}. " in out
    assert re.search(r"in attention is 0\.09\d*, at layers\.2\. ", out)
    assert "in a part is 1.1, at logits." in out


def test_a_prompt_that_is_sent_again_is_compared_again(sound, tmp_path):
    add_rows(record(tmp_path), [6], gains={"logits": 1.01})
    assert toy("diff", sound, tmp_path)[0] == toy("diff", tmp_path, sound)[0] == 1


def test_a_repeat_of_one_row_with_its_wider_limit_hides_no_failure(sound, tmp_path):
    def limit_for(positions, folder):
        add_rows(with_parts(folder), positions)
        return toy_json("diff", sound, folder)[1]["parts"][0]["limit"]

    of_all, of_one = limit_for(range(12), tmp_path / "all"), limit_for([6], tmp_path / "one")
    step = (of_one - of_all) / 3
    recorder = record(tmp_path / "b", gains={"embed": 1 + of_all + step})
    add_rows(recorder, [6], gains={"embed": 1 + of_all + 2 * step})
    assert toy_json("diff", sound, tmp_path / "b")[1]["first"] == "embed"


def test_what_one_side_lacks_is_listed(sound, tmp_path):
    record(tmp_path / "compiled", seen=["logits"])
    code, diff = toy_json("diff", sound, tmp_path / "compiled")
    assert (code, len(diff["parts"]), len(diff["parts_left_out"])) == (0, 1, 13)
    assert any("and 7 more (its output is missing from B)" in x for x in diff["left_out"])
    assert [each["reason"] for each in diff["unchecked"]] == ["side_lacks_rows"] * 13
    launch(tmp_path / "old")
    code, diff = toy_json("diff", tmp_path / "old", sound)
    assert (code, diff["parts"]) == (0, [])
    assert "attention only" in diff["summary"]
    assert diff["parts_left_out"][-1]["reason"].startswith("missing from A, because ")


@pytest.mark.parametrize("seen", [None, ["logits"]])
def test_a_sides_own_bug_in_a_part_counts(sound, tmp_path, seen):
    record(tmp_path, [failure("layers.1.mlp")], seen=seen)
    code, diff = toy_json("diff", sound, tmp_path)
    assert code == 1
    assert "layers.1.mlp" in diff["summary"]
    assert "B's own check of it says bug (gain)" in diff["summary"]


def test_a_lost_file_is_named_and_a_damaged_one_refused(sound, tmp_path):
    file = max(record(tmp_path).writer.path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-9])
    code, _, err = toy("diff", sound, tmp_path)
    assert (code, f"cannot read {file}" in err) == (2, True)
    file.unlink()
    diff = toy_json("diff", sound, tmp_path)[1]
    assert "attention only" in diff["summary"]
    assert "1 of the files" in diff["missing"][0]
