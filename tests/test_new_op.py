"""An op defined in this file alone is judged, recorded, reported, saved and replayed."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support.shadows import recorder
from tests.support.traces import toy, toy_json
from vllm_toy import Finding, Verdict, html_report, load_trace
from vllm_toy.errors import InputError
from vllm_toy.oracle import registry
from vllm_toy.oracle.arguments import keyword, parse_keywords, real
from vllm_toy.oracle.finding import Location, Numbering
from vllm_toy.oracle.op import Case, Op
from vllm_toy.trace.case_files import load_case
from vllm_toy.trace.schema import Layer, Record


@dataclass(frozen=True)
class AffineSpec:
    gain: float = keyword(real, 1.0)
    bias: torch.Tensor | None = None


class Affine(Op):
    """`y = gain * x + bias`, on `[rows, channels]`."""

    name = "affine"
    spec_type = AffineSpec

    def judge(self, case, progress):
        x, y = case.pick("x", "y")
        ratios = (y - (case.spec.gain * x + case.spec.bias)).norm(dim=1) / 1e-4
        is_wrong = bool(ratios.max() > 1)
        return Finding(
            Verdict.BUG if is_wrong else Verdict.ROUNDING,
            causes=("affine_off",) if is_wrong else (),
            worst=Location(0, 0, case.numbering.row + int(ratios.argmax())),
            budget_ratio=float(ratios.max()),
            rows=len(x),
        )

    def cuts(self, case, worst):
        row = {name: x[worst.row, None] for name, x in case.tensors.items()}
        yield Case(self, row, case.spec, Numbering(row=case.numbering.row + worst.row))


AFFINE = Affine()


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(registry.OPS, "affine", None)  # So that it is removed afterwards.
    registry.register(registry.OpEntry("affine", "affine map", f"{__name__}:AFFINE"))


@pytest.fixture
def trace(registered, tmp_path):
    """A sound call in one layer, and in the other a call with a wrong row 5."""
    layers = [Layer(name, "decoder", index, 1) for index, name in enumerate(("sound", "faulty"))]
    writing = recorder(tmp_path, layers)
    spec = parse_keywords(AffineSpec, {"gain": 2, "bias": torch.randn(4)})
    for layer in layers:
        x = torch.randn(8, 4)
        y = 2 * x + spec.bias
        y[5] += layer.name == "faulty"
        case = Case(registry.op_named("affine"), {"x": x, "y": y}, spec, Numbering())
        writing.add(Record(layer.name, layer.kind, "affine", "prefill", case.judge()), case)
    writing.writer.write_status(writing.status)
    return tmp_path


def saved_case(trace):
    (failure,) = [record for record in load_trace(trace) if record.failed]
    return Path(failure.run, failure.case)


def test_it_is_reported(trace):
    code, report = toy_json("report", trace)
    assert code == 1
    assert [(layer["verdict"], layer["causes"]) for layer in report["layers"]] == [
        ("rounding", []),
        ("bug", ["affine_off"]),
    ]
    text = toy("report", trace)[1]
    assert "faulty, prefill affine map, head 0, row 5" in text
    assert f"vllm-toy check {saved_case(trace)}" in text
    assert "affine_off" in html_report(trace).html


def test_its_failure_is_shrunk_saved_and_replayed(trace):
    case = load_case(saved_case(trace))
    assert (case.spec.gain, case.spec.bias.shape, case.tensors["x"].shape) == (2, (4,), (1, 4))
    code, finding = toy_json("check", saved_case(trace))
    assert (code, finding["causes"], finding["worst"]["row"]) == (1, ["affine_off"], 5)


def test_its_keywords_are_checked_at_the_door():
    with pytest.raises(InputError, match="did you mean 'gain'"):
        parse_keywords(AffineSpec, {"gains": 2})
    with pytest.raises(InputError, match="gain must be a finite number"):
        parse_keywords(AffineSpec, {"gain": "large"})


def test_without_the_op_its_case_is_refused_by_name(trace):
    path = saved_case(trace)
    del registry.OPS["affine"]
    code, _, error = toy("check", path)
    assert code == 2
    assert "'affine' is not understood" in error
    code, text, _ = toy("report", trace)
    assert code == 1
    assert "not understood" in text
