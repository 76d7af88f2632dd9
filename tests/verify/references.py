"""Runs and cases of the reference by itself, which need no engine."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.inputs import random_tokens
from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.oracle.modules.case import PartSpec, pack
from vllm_toy.oracle.modules.examination import Examination
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.layout import Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import Silence
from vllm_toy.reference.run import Observer, Run
from vllm_toy.reference.source import Formats, Source


def rewritten(source, folder, change, **config):
    """Copy a checkpoint, with other tensors and further settings."""
    folder.mkdir(exist_ok=True)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    stated = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))
    return folder


def in_float8(source, folder, is_undone=False):
    """Copy a checkpoint with its experts quantised, or with what that makes of them."""

    def quantise(tensors):
        for number, name in enumerate([name for name in tensors if ".experts." in name]):
            scale = torch.tensor([0.01 * (1 + number % 7)])
            levels = (tensors[name] / scale).to(torch.float8_e4m3fn)
            stored = {name: levels, f"{name}_scale": scale}
            tensors |= {name: levels.float() * scale} if is_undone else stored
        return tensors

    declared = {} if is_undone else {"quantization_config": {"quant_method": "fp8"}}
    return rewritten(source, folder, quantise, **declared)


def reference_of(folder, dtype="bfloat16", device="cpu", **formats):
    checkpoint = Checkpoint(Source(str(folder)))
    return ReferenceModel(checkpoint, Formats(dtype, **formats), device=device)


def text(length=40, seed=0):
    return {"input_ids": torch.tensor([random_tokens(length, seed=seed)])}


class Notes(Observer):
    def __init__(self):
        self.at = {}

    def visit(self, point, x):
        self.at[point] = x.flatten(0, -2).clone()


def run_of(inputs, observer, noise=None):
    return Run(inputs, torch.arange(inputs["input_ids"].shape[1]), noise or Silence(), observer)


def values_of(reference, inputs):
    """The exact run's `[rows, width]` at every point."""
    notes = Notes()
    reference.run([run_of(inputs, notes)])
    return notes.at


def batch_of(inputs):
    """A request whose logprobs name some tokens, and say nothing else."""
    length = inputs["input_ids"].shape[1]
    scores = Logprobs(
        torch.arange(length), torch.arange(8).repeat(length, 1), torch.zeros(length, 8)
    )
    return Batch.of_request(0, inputs, length, scores)


def diagnosis_of(reference, inputs, path, given, result, world_size=1):
    """Examine a part that was `given` some rows, and made `result` of them."""
    part = reference.modules.parts[path].id
    held = {Point(path, False): given, Point(path, True): result.bfloat16()}
    tensors = pack(batch_of(inputs), held, torch.ones(len(result), dtype=torch.bool))
    spec = PartSpec(
        source=reference.checkpoint.source,
        formats=reference.formats,
        part=path,
        kind=part.kind,
        point=str(Point(path, True)),
        layers=(part.layer,),
        prompt_length=inputs["input_ids"].shape[1],
        world_size=world_size,
    )
    return Examination(reference, tensors, spec).run().diagnosis
