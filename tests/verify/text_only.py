"""Checks an engine's tokenizer and detokenizer alone. As a script, it saves what it found."""

import json
import sys
from pathlib import Path

from vllm_toy.integration.frontends import OfflineFrontend
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import Source
from vllm_toy.results.report import Report
from vllm_toy.results.skipped import Skipped
from vllm_toy.verification.engine_client import EngineClient
from vllm_toy.verification.exchange import Exchange, Limits, Watchdog, ask_all
from vllm_toy.verification.stored import answer_of, stored_answer
from vllm_toy.verification.text_parts import judge_detokenizer, judge_tokenizer
from vllm_toy.verification.workload.builder import WorkloadBuilder
from vllm_toy.verification.workload.plan import Workload
from vllm_toy.verification.workload.text import text_steps


def text_parts(llm, options=None):
    """Send only the built-in requests for the two parts, and judge only those."""
    frontend = OfflineFrontend(llm, options)
    checkpoint = Checkpoint(Source(frontend.config.model_config.model))
    length = frontend.config.model_config.max_model_len
    limits = Limits(length, why_no_prompt_logprobs="not needed", text=frontend.text_options)
    builder = WorkloadBuilder(checkpoint, limits)
    steps = list(text_steps(builder))
    waves = tuple(step for step in steps if isinstance(step, list))
    workload = Workload(waves, (), builder.vocab_size)
    replies = ask_all(EngineClient(frontend), workload, Watchdog(), None, "")
    exchange = Exchange(checkpoint, [answer_of(stored_answer(x)) for x in replies.answers])
    report = Report().with_skipped([*replies.gaps, *(x for x in steps if isinstance(x, Skipped))])
    return report.with_judgement(judge_tokenizer(exchange)).with_judgement(
        judge_detokenizer(exchange)
    )


def main(result, model, options):
    from vllm import LLM

    found = text_parts(LLM(model, enforce_eager=True, **json.loads(options)))
    parts = {
        part.name: [part.verdict, *part.finding.causes, *part.requests] for part in found.parts
    }
    gaps = list(map(str, found.unchecked))
    Path(result).write_text(json.dumps({"parts": parts, "gaps": gaps, "text": str(found)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
