"""Our towers beside vllm-gaudi's on the Gaudi bed, at released widths. It only counts.

Run it as `scripts/gaudi_bed.sh python -m scripts.benchmarks.gaudi_towers`.
"""

import argparse
import ctypes
import random
from typing import Any

import torch
from torch import nn

from scripts.benchmarks.measuring import print_table
from scripts.benchmarks.op_counts import OpCounts
from scripts.benchmarks.tower_sizes import NAMES, PIXTRAL, RELEASED
from tests.gaudi.modules import gaudi_context, gaudis_tower, run_tower
from tests.support.modules import replaced
from vllm_toy.integration.towers import Grid, find_towers

KINDS = {"pixtral": "Pixtral"} | {kind: name for kind, name in NAMES.items() if kind != "siglip"}
MAX_SIDE = 96  # In patches.
MAX_IMAGES = 4
MAX_TILES = 17  # Of an image, in SmolVLM.
_M_MMAP_THRESHOLD = -3

Request = list[Grid]


def draw_requests(kind: str, count: int) -> list[Request]:
    draw = random.Random(0)

    def image() -> list[Grid]:
        if kind == "idefics":
            return [(32, 32)] * draw.randint(1, MAX_TILES)
        return [(2 * draw.randint(4, MAX_SIDE // 2), 2 * draw.randint(4, MAX_SIDE // 2))]

    images = [[image() for _ in range(draw.randint(1, MAX_IMAGES))] for _ in range(count)]
    return [[grid for each in request for grid in each] for request in images]


def needed_flops(model: nn.Module, requests: list[Request]) -> int:
    """Those of the matrix products and of attention, without any padding or masked key."""
    (tower,) = find_towers(model)
    grids = [grid for request in requests for grid in request]
    patches = sum(rows * columns for rows, columns in grids)
    flops = 0
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "pos" not in name:
            flops += 2 * weight.numel() * (patches // 4 if "merger" in name else patches)
    for layer in tower.layers():
        pairs = sum(length**2 for grid in grids for length in tower.seq_lens(layer, grid))
        flops += 4 * pairs * layer.num_heads * layer.head_size
    return flops


def measure(kind: str, requests: list[Request], is_ours: bool) -> list[str]:
    from habana_frameworks.bed import counters

    sizes: dict[str, Any] = PIXTRAL | {"image_size": 16 * MAX_SIDE}
    model = gaudis_tower(kind, blank=True, **RELEASED.get(kind, sizes))
    needed = needed_flops(model, requests)
    counts = OpCounts()
    if is_ours:
        with counts:
            replaced(model).tower.warm_up(lambda: MAX_SIDE**2 // 4)
    warmed = set(counts.shapes)
    counts.flops = counts.largest_bytes = 0
    counters.reset()
    with counts:
        for request in requests:
            run_tower(model, request, fill=torch.empty)
    later = counts.shapes - warmed
    only_ops = ", ".join(sorted({name.partition("::")[2] for name, _ in later}))
    return [
        KINDS[kind],
        "ours" if is_ours else "vllm-gaudi",
        f"{len(counts.shapes):,}",
        (f"{len(later)} ({only_ops})" if later else "0") if is_ours else "-",
        f"{counters.reads():,}",
        f"{counts.largest_bytes / 2**20:,.0f}",
        f"{counts.flops / needed:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--towers", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    if not hasattr(torch, "hpu"):
        raise SystemExit("Nothing was counted: start this through scripts/gaudi_bed.sh.")
    # Large tensors are never written. Kept off the heap, they take no memory.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    with gaudi_context(), torch.no_grad():
        rows = [
            measure(kind, draw_requests(kind, arguments.requests), is_ours)
            for kind in arguments.towers
            for is_ours in (False, True)
        ]
    print(f"{arguments.requests} requests of 1 to {MAX_IMAGES} images; bfloat16\n")
    costs = ["Shapes", "New after warm-up", "Reads", "Largest tensor, MiB", "FLOPs over needed"]
    print_table(["Tower", "Whose", *costs], rows)


if __name__ == "__main__":
    main()
