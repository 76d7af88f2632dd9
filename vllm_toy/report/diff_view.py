"""What `vllm-toy diff` says: where two traces part, and each difference against its limit."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_toy.compare.diff import Diff, compared, first_of, largest_of
from vllm_toy.compare.judge import SiteDiff
from vllm_toy.compare.measure import INPUTS
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import wording
from vllm_toy.report.diff_plot import plot_of
from vllm_toy.report.json_output import unknown_ops_json
from vllm_toy.report.page import ModelPicture
from vllm_toy.report.view import (
    JsonObject,
    Lines,
    Meter,
    PageContent,
    ResultView,
    Table,
    TerminalBlock,
    View,
)
from vllm_toy.results.report import ExitCode, Outcome, Report
from vllm_toy.text import counted
from vllm_toy.trace.parts import PARITY_LOGITS

_LAYER_COLUMNS = (
    "layer",
    ">rows",
    ">inputs differ",
    ">limit",
    ">outputs differ",
    ">limit",
    "exceeded by",
)
_PART_COLUMNS = ("part", ">rows", ">outputs differ", ">limit", "verdict")
_SEE_EACH_SIDE = "vllm-toy report on each trace gives that side's own findings."


class _Landmark(NamedTuple):
    """A layer or part that the page names at its top."""

    title: str
    name: str
    size: str


class DiffView(View):
    def __init__(self, report: Report, outcome: Outcome, diff: Diff) -> None:
        super().__init__(report, outcome)
        self._diff = diff
        self._layers = compared(diff.layers)
        self._parts = compared(diff.parts)
        self._titles = ["; ".join(wording.titles(x.manifests)) or "no runs" for x in diff.sides]

    @property
    def finding(self) -> str:
        diff = self._diff
        verdict = self.outcome.verdict
        first = diff.first
        if first is not None and first.verdict == verdict:
            names_runs = first.runs and diff.has_several_launches
            runs = f" The runs are {' and '.join(first.runs)}." if names_runs else ""
            return f"The traces part at {first.site.name}. {_explanation(first)}{runs}"
        if unknown := wording.unknown_op_headline(diff.unknown_ops, verdict):
            return unknown
        if verdict == Verdict.BUG:
            for each in diff.layers + diff.parts:
                if each.verdict == Verdict.BUG:
                    return (
                        f"A bug in {each.site.name}, which was not compared. {_explanation(each)}"
                    )
            return "A bug: one side counted it, but its record is missing. See that server's log."
        if not self._layers:
            return "No rows in common. Record the same prompts twice with --toy-shadow-parity."
        if verdict == Verdict.UNCHECKED:
            return ""
        total = len(diff.layers)
        layers = f"all {total}" if len(self._layers) == total else f"{len(self._layers)} of {total}"
        explained = "the two precisions explain the difference"
        if self._parts:
            return f"In {layers} layers and in {self._share_of_parts()}, {explained}."
        return f"In {layers} layers, {explained}. This compares attention only."

    @property
    def covered(self) -> str:
        layers = (
            f"(Q, K, V and the output), in {len(self._layers)} of {len(self._diff.layers)} layers"
        )
        if self._parts:
            text = (
                f"Compared, on the rows that both traces kept: attention {layers}, and the outputs "
                f"of {self._share_of_parts()}."
            )
        else:
            text = f"Compared: attention only {layers}, on the rows that both traces kept."
        largest = [
            f"{title} is {x.measured.largest:.2g}, at {x.site.name}."
            for title, x in self._largest()
        ]
        return " ".join([text, *largest])

    def blocks(self) -> Iterator[TerminalBlock]:
        yield Lines(*self._labelled_titles(), "")
        if self._layers:
            yield Table(_LAYER_COLUMNS, [(x.site.name, *_cells(x)) for x in self._layers])
        if self._parts:
            yield Lines(
                "", "Each part over its limit, and of each kind the one that comes nearest to it:"
            )
            yield Table(_PART_COLUMNS, [(x.site.name, *_cells(x)) for x in _notable(self._parts)])
        yield from self.ending()

    def fields(self) -> JsonObject:
        diff = self._diff
        first_layer = first_of(diff.layers)
        named = {
            "first": diff.first,
            "first_layer": first_layer,
            "first_part": first_of(diff.parts),
            "largest_layer": largest_of(diff.layers),
            "largest_part": largest_of(diff.parts),
        }
        return {
            **{key: each and each.site.name for key, each in named.items()},
            "origin": first_layer and first_layer.origin,
            "sides": self._titles,
            "diverged": diff.diverged,
            "not_understood": unknown_ops_json(diff.unknown_ops),
            "layers": [_fields(each) for each in self._layers],
            "layers_left_out": [_fields(each) for each in diff.layers if each.skipped],
            "parts": [_fields(each) for each in self._parts],
            "parts_left_out": [_fields(each) for each in diff.parts if each.skipped],
            "unmatched_rows": diff.unmatched_rows,
            "missing": [gap.what for gap in diff.gaps],
        }

    def results(self) -> Iterator[ResultView]:
        for each in self._diff.layers + self._diff.parts:
            name = f"part {each.site.name}" if each.site.is_part else each.site.name
            yield ResultView(name, each.verdict, _explanation(each))

    def page(self) -> PageContent:
        diff = self._diff
        landmarks = [("Where the traces first part", diff.first)] if diff.first else []
        values = {
            "landmarks": [
                _Landmark(title, x.site.name, _size(x)) for title, x in landmarks + self._largest()
            ],
            "advice": self._advice(),
            "picture": ModelPicture([_tile(part) for part in diff.parts]),
            "part_plot": plot_of(diff.parts),
            "layer_plot": plot_of(diff.layers),
            "rows": [(x.site.name, x.verdict, [] if x.skipped else _cells(x)) for x in diff.layers],
            "not_compared": [(x.site.name, _explanation(x)) for x in diff.layers if x.skipped],
        }
        meters = [
            Meter("Attention", len(self._layers), len(diff.layers), "layers"),
            Meter("The whole model", len(self._parts), len(diff.parts), "parts"),
        ]
        return PageContent("diff.html", self._labelled_titles(), meters, values)

    def _labelled_titles(self) -> list[str]:
        pairs = zip(self._diff.sides, self._titles, strict=True)
        return [f"{side.label}: {title}" for side, title in pairs]

    def _share_of_parts(self) -> str:
        has_logits = any(part.site.name == PARITY_LOGITS for part in self._parts)
        logits = "with" if has_logits else "without"
        return f"{len(self._parts):,} of {len(self._diff.parts):,} parts, {logits} the logits"

    def _largest(self) -> list[tuple[str, SiteDiff]]:
        """The layer and the part that differ most, each with a title, unless nothing differs."""
        largest = {"attention": largest_of(self._layers), "a part": largest_of(self._parts)}
        return [
            (f"The largest difference in {where}", each)
            for where, each in largest.items()
            if each is not None and each.measured.largest
        ]

    def _advice(self) -> str:
        first = self._diff.first
        verdict = self.outcome.verdict
        if first is not None and first.verdict == verdict:
            start = f"Start with {first.site.name}; later layers inherit its difference."
            return f"{start} {_SEE_EACH_SIDE}"
        if wording.unknown_op_headline(self._diff.unknown_ops, verdict):
            return wording.UNKNOWN_OP_ADVICE
        if self.outcome.exit_code == ExitCode.UNCHECKED:
            return "Send both machines the same prompts and images, and copy each trace whole."
        return wording.NOTHING_TO_FIX if verdict == Verdict.ROUNDING else _SEE_EACH_SIDE


def _explanation(result: SiteDiff) -> str:
    """Explain a verdict. Only a difference over its limit is cited, and only a check to blame."""
    if result.verdict == Verdict.ROUNDING:
        return ""
    blame = " ".join(_own_failures(result))
    if result.skipped:
        return blame or result.skipped.why
    what, hint = _what_differs(result)
    return f"{what} {blame or hint}"


def _what_differs(result: SiteDiff) -> tuple[str, str]:
    """Say which limit is exceeded, and where to look if neither side's own check failed."""
    measured = result.measured
    if not result.exceeding:
        return "The rows that both kept are within their limits, but a check failed.", ""
    if result.site.is_part:
        return (
            f"Its outputs differ by {measured.output:.2g}, "
            f"and the limit is {result.limits['output']:.2g}.",
            "Neither side's own check blames it, so compare their checkpoints and settings.",
        )
    if inputs := [name for name in result.exceeding if name in INPUTS]:
        name = max(inputs, key=lambda name: measured.sizes[name])
        return (
            f"Its inputs already differ: the {name} by {measured.sizes[name]:.2g} "
            f"in head {measured.heads[name]}.",
            "Look at the projections, RoPE, norms and MLP that run before it.",
        )
    return (
        f"Attention did it: inputs that agree to {measured.inputs:.2g} give outputs that "
        f"differ by {measured.output:.2g} in head {measured.heads['output']}.",
        "Each side matches its own settings, so compare their scale, window and mask.",
    )


def _own_failures(result: SiteDiff) -> Iterator[str]:
    for side, finding, record in result.failures_with(result.verdict):
        says = f"says {finding.verdict} ({', '.join(finding.causes)})"
        if record is None:
            yield f"{side}'s own check of it {says}."
        else:
            yield f"{side}'s own {record.stage} check {says} at {record.place}."


def _notable(parts: Sequence[SiteDiff]) -> list[SiteDiff]:
    """The parts that failed, and of each kind the passing one that is nearest to its limit."""
    passing = sorted((x for x in parts if x.verdict == Verdict.ROUNDING), key=lambda x: x.excess)
    nearest = {each.site.kind: each.site for each in passing}.values()
    return [each for each in parts if each.verdict != Verdict.ROUNDING or each.site in nearest]


def _cells(result: SiteDiff) -> list[str]:
    """A row of the table of differences, without its name."""
    numbers = [f"{x:.1e}" for pair in result.against_limits.values() for x in pair]
    last = result.verdict if result.site.is_part else result.origin or ""
    return [str(result.measured.rows), *numbers, last]


def _size(result: SiteDiff) -> str:
    sizes = {
        name: f"{x:.2g} (limit {limit:.2g})" for name, (x, limit) in result.against_limits.items()
    }
    if result.site.is_part:
        return f"Outputs differ by {sizes['output']}"
    return f"Inputs differ by {sizes['input']}, outputs by {sizes['output']}"


def _tile(part: SiteDiff) -> ResultView:
    """A part as the page's picture of the model shows it."""
    line = _explanation(part)
    if part.skipped:
        line = f"Not compared: {line}"
    line = line or f"{_size(part)}, over {counted(part.measured.rows, 'row')}."
    site = part.site
    return ResultView(site.name, part.verdict, lines=[line], kind=site.kind, layer=site.layer)


def _fields(result: SiteDiff) -> JsonObject:
    site = result.site
    measured = result.measured
    place = {"layer": site.layer} if site.is_part else {"index": site.index}
    fields: JsonObject = {"name": site.name, "kind": site.kind, **place, "verdict": result.verdict}
    if result.skipped:
        return fields | {"reason": result.skipped.why}
    fields |= {"rows": measured.rows, "explanation": _explanation(result)}
    if site.is_part:
        return fields | {"difference": measured.output, "limit": result.limits["output"]}
    return fields | {
        "differences": measured.sizes,
        "heads": measured.heads,
        "roundoff": measured.roundoff,
        "input_limit": result.limits["query"],
        "output_limit": result.limits["output"],
        "origin": result.origin,
        "runs": result.runs,
    }
