import pytest

from tests.support.traces import toy


@pytest.mark.parametrize("contents", [None, b"", b"not a picture"])
def test_a_bad_picture_is_refused_before_any_engine_starts(tmp_path, contents):
    if contents is not None:
        (tmp_path / "cat.png").write_bytes(contents)
    code, _, err = toy("demo", "--image", tmp_path / "cat.png")
    assert (code, err.count("\n"), "cat.png as a picture" in err) == (2, 1, True)
