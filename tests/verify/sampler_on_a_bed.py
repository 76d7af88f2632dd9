"""Sends an engine the sampler's requests, and saves what was found."""

import json
import sys
from collections import Counter
from pathlib import Path

from scripts.benchmarks.sampler_engine import asked
from vllm_toy.verification.draws import draws_of
from vllm_toy.verification.sampler import judge_sampler
from vllm_toy.verification.workload.sampling import sampling_steps

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
}


def script(folder, model, only=(), **options):
    """With `only`, it sends just the requests that have one of those settings."""
    arguments = [folder / "found.json", model, json.dumps(only), json.dumps(options)]
    return ["python", "-m", "tests.verify.sampler_on_a_bed", *arguments]


def found_in(folder):
    return json.loads((folder / "found.json").read_text())


def main(result, model, only, options):
    from vllm import LLM

    wanted = set(json.loads(only))

    def steps(builder):
        for step in sampling_steps(builder):
            if not wanted or not isinstance(step, list):
                yield step
            elif wave := [request for request in step if wanted & request.sampling.keys()]:
                yield wave

    with asked(LLM(model, enforce_eager=True, **json.loads(options)), steps) as exchange:
        judgement = judge_sampler(exchange)
        (draws,) = draws_of(exchange.recorded, exchange.answers).by_replica
    (part,) = judgement.parts
    found = {
        "verdict": part.verdict,
        "causes": part.finding.causes,
        "text": str(part.finding),
        "phases": Counter(evidence.phase for _, evidence in draws),
        "gaps": {x.what: x.why for x in (*judgement.skipped, *exchange.recorded.run.gaps)},
        "is_whole": not any(
            x.bars_a_pass for x in (*judgement.skipped, *exchange.recorded.run.gaps)
        ),
    }
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
