"""A trace's layers and parts as JUnit cases."""

from vllm_toy.report import junit, part_wording, summary_wording, wording
from vllm_toy.results.summary import LayerSummary, Summary
from vllm_toy.results.whole_model import PartSummary


def summary_cases(summary: Summary) -> list[junit.Case]:
    has_one_model = len({manifest.model for manifest in summary.manifests}) == 1

    def named(model: str, name: str) -> str:
        return name if has_one_model else f"{model}: {name}"

    layers = [_case(summary, named(each.model, each.layer.name), each) for each in summary.layers]
    # A part may have the name of the attention layer that it holds.
    parts = [
        _part_case(summary, named(each.model, f"part {each.name}"), each) for each in summary.parts
    ]
    return layers + parts


def _part_case(summary: Summary, name: str, part: PartSummary) -> junit.Case:
    details = []
    for failure in part.failures:
        details.append(part_wording.place(part, failure))
        details += summary_wording.earlier_start(summary, part, failure)
        details += str(failure.example.finding).split("\n")
    message = part.unchecked or ", ".join(part.causes) or wording.counted(part.checks, "check")
    return junit.Case(name, part.verdict, message, details)


def _case(summary: Summary, name: str, layer: LayerSummary) -> junit.Case:
    if not layer.checks:
        return junit.Case(name, layer.verdict, summary_wording.why_unchecked(layer))
    details = []
    for failure in layer.failures:
        record = failure.example
        details.append(f"{record.place} ({failure.count:,} of {layer.checks:,} checks)")
        details += summary_wording.earlier_start(summary, layer, failure)
        details += str(record.finding).split("\n")
        details += wording.reproduction_hints(record)
    message = ", ".join(layer.causes) or wording.counted(layer.checks, "check")
    return junit.Case(name, layer.verdict, message, details + summary_wording.notes(layer))
