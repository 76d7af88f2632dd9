"""The sentences of a diff, for the terminal, the JSON and the page."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_toy.compare.diff import Diff, LeftOut
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.parts import Part, PartDiff, PartLeftOut
from vllm_toy.compare.sides import OwnFailure
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import wording
from vllm_toy.results.report import ExitCode, Outcome
from vllm_toy.results.totals import skipped_ops
from vllm_toy.results.trace_report import skipped_by_workers
from vllm_toy.text import counted, listed
from vllm_toy.trace.parts import PARITY_LOGITS

_OUT_OF_SCOPE = (
    "Not compared: anything after the last layer's attention, such as its MLP, the final norm and "
    "the logits. Earlier MLPs and norms show only in the next layer's inputs."
)


def sides(diff: Diff) -> list[str]:
    return ["; ".join(wording.titles(side.manifests)) or "no runs" for side in diff.sides]


def labelled_sides(diff: Diff) -> list[str]:
    return [f"{side.label}: {title}" for side, title in zip(diff.sides, sides(diff), strict=True)]


def _covered(diff: Diff) -> str:
    layers = f"{len(diff.layers)} of {len(diff.layers) + len(diff.left_out)} layers"
    attention = f"(Q, K, V and the output), in {layers}"
    if not diff.parts:
        return f"Compared: attention only {attention}, on the rows that both traces kept."
    return (
        f"Compared, on the rows that both traces kept: attention {attention}, and the outputs of "
        f"{_compared_parts(diff)}."
    )


def _compared_parts(diff: Diff) -> str:
    has_logits = any(part.name == PARITY_LOGITS for part in diff.parts)
    logits = "with" if has_logits else "without"
    return f"{len(diff.parts):,} of {len(diff.all_parts):,} parts, {logits} the logits"


def _largest(diff: Diff) -> str:
    places = {"attention": diff.largest, "a part": diff.largest_part}
    return " ".join(
        f"The largest difference in {what} is {found.difference:.2g}, at {found.name}."
        for what, found in places.items()
        if found is not None and found.difference
    )


def finding(diff: Diff, verdict: Verdict) -> str:
    first = diff.start
    if isinstance(first, PartDiff) and first.verdict == verdict:
        return f"The traces part at {first.name}. {part_explanation(first)}"
    if isinstance(first, LayerDiff) and first.verdict == verdict:
        runs = f" The runs are {' and '.join(first.runs)}." if _has_several_launches(diff) else ""
        return f"The traces part at {first.name}. {explanation(first)}{runs}"
    unknown = wording.unknown_op_headline(diff.unknown_ops, verdict)
    if unknown is not None:
        return unknown
    if verdict == Verdict.BUG:
        bugs = [bug for layer in diff.left_out for bug in layer.bugs]
        if bugs:
            return f"A bug in a layer that could not be compared. {_own_failure(bugs[0])}"
        for part in diff.parts_left_out:
            if part.verdict == Verdict.BUG:
                return f"A bug in {part.name}, which was not compared. {why_part_left_out(part)}"
        return "A bug: one side counted it, but its record is missing. See that server's log."
    if not diff.layers:
        return "No rows in common. Record the same prompts twice with --toy-shadow-parity."
    if verdict == Verdict.UNCHECKED:
        return ""
    if diff.left_out:
        layers = f"{len(diff.layers)} of {len(diff.layers) + len(diff.left_out)}"
    else:
        layers = f"all {len(diff.layers)}"
    explained = "the two precisions explain the difference"
    if diff.parts:
        return f"In {layers} layers and in {_compared_parts(diff)}, {explained}."
    return f"In {layers} layers, {explained}. This compares attention only."


def advice(diff: Diff, outcome: Outcome) -> str:
    first = diff.start
    if first is not None and first.verdict == outcome.verdict:
        return (
            f"Start with {first.name}; later layers inherit its difference. "
            "vllm-toy report on each trace gives that side's own findings."
        )
    if wording.unknown_op_headline(diff.unknown_ops, outcome.verdict):
        return wording.UNKNOWN_OP_ADVICE
    if outcome.exit_code == ExitCode.UNCHECKED:
        return "Send both machines the same prompts and images, and copy each trace whole."
    if outcome.verdict == Verdict.ROUNDING:
        return wording.NOTHING_TO_FIX
    return "vllm-toy report on each trace gives that side's own findings."


def _has_several_launches(diff: Diff) -> bool:
    return any(len(side.recordings) > 1 for side in diff.sides)


def left_out(diff: Diff) -> list[str]:
    lines = [] if diff.parts else [_OUT_OF_SCOPE]
    if diff.layers:
        widest = max(diff.layers, key=lambda layer: layer.input_limit)
        lines.append(
            f"Not seen: a fault that stays under a limit. The limit on inputs reaches "
            f"{widest.input_limit:.2g}, at {widest.name}."
        )
    lines += _not_compared(diff.left_out, "layer")
    lines += _part_caveats(diff)
    if diff.unmatched_rows:
        lines.append(
            f"Rows missing from one side, whole or in part, in all layers: {diff.unmatched_rows:,}"
        )
    for prompt, position in diff.diverged.items():
        lines.append(
            f"Prompt {prompt}: tokens differ at position {position}; later rows are left out."
        )
    lines += _choice_of_runs(diff)
    for side in diff.sides:
        tokens = side.whole_model.tokens_skipped(side.status)
        caveats = [each.sentence for each in skipped_by_workers(side.status, tokens)]
        counters = (side.status.verdicts, side.status.part_verdicts)
        coarse = sum(counts.get(Verdict.PRECISION_LOSS, 0) for counts in counters)
        if coarse:
            caveats.append(f"Own checks that say precision_loss: {coarse:,}")
        lines += [f"{side.label}: {text}" for text in (*caveats, *side.copies)]
    return lines + [x.sentence for x in (*skipped_ops(diff.unknown_ops), *diff.gaps)]


def _not_compared(left_out: Sequence[LeftOut | PartLeftOut], noun: str) -> list[str]:
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for each in left_out:
        names_by_reason[each.reason].append(each.name)
    return [
        f"{counted(len(names), noun)} not compared ({reason}): {listed(names)}"
        for reason, names in names_by_reason.items()
    ]


def _part_caveats(diff: Diff) -> list[str]:
    if not diff.all_parts:
        return [
            f"{side.label} has no parts, because {side.whole_model.unchecked}."
            for side in diff.sides
        ]
    lines = _not_compared(diff.parts_left_out, "part")
    if diff.parts:
        widest = max(diff.parts, key=lambda part: part.limit)
        lines.insert(
            0, f"The limit on a part's output reaches {widest.limit:.2g}, at {widest.name}."
        )
    return lines


def _choice_of_runs(diff: Diff) -> list[str]:
    if not _has_several_launches(diff):
        return []
    counts = " and ".join(f"{side.label} holds {len(side.recordings)}" for side in diff.sides)
    return [
        f"Starts of an engine: {counts}. Each was compared with each of the other side, and a "
        "layer shows its worst pair. To compare one, name its directory.",
        *(f"Not compared: {run} shares no row with the other side." for run in diff.unmatched_runs),
    ]


def explanation(layer: LayerDiff) -> str:
    """It cites a difference only where that is over its limit, and a check only if to blame."""
    if layer.origin is None:
        return ""
    measured = layer.measured
    if layer.differing_inputs:
        name = max(layer.differing_inputs, key=lambda name: measured.differences[name])
        what = (
            f"Its inputs already differ: the {name} by {measured.differences[name]:.2g} "
            f"in head {measured.heads[name]}."
        )
        hint = "Look at the projections, RoPE, norms and MLP that run before it."
    elif layer.output_differs:
        what = (
            f"Attention did it: inputs that agree to {measured.inputs:.2g} give outputs that "
            f"differ by {measured.output:.2g} in head {measured.heads['output']}."
        )
        hint = "Each side matches its own settings, so compare their scale, window and mask."
    else:
        what = "The rows that both kept are within their limits, but a check failed."
        hint = ""
    own_failures = " ".join(map(_own_failure, layer.failures_with(layer.verdict)))
    return f"{what} {own_failures or hint}"


def part_explanation(part: PartDiff) -> str:
    if part.verdict == Verdict.ROUNDING:
        return ""
    if part.difference > part.limit:
        what = f"Its outputs differ by {part.difference:.2g}, and the limit is {part.limit:.2g}."
    else:
        what = "The rows that both kept are within their limit, but a check failed."
    hint = "Neither side's own check blames it, so compare their checkpoints and settings."
    return f"{what} {_own_part_failures(part, part.verdict) or hint}"


def why_part_left_out(part: PartLeftOut) -> str:
    return _own_part_failures(part, Verdict.BUG) or part.reason


def _own_part_failures(part: Part, verdict: Verdict) -> str:
    return " ".join(
        f"{side}'s own check of it says {verdict} ({', '.join(finding.causes)})."
        for side, finding in part.failures_with(verdict)
    )


def part_row(part: PartDiff) -> list[object]:
    """Its name, its rows, its difference with its limit, and its verdict."""
    return [part.name, part.rows, f"{part.difference:.1e}", f"{part.limit:.1e}", part.verdict]


def why_left_out(layer: LeftOut) -> str:
    return " ".join(map(_own_failure, layer.bugs)) or layer.reason


def _own_failure(failure: OwnFailure) -> str:
    record = failure.record
    finding = record.finding
    return (
        f"{failure.side}'s own {record.stage} check says {finding.verdict} "
        f"({', '.join(finding.causes)}) at {record.place}."
    )


def table_row(layer: LayerDiff) -> list[str]:
    """Its name, its rows, each difference with its limit, and where a limit is exceeded."""
    measured = layer.measured
    numbers = (measured.inputs, layer.input_limit, measured.output, layer.output_limit)
    cells = [f"{number:.1e}" for number in numbers]
    return [layer.name, str(measured.rows), *cells, layer.origin or ""]


def covered(diff: Diff) -> str:
    return f"{_covered(diff)} {_largest(diff)}".strip()
