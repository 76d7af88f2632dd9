"""SmolLM2-135M on the host platform, beside transformers and, if it is installed, llama.cpp."""

import argparse
import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.benchmarks import llama_cpp
from scripts.benchmarks.measuring import interleave, print_hardware, print_table, ratio
from tests.support.checkpoints import SMOLLM
from tests.support.engines import offline
from tests.support.inputs import PROMPTS

Request = tuple[list[int], int]  # A prompt, and how many tokens to generate.
Generate = Callable[[list[Request]], list[list[int]]]


def workloads() -> dict[str, list[Request]]:
    story = AutoTokenizer.from_pretrained(SMOLLM)(" ".join(PROMPTS[1:] + PROMPTS[:1]) * 2).input_ids
    return {
        "Decode, batch 1": [(story[:16], 64)],
        "32 requests of mixed lengths": [
            (story[n : n + 8 + n * 29 % 57], 8 + n * 13 % 41) for n in range(32)
        ],
    }


def with_vllm(llm: object, requests: list[Request]) -> list[list[int]]:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in requests
    ]
    return [
        list(output.outputs[0].token_ids)
        for output in llm.generate(prompts, params, use_tqdm=False)
    ]


def with_transformers(model: torch.nn.Module, requests: list[Request]) -> list[list[int]]:
    prompts, counts = zip(*requests, strict=True)
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(p) for p in prompts], True, -1, padding_side="left"
    )
    options = {"max_new_tokens": max(counts), "do_sample": False, "eos_token_id": []}
    tokens = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, ids.shape[1] :]
    return [row[:count] for row, count in zip(tokens.tolist(), counts, strict=True)]


def measure(dtype: str, rounds: int) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        llm = stack.enter_context(
            offline(SMOLLM, dtype=dtype, max_num_seqs=32, enable_prefix_caching=False)
        )
        model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)
        peers: dict[str, Generate] = {"transformers": functools.partial(with_transformers, model)}
        if shutil.which("llama-server"):
            peers["llama.cpp"] = stack.enter_context(
                llama_cpp.serving(model, AutoTokenizer.from_pretrained(SMOLLM))
            )
        for name, requests in workloads().items():
            rivals = {
                peer: run
                for peer, run in peers.items()
                if peer == "transformers" or len(requests) == 1
            }
            work = {
                peer: functools.partial(run, requests)
                for peer, run in {"ours": functools.partial(with_vllm, llm), **rivals}.items()
            }
            tokens = {peer: run() for peer, run in work.items()}
            seconds = interleave(work, rounds)
            for peer in rivals:
                same = sum(a == b for a, b in zip(tokens["ours"], tokens[peer], strict=True))
                yield [
                    name,
                    peer,
                    dtype,
                    ratio(seconds[peer], seconds["ours"]),
                    f"{same}/{len(requests)}",
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    rows = [row for dtype in ("float32", "bfloat16") for row in measure(dtype, rounds)]
    print_hardware()
    print_table(
        ["Work", "Peer", "dtype", "Speed-up (range)", "Answers with identical tokens"], rows
    )
    if not shutil.which("llama-server"):
        print("llama.cpp was not measured: llama-server is not on the PATH.")


if __name__ == "__main__":
    main()
