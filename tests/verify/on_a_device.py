"""Checks that a reference on a device does what the CPU's does.

As a script it takes a device and checkpoints' folders, so that it can run on a bed.
"""

import sys

import torch
from PIL import Image

from tests.verify.references import (
    Notes,
    batch_of,
    diagnosis_of,
    reference_of,
    run_of,
    text,
    values_of,
)
from vllm_toy.oracle.modules.activations import Activations
from vllm_toy.oracle.modules.replay import Replay
from vllm_toy.reference.layout import PartKind, Point
from vllm_toy.reference.media_files import Media

_EXAMINED = (PartKind.ATTENTION, PartKind.MLA, PartKind.LINEAR_ATTENTION, PartKind.EXPERTS)


def _inputs(reference):
    reader = reference.checkpoint.media_reader
    if reader is None:
        return text()
    pixels = torch.randint(256, (56, 84, 3), generator=torch.Generator().manual_seed(0))
    images = [Media.from_image(Image.fromarray(pixels.byte().numpy()))]
    question = "What does this picture show?"
    if reference.checkpoint.config.model_type.startswith("qwen"):
        return reader.inputs(f"<|vision_start|><|image_pad|><|vision_end|>{question}", images)
    return reader.inputs(reader.question(question, images), images)


def assert_same(got, expected, most=1e-3):
    assert got.device.type == "cpu"
    assert (got - expected).norm() <= most * expected.norm()


class _Meddling(Notes):
    """Changes the run in every way that an observer can."""

    def __init__(self):
        super().__init__()
        self._count = 0

    def visit(self, point, x):
        super().visit(point, x)
        x[..., :1].mul_(torch.tensor([0.5]))

    def supplied(self, call):
        self._count += 1
        shape = (*call.query.transpose(1, 2).shape[:3], call.value.shape[3])
        return torch.full(shape, 0.25) if self._count == 2 else None

    def attending(self, call):
        return call._replace(query=call.query * torch.tensor([0.5]))

    def attended(self, call):
        call.output.mul_(torch.tensor([2.0]))


def _check_observers(on_device, on_cpu, inputs):
    got, expected = _Meddling(), _Meddling()
    with torch.inference_mode():
        on_device.run([run_of(inputs, got)])
    on_cpu.run([run_of(inputs, expected)])
    assert list(got.at) == list(expected.at)
    for point, x in expected.at.items():
        assert_same(got.at[point], x)


def _check_noise_and_routing(on_device, on_cpu, inputs):
    def compared(reference):
        noisy = [reference.roundings] * 2
        replay = Replay(reference, batch_of(inputs), Activations(), noisy, num_rerouted=2)
        return replay.run().comparisons[-1]

    got, expected = compared(on_device), compared(on_cpu)
    assert_same(got.expected, expected.expected)
    for one, other in zip(got.deviations, expected.deviations, strict=True):
        assert 1 / 3 < (one / other).median() < 3  # A GPU may order the rows otherwise.
    assert bool(got.choices) == on_cpu.modules.has_router
    for one, other in zip(got.choices, expected.choices, strict=True):
        assert_same(one.scores.nan_to_num(0, 0, 0), other.scores.nan_to_num(0, 0, 0))
        assert {one.picked.device.type, one.rivals.device.type} == {"cpu"}


def _check_diagnosis(on_device, on_cpu, inputs):
    at = values_of(on_cpu, inputs)
    parts = [part.id for part in on_cpu.modules.parts.values() if part.id.kind in _EXAMINED]
    by_kind = {(on_cpu.modules.has_tokens(x.name), x.kind): x.name for x in reversed(parts)}
    for path in by_kind.values():
        given, result = at[Point(path, False)], at[Point(path, True)]
        assert diagnosis_of(on_device, inputs, path, given, result).verdict == "rounding"
        found = diagnosis_of(on_device, inputs, path, given, 1.3 * result)
        assert (found.verdict, found.causes[0]) == ("bug", "gain"), found
        assert "broke off" not in str(found)


def check(folder, device, **formats):
    on_device, on_cpu = (reference_of(folder, device=x, **formats) for x in (device, "cpu"))
    assert {x.device.type for x in on_device.model.parameters()} == {torch.device(device).type}
    inputs = _inputs(on_cpu)
    _check_observers(on_device, on_cpu, inputs)
    _check_noise_and_routing(on_device, on_cpu, inputs)
    if not formats:
        _check_diagnosis(on_device, on_cpu, inputs)
    for reference in (on_device, on_cpu):
        reference.weights.columns = torch.tensor([3, 7])
    logits = [values_of(x, inputs)[x.output_point] for x in (on_device, on_cpu)]
    assert_same(*logits)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        check(each, sys.argv[1])
