"""Time to first token through `vllm serve`, with four images, with the plugin and without."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from scripts.benchmarks.measuring import interleave, print_hardware, print_table, ratio
from tests.support.checkpoints import SMOLVLM
from tests.support.engines import Server, serve
from tests.support.inputs import messages, noise_images

SIZES = [(640, 480), (480, 640), (512, 512), (800, 320)]


def asker(server: Server, rounds: int, answers: list[str]) -> Callable[[], None]:
    """Each call sends new images, so no cache helps. Every server gets the same ones."""
    requests = iter([messages(noise_images(seed, SIZES)) for seed in range(rounds + 1)])

    def ask() -> None:
        answer = server.chat(next(requests), max_tokens=1)
        answers.append(answer["choices"][0]["message"]["content"])

    return ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    flags = ["--dtype", arguments.dtype, "--max-model-len", 2048, "--skip-mm-profiling"]
    if arguments.model == SMOLVLM:  # One tile for each image.
        flags += ["--mm-processor-kwargs", {"do_image_splitting": False}]
    answers: dict[str, list[str]] = {"stock": [], "ours": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(arguments.model, Path(folder, "stock"), *flags) as stock,
        serve(arguments.model, Path(folder, "ours"), *flags, "--plugin", "vllm_toy") as ours,
    ):
        servers = {"stock": stock, "ours": ours}
        work = {name: asker(x, arguments.rounds, answers[name]) for name, x in servers.items()}
        interleave(work, 1)
        seconds = interleave(work, arguments.rounds)
        if not ours.rpc("vision_op_calls")[0]:
            raise SystemExit(f"Nothing was measured: no tower of {arguments.model} was replaced.")
    same = sum(a == b for a, b in zip(*answers.values(), strict=True))
    print_hardware()
    row = [arguments.model, ratio(seconds["stock"], seconds["ours"]), "1.3"]
    print_table(["Time to first token", "Speed-up (range)", "Target"], [row])
    print(f"The first token is the same in {same} of {arguments.rounds + 1} requests.")


if __name__ == "__main__":
    main()
