"""A user's script: verifies a sound engine and a faulty one, and saves what it found."""

import json
import sys
from pathlib import Path

import vllm_toy
from scripts.benchmarks.whole_model.planting import PLANTER, planted


def summary(found):
    return {
        "verdict": found.verdict,
        "text": str(found),
        "parts": {part.name: part.finding.verdict for part in found.parts},
        "causes": found.first and found.first.finding.causes,
    }


def main(result, model, options, faulty_part):
    from vllm import LLM

    llm = LLM(model, enforce_eager=True, worker_extension_cls=PLANTER, **json.loads(options))
    sound = vllm_toy.verify(llm, quick=True)
    with planted(llm, "too_large", faulty_part):
        faulty = vllm_toy.verify(llm, [list(range(10, 40))])
    Path(result).write_text(json.dumps([summary(sound), summary(faulty)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
