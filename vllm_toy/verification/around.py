"""Judges the parts of a request that lie before and after the model."""

from collections.abc import Callable, Sequence

from vllm_toy.reference.source import attributed, first_line
from vllm_toy.results.report import PREPROCESSING, Judgement, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Answer, Depth, Exchange
from vllm_toy.verification.preprocessing import judge_preprocessing
from vllm_toy.verification.sampler import judge_sampler
from vllm_toy.verification.served import score_served_answers
from vllm_toy.verification.text_parts import judge_detokenizer, judge_tokenizer

_JUDGES: dict[str, Callable[[Exchange], Judgement]] = {
    "tokenizer": judge_tokenizer,
    "sampler": judge_sampler,
    "detokenizer": judge_detokenizer,
    "served answers": score_served_answers,
}


def after_preprocessing(
    exchange: Exchange, judge_model: Callable[[Sequence[Answer]], Report], unjudged: Report
) -> Report:
    """Judge `preprocessing`, and then the model on the answers whose media were right.

    `unjudged` is the report on the model if there are none.
    """
    try:
        judgement, answers = judge_preprocessing(exchange)
    except Exception as error:
        judgement, answers = _lost(PREPROCESSING, error), exchange.answers
    is_all_wrong = judgement.parts and all(x.request.depth == Depth.NONE for x in answers)
    return (unjudged if is_all_wrong else judge_model(answers)).with_judgement(judgement)


def _lost(name: str, error: Exception) -> Judgement:
    why = first_line(attributed(error))
    return Judgement(skipped=[Skipped(Reason.JUDGING_FAILED, f"the {name}", why)])


def with_parts_around(report: Report, exchange: Exchange) -> Report:
    """Add these parts to the model's report. An error costs only its own, and bars a pass."""
    for name, judge in _JUDGES.items():
        try:
            judgement = judge(exchange)
        except Exception as error:
            judgement = _lost(name, error)
        report = report.with_judgement(judgement)
    return report
