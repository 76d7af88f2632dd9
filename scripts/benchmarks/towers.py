"""Qwen2.5-VL's, Qwen3-VL's and SigLIP's towers beside stock vLLM's, at their released widths."""

import argparse
import time

import torch

from scripts.benchmarks import peers
from scripts.benchmarks.measuring import interleave, print_hardware, print_table, ratio
from scripts.benchmarks.tower_sizes import NAMES, RELEASED
from tests.support.modules import holder, replaced, tower_inputs, vllm_context
from vllm_toy.host import layers

TARGETS = {torch.float32: 1.05, torch.bfloat16: 1.2}


def speed_up(kind: str, dtype: torch.dtype, arguments: argparse.Namespace) -> str:
    stock = holder(kind, dtype, **RELEASED[kind])
    ours = replaced(holder(kind, dtype, **RELEASED[kind]))
    for model in (stock, ours):  # As the host platform does.
        layers.widen_convolutions(model)
        if layers.can_pack_weights():
            layers.pack_weights(model)
    sizes = [(1, *grid) for grid in peers.EIGHT_IMAGES[: arguments.images]]
    inputs = tower_inputs(stock, sizes, dtype)
    work = {"ours": lambda: ours.tower(*inputs), "stock": lambda: stock.tower(*inputs)}
    # Sharp attention lets rounding grow from layer to layer.
    peers.assert_agree(work["ours"](), work["stock"](), roundoffs=64)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds = interleave(work, arguments.rounds, clock)
    return ratio(seconds["stock"], seconds["ours"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--images", type=int, choices=range(1, 9), default=8)
    parser.add_argument("--towers", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    with vllm_context(), torch.inference_mode():
        rows = [
            [NAMES[kind], *(speed_up(kind, dtype, arguments) for dtype in TARGETS)]
            for kind in arguments.towers
        ]
    print_hardware()
    columns = [f"Speed-up in {dtype} (target {target})" for dtype, target in TARGETS.items()]
    print_table([f"Tower, {arguments.images} images", *columns], rows)


if __name__ == "__main__":
    main()
