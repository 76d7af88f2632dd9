"""The sentences of a diff, for the terminal, the JSON and the page."""

from vllm_toy.compare.diff import SIDE_LABELS, Diff, LayerDiff, Origin, OwnFailure
from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import wording


def sides(diff: Diff) -> list[str]:
    return ["; ".join(wording.titles(manifests)) or "no runs" for manifests in diff.sides]


def labelled_sides(diff: Diff) -> list[str]:
    return [f"{label}: {side}" for label, side in zip(SIDE_LABELS, sides(diff), strict=True)]


def _unknown_op_headline(diff: Diff, verdict: Verdict) -> str | None:
    """A headline, unless a layer accounts for the verdict or no unknown op does."""
    if diff.first is not None and diff.first.verdict == verdict:
        return None
    return wording.unknown_op_headline(diff.unknown_ops, verdict)


def headline(diff: Diff, verdict: Verdict) -> str:
    unknown = _unknown_op_headline(diff, verdict)
    if unknown is not None:
        return unknown
    if not diff.layers:
        return "No rows in common. Record the same prompts twice with --toy-shadow-parity."
    if diff.first is None:
        return f"In all {len(diff.layers)} layers, the two precisions explain the difference."
    return f"The traces part at {diff.first.name}. {explanation(diff.first)}"


def advice(diff: Diff, verdict: Verdict) -> str:
    if _unknown_op_headline(diff, verdict) is not None:
        return wording.UNKNOWN_OP_ADVICE
    if not diff.layers:
        return "Send both machines the same prompts and images."
    if diff.first is None:
        return wording.NOTHING_TO_FIX
    return (
        f"Start with {diff.first.name}; later layers inherit its difference. "
        "vllm-toy report on each trace gives that side's own findings."
    )


def caveats(diff: Diff) -> list[str]:
    diverged = [
        f"Prompt {prompt}: tokens differ at position {position}; later rows are left out."
        for prompt, position in diff.diverged.items()
    ]
    return diverged + wording.unknown_op_caveats(diff.unknown_ops)


def explanation(layer: LayerDiff) -> str:
    if layer.origin is None:
        return ""
    measured = layer.measured
    if layer.origin == Origin.INPUTS:
        name = layer.suspect_input
        what = (
            f"Its inputs already differ: the {name} by {measured.differences[name]:.2g} "
            f"in head {measured.heads[name]}."
        )
        hint = "Look at the projections, RoPE, norms and MLP that run before it."
    else:
        what = (
            f"Attention did it: inputs that agree to {measured.inputs:.2g} give outputs that "
            f"differ by {measured.output:.2g} in head {measured.heads['output']}."
        )
        hint = "Each side matches its own settings, so compare their scale, window and mask."
    own_failures = " ".join(_own_failure(failure) for failure in layer.own_failures)
    return f"{what} {own_failures or hint}"


def _own_failure(failure: OwnFailure) -> str:
    finding = failure.record.finding
    causes = ", ".join(finding.causes)
    return f"{failure.side}'s own {failure.record.stage} check says {finding.verdict} ({causes})."


def table_row(layer: LayerDiff) -> list[str]:
    """Its name, its rows, each difference with its limit, and where a limit is exceeded."""
    measured = layer.measured
    numbers = (measured.inputs, layer.input_limit, measured.output, layer.output_limit)
    cells = [f"{number:.1e}" for number in numbers]
    return [layer.name, str(measured.rows), *cells, layer.origin or ""]
