"""What holds of the whole model's check under graphs, on either bed."""

import json

from tests.support.traces import toy_json


def assert_every_part_sound_by_path(trace, status):
    """After a flush, and before any fault."""
    (path,) = trace.glob("*/parts.json")
    assert json.loads(path.read_text())["method"] == "by_path"
    assert status["errors"] == 0
    assert status["part_tokens"] > 0, status
    assert "not_captured" not in status["part_skipped"], status
    parts = toy_json("report", trace)[1]["parts"]
    assert {part["verdict"] for part in parts} == {"rounding"}, parts
    assert all(part["checks"] for part in parts), parts
