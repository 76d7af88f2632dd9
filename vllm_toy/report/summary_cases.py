"""A trace's layers as JUnit cases."""

from vllm_toy.report import junit, summary_wording, wording
from vllm_toy.trace.summary import LayerSummary, Summary


def summary_cases(summary: Summary) -> list[junit.Case]:
    has_one_model = len({layer.model for layer in summary.layers}) == 1
    return [
        _case(layer.layer.name if has_one_model else f"{layer.model}: {layer.layer.name}", layer)
        for layer in summary.layers
    ]


def _case(name: str, layer: LayerSummary) -> junit.Case:
    if not layer.checks:
        return junit.Case(name, layer.verdict, summary_wording.why_unchecked(layer))
    details = []
    for failure in layer.failures:
        record = failure.example
        details.append(f"{record.place} ({failure.count:,} of {layer.checks:,} checks)")
        details += str(record.finding).split("\n")
        if record.case:
            details.append(f"Reproduce it: {wording.reproduction(record)}")
    message = ", ".join(layer.causes) or wording.counted(layer.checks, "check")
    return junit.Case(name, layer.verdict, message, details + summary_wording.notes(layer))
