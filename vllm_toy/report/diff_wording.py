"""The sentences of a diff, for the terminal, the JSON and the page."""

from collections import defaultdict

from vllm_toy.compare.diff import Diff, LeftOut
from vllm_toy.compare.layer import LayerDiff
from vllm_toy.compare.sides import OwnFailure
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import wording
from vllm_toy.report.statement import Statement
from vllm_toy.report.summary_wording import status_caveats
from vllm_toy.trace.verdict import ExitCode, Outcome

_OUT_OF_SCOPE = (
    "Not compared: anything after the last layer's attention, such as its MLP, the final norm and "
    "the logits. Earlier MLPs and norms show only in the next layer's inputs."
)


def sides(diff: Diff) -> list[str]:
    return ["; ".join(wording.titles(side.manifests)) or "no runs" for side in diff.sides]


def labelled_sides(diff: Diff) -> list[str]:
    return [f"{side.label}: {title}" for side, title in zip(diff.sides, sides(diff), strict=True)]


def statement(diff: Diff, outcome: Outcome) -> Statement:
    total = len(diff.layers) + len(diff.left_out)
    covered = (
        f"Compared: attention only (Q, K, V and the output), in {len(diff.layers)} of {total} "
        "layers, on the rows that both traces kept."
    )
    return Statement(outcome, _finding(diff, outcome.verdict), covered, _left_out(diff))


def _finding(diff: Diff, verdict: Verdict) -> str:
    first = diff.first
    if first is not None and first.verdict == verdict:
        runs = f" The runs are {' and '.join(first.runs)}." if _has_several_launches(diff) else ""
        return f"The traces part at {first.name}. {explanation(first)}{runs}"
    unknown = wording.unknown_op_headline(diff.unknown_ops, verdict)
    if unknown is not None:
        return unknown
    if verdict == Verdict.BUG:
        bugs = [bug for layer in diff.left_out for bug in layer.bugs]
        if bugs:
            return f"A bug in a layer that could not be compared. {_own_failure(bugs[0])}"
        return "A bug: one side counted it, but its record is missing. See that server's log."
    if not diff.layers:
        return "No rows in common. Record the same prompts twice with --toy-shadow-parity."
    if verdict == Verdict.UNCHECKED:
        return ""
    if diff.left_out:
        layers = f"{len(diff.layers)} of {len(diff.layers) + len(diff.left_out)}"
    else:
        layers = f"all {len(diff.layers)}"
    return (
        f"In {layers} layers, the two precisions explain the difference. "
        "This compares attention only."
    )


def advice(diff: Diff, outcome: Outcome) -> str:
    first = diff.first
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


def _left_out(diff: Diff) -> list[str]:
    lines = [_OUT_OF_SCOPE]
    if diff.layers:
        widest = max(diff.layers, key=lambda layer: layer.input_limit)
        lines.append(
            f"Not seen: a fault that stays under a limit. That on inputs reaches "
            f"{widest.input_limit:.2g}, at {widest.name}."
        )
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for layer in diff.left_out:
        names_by_reason[layer.reason].append(layer.name)
    for reason, names in names_by_reason.items():
        layers = wording.counted(len(names), "layer")
        lines.append(f"{layers} not compared ({reason}): {wording.listed(names)}")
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
        caveats = status_caveats(side.status)
        coarse = side.status.verdicts.get(Verdict.PRECISION_LOSS)
        if coarse:
            caveats.append(f"Own checks that say precision_loss: {coarse:,}")
        lines += [f"{side.label}: {text}" for text in (*caveats, *side.copies)]
    return lines + wording.unknown_op_caveats(diff.unknown_ops) + wording.missing(diff.gaps)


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
