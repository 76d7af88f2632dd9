"""The CPU back end and the tower beside their peers, at Pixtral-12B's sizes."""

import argparse
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, PixtralVisionConfig

from scripts.benchmarks import peers
from scripts.benchmarks.measuring import (
    interleave,
    peak_extra_mib,
    print_hardware,
    print_table,
    ratio,
)
from scripts.benchmarks.tower_sizes import PIXTRAL as SIZES
from tests.support.checkpoints import randomise
from tests.support.modules import pixels, stock_tower, vllm_context
from vllm_toy import ops
from vllm_toy.models.pixtral import replace_tower

Work = Callable[[], object]
Row = tuple[str, str, str]  # The work, the peer, and the speed-up.


def _joined(result: object) -> Tensor:
    return result if isinstance(result, Tensor) else torch.cat([x.flatten(0, -2) for x in result])


def race(
    name: str, ours: Work, others: dict[str, Work], rounds: int, roundoffs: float = 8
) -> Iterator[Row]:
    for run in others.values():
        peers.assert_agree(_joined(ours()).flatten(), _joined(run()).flatten(), roundoffs)
    seconds = interleave({"ours": ours, **others}, rounds)
    for peer in others:
        yield name, peer, ratio(seconds[peer], seconds["ours"])


def attention(dtype: torch.dtype, rounds: int) -> Iterator[Row]:
    query, key, value, table = peers.inputs(peers.EIGHT_IMAGES, dtype)
    seq_lens = peers.lengths(peers.EIGHT_IMAGES)
    mask, images = (
        peers.block_mask(seq_lens, query),
        list(zip(*(x.split(seq_lens) for x in (query, key, value)), strict=True)),
    )
    others = {
        "one dense block mask": lambda: peers.sdpa(query, key, value, mask),
        "bare SDPA per image": lambda: [peers.sdpa(*image) for image in images],
    }
    yield from race(
        "Attention, eight images",
        lambda: ops.packed_attention(query, key, value, seq_lens),
        others,
        rounds,
    )
    yield from race(
        "RoPE and attention, eight images",
        lambda: ops.packed_attention(*ops.apply_rotary_emb_vit(query, key, table), value, seq_lens),
        {
            "dense mask, unfused RoPE": lambda: peers.sdpa(
                *(peers.unfused_rope(x, table) for x in (query, key)), value, mask
            )
        },
        rounds,
    )


def rope(dtype: torch.dtype, interleaved: bool, rounds: int) -> Iterator[Row]:
    from vllm.model_executor.models import pixtral

    query, key, _, table = peers.inputs([(64, 64)], dtype)
    cos, sin = table.chunk(2, dim=-1)
    pairs, halves = (
        torch.stack([cos, sin], dim=-1),
        [torch.cat([x, x], dim=-1).to(dtype) for x in (cos, sin)],
    )

    def stock() -> object:
        if interleaved:
            return pixtral.apply_rotary_emb_vit(query[None], key[None], pairs)
        rotated = pixtral.apply_rotary_pos_emb(
            *(x[None].transpose(1, 2) for x in (query, key)), *halves, unsqueeze_dim=0
        )
        return [x.transpose(1, 2).contiguous() for x in rotated]

    others = {
        "stock vLLM": stock,
        "unfused real form": lambda: [
            peers.unfused_rope(x, table, interleaved) for x in (query, key)
        ],
    }
    name = f"RoPE in {'pairs' if interleaved else 'halves'}, one 64x64 image"
    yield from race(
        name, lambda: ops.apply_rotary_emb_vit(query, key, table, interleaved), others, 5 * rounds
    )


def tower(
    dtype: torch.dtype, form: str, grids: list[tuple[int, int]], rounds: int
) -> Iterator[Row]:
    stock, ours, images = (
        stock_tower(form, dtype, **SIZES),
        stock_tower(form, dtype, **SIZES),
        pixels(grids, 16, dtype),
    )
    others: dict[str, Work] = {"stock vLLM": lambda: stock(images)}
    if form == "hf":
        theirs = randomise(AutoModel.from_config(PixtralVisionConfig(**SIZES), dtype=dtype))
        for each in (stock, ours):
            each.load_weights(theirs.state_dict().items())
        padded = torch.stack([F.pad(x, (0, 512 - x.shape[2], 0, 512 - x.shape[1])) for x in images])
        others["transformers"] = lambda: (
            theirs(padded, image_sizes=[x.shape[1:] for x in images]).last_hidden_state
        )
    replace_tower(ours)
    name = f"Tower, {'Mistral' if form == 'mistral' else 'Hugging Face'} format, "
    name += "eight images" if len(grids) > 1 else "one 64x64 image"
    yield from race(name, lambda: ours(images), others, rounds, roundoffs=24)


def matmul_share(dtype: torch.dtype, rounds: int) -> Iterator[Row]:
    """The tower beside as many FLOPs of plain matrix products."""
    replace_tower(ours := stock_tower("mistral", dtype, **SIZES))
    images, lengths = pixels(peers.EIGHT_IMAGES, 16, dtype), peers.lengths(peers.EIGHT_IMAGES)
    weights = sum(weight.numel() for weight in ours.parameters())
    attended = SIZES["num_hidden_layers"] * SIZES["hidden_size"] * sum(n * n for n in lengths)
    left, right, product = torch.randn(3, 2048, 2048).to(dtype)
    products = (sum(lengths) * weights + 2 * attended) / 2048**3

    def multiply() -> None:
        for _ in range(round(products)):
            torch.mm(left, right, out=product)

    seconds = interleave({"ours": lambda: ours(images), "matmul": multiply}, rounds)
    needed = [each * products / round(products) for each in seconds["matmul"]]
    yield "Tower, eight images", "its FLOPs at the matmul rate", ratio(needed, seconds["ours"])


def scaling() -> None:
    replace_tower(ours := stock_tower("mistral", torch.bfloat16, **SIZES))
    ours(pixels(peers.EIGHT_IMAGES, 16, torch.bfloat16))
    measured = []
    for copies in (1, 10) * 3:
        images = pixels(peers.EIGHT_IMAGES * copies, 16, torch.bfloat16)
        start = time.perf_counter()
        with peak_extra_mib() as memory:
            ours(images)
        measured.append((time.perf_counter() - start, memory[0]))
    seconds, memory = zip(*measured, strict=True)
    print(f"80 images over 8, bfloat16 tower: time {ratio(seconds[1::2], seconds[::2])}")
    print(f"Peak extra memory: {max(memory[::2]):.0f} MiB for 8, {max(memory[1::2]):.0f} for 80")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, columns = parser.parse_args().rounds, []
    with vllm_context(), torch.inference_mode():
        for dtype in (torch.float32, torch.bfloat16):
            columns.append(
                [
                    *attention(dtype, rounds),
                    *rope(dtype, True, rounds),
                    *rope(dtype, False, rounds),
                    *tower(dtype, "mistral", peers.EIGHT_IMAGES, rounds),
                    *tower(dtype, "mistral", [(64, 64)], rounds),
                    *tower(dtype, "hf", peers.EIGHT_IMAGES, rounds),
                    *matmul_share(dtype, rounds),
                ]
            )
        print_hardware()
        rows = [[*first, second[2]] for first, second in zip(*columns, strict=True)]
        print_table(["Work", "Peer", "Speed-up in float32 (range)", "In bfloat16"], rows)
        scaling()


if __name__ == "__main__":
    main()
