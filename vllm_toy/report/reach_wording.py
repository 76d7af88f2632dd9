"""How far a trace's checks went, and what the engine had on that they did not exercise."""

from typing import NamedTuple

from vllm_toy.report import wording
from vllm_toy.results.summary import Summary
from vllm_toy.results.totals import ReachTotals
from vllm_toy.trace.schema import EnginePath


class NotExercised(NamedTuple):
    what: str
    why: str


_PATHS: dict[str, NotExercised] = {
    EnginePath.PREFIX_CACHE: NotExercised("the prefix cache", "no checked request hit it"),
    EnginePath.CHUNKED_PREFILL: NotExercised(
        "chunked prefill", "no checked step went on with a prompt"
    ),
    EnginePath.DRAFTS: NotExercised("speculative decoding", "no checked step had draft tokens"),
    EnginePath.PREEMPTION: NotExercised("preemption", "no checked step recomputed an answer"),
}
_IMAGES = NotExercised("images", "no layer of the tower has a check")


def not_exercised(summary: Summary) -> list[NotExercised]:
    found = []
    for manifest in summary.manifests:
        found += [NotExercised(*feature) for feature in manifest.features]
        idle = [path for path in manifest.paths if path not in summary.reach.paths]
        found += [_PATHS.get(x, NotExercised(x, "no checked step used it")) for x in idle]
    tower = [each for each in summary.layers if each.layer.kind == "vision"]
    if tower and not any(each.checks for each in tower):
        found.append(_IMAGES)
    return list(dict.fromkeys(found))


def caveats(summary: Summary) -> list[str]:
    return [f"Not exercised: {x.what}, because {x.why}." for x in not_exercised(summary)]


def sentences(reach: ReachTotals) -> list[str]:
    extent = []
    if reach.longest_request:
        tokens = wording.counted(reach.longest_request, "token")
        extent.append(f"the longest request had {tokens}")
    if reach.widest_batch:
        extent.append(f"the widest batch had {wording.counted(reach.widest_batch, 'request')}")
    if reach.experts_used is not None:  # Rounded down, so that 100% means all.
        extent.append(f"tokens reached {int(100 * reach.experts_used)}% of the experts")
    lines = [f"Of what was checked, {', and '.join(extent)}."] if extent else []
    if reach.attention_noise and reach.max_attention_error is not None:
        lines.append(
            f"Attention was allowed the noise of {_joined(reach.attention_noise)}, and its "
            f"largest absolute error was {reach.max_attention_error:.3g}."
        )
    if reach.noise:
        text = f"The parts were allowed the noise of {_joined(reach.noise)}"
        if reach.max_logit_error is not None:
            text += f", and the largest absolute error of a logit was {reach.max_logit_error:.3g}"
        lines.append(f"{text}.")
    return lines


def as_json(reach: ReachTotals) -> dict[str, object]:
    """Null stands for what the trace does not say."""
    return {
        "longest_request": reach.longest_request or None,
        "widest_batch": reach.widest_batch or None,
        "experts_used": reach.experts_used,
        "noise": _joined(reach.noise or reach.attention_noise) or None,
        "attention_noise": _joined(reach.attention_noise) or None,
        "max_attention_error": reach.max_attention_error,
        "max_logit_error": reach.max_logit_error,
    }


def _joined(names: set[str]) -> str:
    return " and ".join(sorted(names))
