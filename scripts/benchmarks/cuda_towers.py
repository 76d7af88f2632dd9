"""Whole towers on a GPU beside transformers', in bfloat16. It needs vLLM, for their modules."""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModel, PixtralVisionConfig
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl

from scripts.benchmarks import peers
from scripts.benchmarks.measuring import interleave, print_table, ratio
from scripts.benchmarks.tower_sizes import NAMES, PIXTRAL, RELEASED
from tests.support.checkpoints import randomise
from tests.support.modules import holder, pixels, replaced, stock_tower, tower_inputs, vllm_context
from tests.support.vision_checkpoints import randomise_vision
from vllm_toy.models.pixtral import replace_tower

DTYPE = torch.bfloat16
# AutoModel lacks the first in transformers 5.16.
QWENS = {
    "qwen2_5": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
    "qwen3": modeling_qwen3_vl.Qwen3VLVisionModel,
}
Grids = list[tuple[int, int]]
Rivals = dict[str, Callable[[], Tensor]]


def pixtral(grids: Grids, device: str, attention: str) -> Rivals:
    config = PixtralVisionConfig(**PIXTRAL)
    theirs = randomise(AutoModel.from_config(config, dtype=DTYPE, attn_implementation=attention))
    ours = replace_tower(stock_tower("hf", DTYPE, **PIXTRAL))
    ours.load_weights(theirs.state_dict().items())
    ours.to(device)
    theirs.to(device)
    images = [image.to(device) for image in pixels(grids, PIXTRAL["patch_size"], DTYPE)]

    def one_by_one() -> Tensor:
        """Its best case: packed together, images cost it a dense mask."""
        outputs = [theirs(image[None], image_sizes=[image.shape[1:]]) for image in images]
        return torch.cat([output.last_hidden_state[0] for output in outputs])

    return {"ours": lambda: torch.cat(ours(images)), "transformers": one_by_one}


def qwen(kind: str, grids: Grids, device: str, attention: str) -> Rivals:
    model = replaced(holder(kind, DTYPE, **RELEASED[kind]))
    config = model.config.vision_config
    theirs = QWENS[kind]._from_config(config, dtype=DTYPE, attn_implementation=attention)
    model.tower.load_weights(randomise_vision(theirs).state_dict().items())
    model.to(device)
    theirs.to(device)
    patches, grid_thw = tower_inputs(model, [(1, *grid) for grid in grids], DTYPE)
    patches = patches.to(device)
    their_grid_thw = grid_thw.to(device)
    width = config.out_hidden_size  # Without Qwen3-VL's inner features.
    return {
        "ours": lambda: model.tower(patches, grid_thw)[:, :width],
        "transformers": lambda: theirs(patches, their_grid_thw).pooler_output,
    }


def speed_up(rivals: Rivals, device: str, rounds: int) -> str:
    peers.assert_agree(rivals["ours"](), rivals["transformers"](), roundoffs=64)

    def to_the_end(run: Callable[[], Tensor]) -> None:
        run()
        torch.get_device_module(device).synchronize()

    work = {name: functools.partial(to_the_end, run) for name, run in rivals.items()}
    seconds = interleave(work, rounds)
    return ratio(seconds["transformers"], seconds["ours"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only shows that this runs")
    parser.add_argument("--side", type=int, default=64, help="of each of 8 images, in patches")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--attention", default="sdpa", help="transformers' attn_implementation")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("Nothing was measured: torch finds no CUDA device.")
    grids = [(arguments.side, arguments.side)] * 8
    builders = {"Pixtral": pixtral}
    builders |= {NAMES[kind]: functools.partial(qwen, kind) for kind in QWENS}
    rows = []
    with vllm_context(), torch.inference_mode():
        for name, build in builders.items():
            rivals = build(grids, device, arguments.attention)
            rows.append([name, speed_up(rivals, device, arguments.rounds), "1.5"])
    print(torch.cuda.get_device_name() if device == "cuda" else device, torch.__version__)
    print_table(["Tower", "Speed-up over transformers (range)", "Target on an H100"], rows)


if __name__ == "__main__":
    main()
