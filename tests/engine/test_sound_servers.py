"""No false alarm through real servers, in any of four models and two dtypes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import GPT2, SMOLLM, SMOLVLM
from tests.support.engines import serve
from tests.support.inputs import PROMPTS, messages, noise_images
from tests.support.traces import toy_json
from vllm_toy.demo.inputs import house


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", [GPT2, SMOLLM, SMOLVLM, "pixtral"])
def test_a_hundred_thousand_sound_rows_are_all_rounding(model, dtype, checkpoint, tmp_path):
    flags = [
        "--plugin",
        "vllm_toy",
        "--toy-shadow",
        tmp_path / "trace",
        "--toy-shadow-budget",
        "all",
        "--dtype",
        dtype,
    ]
    flags += ["--max-model-len", 1024]
    if model == SMOLVLM:
        flags += ["--mm-processor-kwargs", {"do_image_splitting": False}]
    with serve(
        checkpoint(model) if model == "pixtral" else model, tmp_path / "log", *flags
    ) as server:
        if model == "pixtral":
            requests = [
                messages(noise_images(seed, ((320, 208), (176, 400), (288, 272))))
                for seed in range(8)
            ]
        else:
            texts = [" ".join(PROMPTS[first:] + PROMPTS[:first]) * 4 for first in range(4)]
            requests = (
                [messages([house(), house(300, 500)], PROMPTS[0])] if model == SMOLVLM else texts
            )
        ask = server.complete if isinstance(requests[0], str) else server.chat
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda request: ask(request, max_tokens=16, ignore_eos=True), requests))
    code, report = toy_json("report", tmp_path / "trace")
    print(f"{model}, {dtype}: {report['rows']:,} rows")
    assert (code, report["verdict"], report["errors"]) == (0, "rounding", 0)
    assert report["rows"] >= 100_000
    assert all(layer["checks"] and not layer["health"] for layer in report["layers"])
