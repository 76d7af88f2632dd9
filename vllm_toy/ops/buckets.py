"""The lengths to which images are padded on a device that compiles once per shape."""

# This many neighbouring images go as one batch if they share a bucket up to `LARGEST_BATCHED`.
# A batch is as long as a larger bucket, so only its attention has shapes of its own.
BATCH = 4
LARGEST_BATCHED = 1024


def bucket_for(num_patches: int) -> int:
    """Round up to 128 patches at first, and from 2,048 on to eight steps per doubling."""
    next_power_of_two = 2 ** (num_patches - 1).bit_length()
    step = max(128, next_power_of_two // 16)
    num_steps = (num_patches + step - 1) // step
    return num_steps * step


def buckets_up_to(max_patches: int) -> list[int]:
    buckets = [bucket_for(1)]
    while buckets[-1] < max_patches:
        buckets.append(bucket_for(buckets[-1] + 1))
    return buckets
