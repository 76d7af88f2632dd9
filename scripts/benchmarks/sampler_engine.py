"""Plants faults in the sampler of a host engine, and sends it the sampler's part of the workload.

python -m scripts.benchmarks.sampler_engine MODEL [--sound 5] [--faults NAME ...] [--runs 1]
"""

import argparse
import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from scripts.benchmarks.measuring import print_hardware, print_table
from vllm_toy.integration.frontends import OfflineFrontend
from vllm_toy.oracle.sampler.tally import Tally
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.results.report import Judgement
from vllm_toy.trace.engine_runs import RecordedRun
from vllm_toy.verification.asking import EngineAsker
from vllm_toy.verification.draws import draws_of
from vllm_toy.verification.exchange import Exchange, Watchdog
from vllm_toy.verification.sampler import judge_sampler
from vllm_toy.verification.scratch import scratch_folder
from vllm_toy.verification.stored import answer_of, gap_of
from vllm_toy.verification.workload import plan
from vllm_toy.verification.workload.sampling import sampling_steps

# What the sampler takes in place of a request's settings, and the cause that should be named.
FAULTS: dict[str, tuple[Callable[[Any], dict[str, Any]], str]] = {
    "temperature times 1.2": (lambda x: {"temperature": 1.2 * x.temperature}, "temperature"),
    "1.2 only for 1.0": (
        lambda x: {"temperature": 1.2 if x.temperature == 1 else x.temperature},
        "temperature",
    ),
    "no temperature": (lambda x: {"temperature": float(x.temperature > 0)}, "temperature"),
    "always the likeliest": (
        lambda x: {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
        "always_likeliest",
    ),
    "never greedy": (lambda x: {"temperature": x.temperature or 1.0}, "sampling"),
    "top_k + 1": (lambda x: {"top_k": x.top_k + (x.top_k > 0)}, "truncation"),
    "top_k - 1": (lambda x: {"top_k": x.top_k - (x.top_k > 1)}, "truncation"),
    "no top_p": (lambda x: {"top_p": 1.0}, "truncation"),
    "no min_p": (lambda x: {"min_p": 0.0}, "truncation"),
    "no repetition_penalty": (lambda x: {"repetition_penalty": 1.0}, "penalty"),
    "penalties swapped": (
        lambda x: {
            "presence_penalty": x.frequency_penalty,
            "frequency_penalty": x.presence_penalty,
        },
        "penalty",
    ),
    "no logit_bias": (lambda x: {"logit_bias": None}, "logit_bias"),
    "no allowed_token_ids": (lambda x: {"allowed_token_ids": None}, "token_mask"),
    "no bad_words": (lambda x: {"_bad_words_token_ids": None}, "token_mask"),
    "min_tokens - 1": (lambda x: {"min_tokens": max(0, x.min_tokens - 1)}, "token_mask"),
    "no seed": (lambda x: {"seed": None}, "seed_ignored"),
    "one seed for all": (lambda x: {"seed": 5}, "shared_noise"),
}


@contextlib.contextmanager
def planted(llm: Any, fault: str) -> Iterator[None]:
    """The engine must run in this process."""
    (sampler,) = llm.collective_rpc(lambda worker: worker.model_runner.sampler)
    add_request = sampler.add_request

    def add_wrongly(slot: int, parameters: Any) -> None:
        wrong = copy.copy(parameters)
        for name, value in FAULTS[fault][0](parameters).items():
            setattr(wrong, name, value)
        add_request(slot, wrong)

    with mock.patch.object(sampler, "add_request", add_wrongly):
        yield


@contextlib.contextmanager
def asked(llm: Any, steps: Callable[..., Any] = sampling_steps) -> Iterator[Exchange]:
    """Send only the sampler's requests."""
    asker = EngineAsker(OfflineFrontend(llm), Watchdog())
    with scratch_folder() as folder, mock.patch.object(plan, "_built_in_steps", steps):
        run = asker.ask(folder, None, (), False, None, False)
        assert run.checkpoint is not None, run.why_no_reference
        answers = list(map(answer_of, run.answers))
        yield Exchange(Checkpoint(run.checkpoint.source), answers, RecordedRun(run, folder))


def judged(llm: Any) -> Judgement:
    """Judge the sampler alone, and add what the workload left out or lost."""
    with asked(llm) as exchange:
        found = judge_sampler(exchange)
        assert exchange.recorded is not None
        return Judgement(found.parts, [*found.skipped, *map(gap_of, exchange.recorded.run.gaps)])


def _row(llm: Any, name: str) -> list[str]:
    start = time.perf_counter()
    with asked(llm) as exchange:
        (part,) = judge_sampler(exchange).parts
        seconds = time.perf_counter() - start
        assert exchange.recorded is not None
        (draws,) = draws_of(exchange.recorded, exchange.answers).by_replica
    tally, failed_at = Tally(1e-7), ""
    for _, evidence in draws:
        tally.add(evidence)
        if tally.has_failed and not failed_at:
            failed_at = f"{tally.judged:,}"
    finding = part.finding
    cells = [finding.verdict, ", ".join(finding.causes), failed_at, f"{tally.judged:,}"]
    return [name, *cells, f"{tally.power:.1f}", f"{finding.budget_ratio:.2f}", f"{seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sound", type=int, default=5, help="how many runs without a fault")
    parser.add_argument("--faults", nargs="*", choices=list(FAULTS), default=list(FAULTS))
    parser.add_argument("--runs", type=int, default=1, help="of each fault")
    options = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    llm = LLM(options.model, dtype="bfloat16", enforce_eager=True, max_model_len=256)
    rows = [_row(llm, "none") for _ in range(options.sound)]
    for fault in options.faults:
        with planted(llm, fault):
            rows += [_row(llm, fault) for _ in range(options.runs)]
    print_hardware()
    header = ["Fault", "Verdict", "Causes", "Failed at token", "Tokens", "Power"]
    print_table([*header, "Evidence over its limit", "Seconds"], rows)


if __name__ == "__main__":
    main()
