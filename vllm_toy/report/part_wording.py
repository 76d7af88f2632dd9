"""The sentences of a trace's report that are about the whole model."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report import wording
from vllm_toy.results.totals import FailureGroup
from vllm_toy.results.whole_model import PartSummary, WholeModel
from vllm_toy.trace.parts import ROW_SKIP_REASONS, Method, PartFailure
from vllm_toy.trace.schema import Status

_METHODS: dict[str, str] = {Method.BY_PART: "part by part", Method.BY_PATH: "by a token's path"}


def how(whole: WholeModel) -> str:
    """Such as "part by part"."""
    methods = [_METHODS.get(method, f"by the method {method!r}") for method in whole.methods]
    return " and ".join(methods) or "by an unknown method"


def subject(whole: WholeModel) -> str:
    """What the parts are of. A tower's and a projector's are not among them."""
    return "language model" if whole.has_encoder else "model"


def covered(whole: WholeModel) -> str:
    if whole.unchecked:
        return f"Attention only: the whole model was not checked, because {whole.unchecked}."
    phases = ", ".join(sorted(whole.phases, reverse=True)) or "no phase"
    return (
        f"The whole {subject(whole)}, {how(whole)}: "
        f"{whole.parts_checked:,} of {len(whole.parts):,} parts, "
        f"on {wording.counted(whole.tokens, 'token')} ({phases})."
    )


def finding(whole: WholeModel, verdict: Verdict) -> str | None:
    """Names the first part with this verdict."""
    failing = whole.parts_with(verdict)
    if not failing:
        return None
    first = failing[0]
    text = f"{first.name} ({first.causes[0]})"
    if len(failing) > 1:
        text += f"; in all, {len(failing):,} of {len(whole.parts):,} parts are wrong"
    return text


def place(part: PartSummary, failure: FailureGroup[PartFailure]) -> str:
    example = failure.example
    words = [part.name, " ".join([" and ".join(example.phases), part.kind]).strip()]
    if example.requests:
        noun = "request" if len(example.requests) == 1 else "requests"
        words.append(f"{noun} {wording.listed(example.requests)}")
    return f"{', '.join(words)} ({failure.count:,} of {wording.counted(part.checks, 'check')})"


def caveats(whole: WholeModel, status: Status) -> list[str]:
    lines = []
    if not whole.unchecked:
        lines += [
            f"Some of the time or on some workers, the whole model was not checked, because {text}."
            for text in whole.reasons
        ]
        lines += _unchecked_parts(whole)
        lines += whole.notes
    lines += skipped_tokens(skipped(whole, status))
    if status.part_unrecorded:
        lines.append(lost_passes(status))
    return lines


def lost_passes(status: Status) -> str:
    count = status.part_unrecorded
    return f"Passes over the whole model lost to the size cap or a disk error: {count:,}"


def skipped(whole: WholeModel, status: Status) -> Counter[str]:
    """The counters know of more, unless they lag behind the passes."""
    return Counter(status.part_skipped) | whole.skipped


def skipped_tokens(counts: Mapping[str, int]) -> list[str]:
    return [
        f"Tokens left out of the whole model's checks, because "
        f"{ROW_SKIP_REASONS.get(reason, reason)}: {count:,}"
        for reason, count in counts.items()
        if count
    ]


def _unchecked_parts(whole: WholeModel) -> list[str]:
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for part in whole.parts:
        if part.unchecked:
            names_by_reason[part.unchecked].append(part.name)
    return [
        f"{wording.counted(len(names), 'part')}: unchecked, because {reason} "
        f"({wording.listed(names)})"
        for reason, names in names_by_reason.items()
    ]
