import torch

from vllm_toy.settings import Settings
from vllm_toy.shadow.budget import TimeBudget
from vllm_toy.shadow.checker import Checker
from vllm_toy.shadow.context import Context
from vllm_toy.trace.recorder import Recorder
from vllm_toy.trace.schema import Manifest
from vllm_toy.trace.writer import TraceWriter


def recorder(folder, layers, max_bytes=2**30, model="model"):
    return Recorder(
        TraceWriter(folder, Manifest(model, "cpu", "float32", tuple(layers)), max_bytes)
    )


def shadow_context(folder, layers, share="all"):
    budget = TimeBudget(share)
    checker = Checker(recorder(folder, layers), Settings(), budget, torch.device("cpu"), rank=0)
    return Context(budget, checker, serving=True)
