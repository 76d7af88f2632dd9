"""What Gaudi would compile and compute for random requests. It counts, and needs no card."""

import random

from scripts.benchmarks.measuring import print_table
from vllm_toy.ops.hpu import bucket_for, buckets_up_to

WIDTH, MLP_WIDTH, MAX_SIDE, ITEM_BYTES = 1024, 4096, 110, 2


def block_flops(patches: int) -> int:
    return 2 * patches * WIDTH * (4 * WIDTH + 3 * MLP_WIDTH) + 4 * patches**2 * WIDTH


def main() -> None:
    draw = random.Random(0)
    requests = [
        [draw.randint(1, MAX_SIDE) * draw.randint(1, MAX_SIDE) for _ in range(draw.randint(1, 8))]
        for _ in range(1000)
    ]
    needed = sum(block_flops(image) for images in requests for image in images)
    padded = [bucket_for(image) for images in requests for image in images]
    packed = [sum(images) for images in requests]
    warmed = set(buckets_up_to(MAX_SIDE**2))
    print(f"1,000 requests of 1 to 8 images, each side 1 to {MAX_SIDE} patches; bfloat16\n")
    print_table(
        ["Per block", "Buckets with a key mask", "One dense mask"],
        [
            ["Shapes to compile", f"{len(warmed)}", f"{len(set(packed))}"],
            ["Of those, after warm-up", f"{len(set(padded) - warmed)}", "as they come"],
            [
                "FLOPs over what the images need",
                *(f"{sum(map(block_flops, calls)) / needed:.3f}" for calls in (padded, packed)),
            ],
            ["Largest mask, bytes", f"{max(padded):,}", f"{max(packed) ** 2 * ITEM_BYTES:,}"],
            [
                "Calls at the 2 GiB limit",
                *(
                    f"{sum(size**2 * ITEM_BYTES >= 2**31 for size in calls)}"
                    for calls in (padded, packed)
                ),
            ],
        ],
    )


if __name__ == "__main__":
    main()
