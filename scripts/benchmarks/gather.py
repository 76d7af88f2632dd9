"""What the gather adds to a decode step in a CUDA graph. It needs torch and Triton, and no vLLM.

The step is only the matrix products of a model of Llama 3 8B's size, so a real one is longer, and
the gather's share of it smaller.
"""

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import linear

from scripts.benchmarks.measuring import interleave, print_table, ratio
from vllm_toy.ops.gather import CopyRows, Gather, Widths, copy_with_torch

LAYERS = 32
HIDDEN = 4096
INTERMEDIATE = 14336
WIDTHS = Widths(query=4096, key=1024, value=1024, output=4096)
ROOM = 64
REPLAYS = 50
ROUNDS = 9

Weights = list[list[torch.Tensor]]


def random_weights() -> Weights:
    shapes = (
        (sum(WIDTHS[:3]), HIDDEN),
        (HIDDEN, WIDTHS.output),
        (2 * INTERMEDIATE, HIDDEN),
        (HIDDEN, INTERMEDIATE),
    )
    return [[torch.randn(shape) * shape[1] ** -0.5 for shape in shapes] for _ in range(LAYERS)]


def step(x: torch.Tensor, weights: Weights, gathers: list[Gather]) -> None:
    for index, (qkv, out, up, down) in enumerate(weights):
        query, key, value = linear(x, qkv).split(list(WIDTHS[:3]), dim=1)
        if gathers:
            gathers[index].take_inputs(query, key, value)
            gathers[index].take_output(query)
        x = linear(linear(linear(query, out), up)[:, :INTERMEDIATE], down)


def captured(
    batch: int, weights: Weights, copy: CopyRows | None, tokens: int
) -> Callable[[], None]:
    x = torch.randn(batch, HIDDEN)
    gathers = [Gather(ROOM, WIDTHS, x.dtype, x.device, copy) for _ in weights] if copy else []
    for gather in gathers:
        gather.select([slice(0, tokens)])
    run = functools.partial(step, x, weights, gathers)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay(keep_alive: object = run) -> None:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()

    return replay


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("Nothing was measured: torch finds no CUDA device.")
    from vllm_toy.ops.triton_kernels import copy_with_triton

    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; bfloat16\n")
    torch.set_default_dtype(torch.bfloat16)
    rows = []
    with torch.device("cuda"), torch.inference_mode():
        weights = random_weights()
        for batch in (1, 32, 256):
            work = {
                "plain": captured(batch, weights, None, 0),
                "idle": captured(batch, weights, copy_with_triton, 0),
                "full": captured(batch, weights, copy_with_triton, min(batch, ROOM)),
                "torch": captured(batch, weights, copy_with_torch, min(batch, ROOM)),
            }
            interleave(work, 1)
            seconds = interleave(work, ROUNDS)
            plain = seconds.pop("plain")
            rows.append([str(batch), *(ratio(each, plain) for each in seconds.values())])
    print("Time of a step over that without the gather: median (range)\n")
    print_table(["Batch", "No token chosen", "Buffers full", "The same in torch's ops"], rows)


if __name__ == "__main__":
    main()
