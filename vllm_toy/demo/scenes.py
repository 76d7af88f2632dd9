"""The demo's engine runs, each in a process: `python -m vllm_toy.demo.scenes SCENE FOLDER`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

import vllm_toy
from vllm_toy.demo.inputs import house, write_pixtral
from vllm_toy.trace.schema import to_line

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in one sentence."
_STORY = "The house stood at the edge of the field, and on clear mornings its red walls"
FAULTY_LAYER = "vision_encoder.transformer.layers.1.attention"
FAULTY_MLP = "model.text_model.layers.11.mlp"
MLP_GAIN = 1.05
PICTURE = "picture.png"
ANSWER = "answer.txt"
VERIFICATION = "verification.json"


def _engine(model: str, trace: Path, **options: Any) -> Any:
    """Start an engine whose every attention call is checked into `trace`."""
    vllm_toy.enable(shadow=trace, shadow_budget="all")
    from vllm import LLM

    return LLM(
        model,
        max_model_len=2048,
        max_num_seqs=4,
        enforce_eager=True,
        gpu_memory_utilization=0.5,
        **options,
    )


def _ask(llm: Any, images: list[Image.Image], max_tokens: int) -> str:
    from vllm import SamplingParams

    content = [
        *({"type": "image_pil", "image_pil": image} for image in images),
        {"type": "text", "text": QUESTION},
    ]
    outputs = llm.chat(
        [{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=max_tokens)
    )
    return outputs[0].outputs[0].text


def smolvlm(folder: Path) -> None:
    """Answer a question under shadow mode, then plant a fault in an MLP and run `verify`."""
    from vllm_toy.verification.api import verify

    # One view of the whole picture instead of up to 17 tiles, each of which would be checked.
    trace = folder / "smolvlm-whole-run"
    llm = _engine(SMOLVLM, trace, mm_processor_kwargs={"do_image_splitting": False})
    (folder / ANSWER).write_text(_ask(llm, [Image.open(folder / PICTURE)], 40), "utf-8")
    shutil.copytree(trace, folder / "smolvlm")
    llm.apply_model(_plant_gain)
    found = verify(llm, [_STORY], save=folder)
    (folder / VERIFICATION).write_bytes(to_line(found))


def _plant_gain(model: Any) -> None:
    """Make one MLP's output too large."""
    mlp = model.get_submodule(FAULTY_MLP)
    mlp.register_forward_hook(lambda module, args, output: output * MLP_GAIN)


def _plant_mask_fault(model: Any) -> None:
    """Make one layer of the tower attend across image boundaries."""

    def as_one_image(kernel: object, args: tuple[Any, ...]) -> tuple[object, ...]:
        query, key, value, _ = args
        return query, key, value, [len(query)]

    model.get_submodule(FAULTY_LAYER).attn.register_forward_pre_hook(as_one_image)


def pixtral(folder: Path) -> None:
    """Serve a generated Pixtral under shadow mode: first sound, then with a wrong mask."""
    with tempfile.TemporaryDirectory() as checkpoint:
        write_pixtral(Path(checkpoint))
        llm = _engine(
            checkpoint,
            folder / "planted",
            limit_mm_per_prompt={"image": 3},
            served_model_name="generated Pixtral",
        )
        _ask(llm, [house(160, 96), house(64, 208), house(240, 48)], 4)
        shutil.copytree(folder / "planted", folder / "pixtral")
        llm.apply_model(_plant_mask_fault)
        _ask(llm, [house(144, 80), house(80, 176)], 4)


if __name__ == "__main__":
    # With the engine in this process, the fault can be planted by a plain function call.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    scenes: dict[str, Callable[[Path], None]] = {"smolvlm": smolvlm, "pixtral": pixtral}
    scenes[sys.argv[1]](Path(sys.argv[2]))
