"""Judges the parts of a request that lie before and after the model."""

from collections.abc import Callable

from vllm_toy.reference.source import attributed, first_line
from vllm_toy.results.report import Judgement, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Exchange
from vllm_toy.verification.sampler import judge_sampler
from vllm_toy.verification.served import score_served_answers
from vllm_toy.verification.text_parts import judge_detokenizer, judge_tokenizer

_JUDGES: dict[str, Callable[[Exchange], Judgement]] = {
    "tokenizer": judge_tokenizer,
    "sampler": judge_sampler,
    "detokenizer": judge_detokenizer,
    "served answers": score_served_answers,
}


def with_parts_around(report: Report, exchange: Exchange) -> Report:
    """Add these parts to the model's report. An error costs only its own, and bars a pass."""
    for name, judge in _JUDGES.items():
        try:
            judgement = judge(exchange)
        except Exception as error:
            lost = Skipped(Reason.JUDGING_FAILED, f"the {name}", first_line(attributed(error)))
            judgement = Judgement(skipped=[lost])
        report = report.with_judgement(judgement)
    return report
