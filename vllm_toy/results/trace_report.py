"""Turns a trace's totals into a `Report`, with a reason for everything that was not checked."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.registry import OPS
from vllm_toy.results.report import Counters, Report
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.results.totals import LayerSummary, PartSummary, skipped_ops, unknown_failures
from vllm_toy.text import counted, listed
from vllm_toy.trace.parts import ROW_SKIP_REASONS
from vllm_toy.trace.schema import REFUSALS, SKIP_REASONS, TOWER_INPUTS, Ask, EnginePath, Status

if TYPE_CHECKING:
    from vllm_toy.results.summary import OneRequest, Summary

HOW_TO_ASK = (
    'A request asks for a full check with "vllm_xargs": {"vllm_toy_check": 1}, '
    "if --toy-shadow-requests allows that."
)
# For each path through the engine: its name, and what shows that no check took it.
_PATHS: dict[str, tuple[str, str]] = {
    EnginePath.PREFIX_CACHE: ("the prefix cache", "no checked request hit it"),
    EnginePath.CHUNKED_PREFILL: ("chunked prefill", "no checked step went on with a prompt"),
    EnginePath.DRAFTS: ("speculative decoding", "no checked step had draft tokens"),
    EnginePath.PREEMPTION: ("preemption", "no checked step recomputed an answer"),
}


def report_of(summary: "Summary") -> Report:
    whole = summary.whole_model
    status = summary.status
    unchecked = [
        *summary.current.losses,
        *summary.losses,
        *_without_checks(summary),
        *_not_exercised(summary.current),
        *summary.current.sampler.not_exercised(is_of_all_requests=summary.request is None),
        *skipped_by_workers(status, whole.tokens_skipped(status)),
        *skipped_ops(summary.unknown_ops),
    ]
    notes = [
        *(_notes_on_request(summary.request) if summary.request else ()),
        *_notes_on_layers(summary),
        *(() if whole.unchecked else whole.notes),
        *summary.copies,
    ]
    return Report(
        parts=tuple(part.result for part in summary.parts),
        layers=tuple(layer.result for layer in summary.layers_that_ran),
        unchecked=(*dict.fromkeys(unchecked), *summary.gaps),
        notes=tuple(notes),
        reach=summary.current.reach.as_reach(),
        counters=Counters.of(status, summary.checks, unknown_failures(summary.unknown_ops)),
        newest=None if summary.newest is None else summary.newest.report,
    )


def skipped_by_workers(status: Status, tokens: Mapping[str, int]) -> list[Skipped]:
    """List what workers counted and did not check. `tokens` are the whole model's, by `RowSkip`."""
    refused = {code: count for code, count in status.asked.items() if code != Ask.ACCEPTED}
    with_reasons = [
        (
            Reason.TOKENS_SKIPPED,
            "Tokens left out of the whole model's checks",
            tokens,
            ROW_SKIP_REASONS,
        ),
        (
            Reason.TOKENS_SKIPPED,
            "Tokens left out of the sampler's checks",
            status.sampler_skipped,
            {},
        ),
        (
            Reason.ASK_REFUSED,
            "Requests that asked for a full check and were refused",
            refused,
            REFUSALS,
        ),
        (Reason.CHECKS_SKIPPED, "Checks not made", status.skipped, SKIP_REASONS),
    ]
    totals = {
        Reason.PAUSED: {
            "Workers that are paused, and check nothing until vllm-toy control --resume": (
                status.paused
            ),
            "Steps that workers served unchecked while paused": status.paused_steps,
        },
        Reason.DROPPED: {
            "Checks dropped because the queue was full or the engine stopped": status.dropped
        },
        Reason.PENDING: {
            "Checks that are still waiting, or were when their worker was killed": status.pending,
            "Tokens that wait for the whole model's reference, or did then": status.part_pending,
        },
        Reason.UNRECORDED: {
            "Findings lost to the size cap or a disk error": status.unrecorded,
            "Passes over the whole model lost to the size cap or a disk error": (
                status.part_unrecorded
            ),
            "Checks of the sampler lost to the size cap or a disk error": status.sampler_unrecorded,
        },
        Reason.ERRORS: {
            "Errors in shadow mode itself, which the server's log describes": status.errors
        },
    }
    found = []
    for reason, what, counts, words in with_reasons:
        found += [Skipped(reason, what, words.get(x, x), count) for x, count in counts.items()]
    for reason, counts in totals.items():
        found += [Skipped(reason, what, count=count) for what, count in counts.items()]
    return [each for each in found if each.count]


def _without_checks(summary: "Summary") -> Iterator[Skipped]:
    """List the request, layers and parts that have no check."""
    whole = summary.whole_model
    if whole.unchecked:
        ran = {op for layer in summary.layers for op in layer.checks_by_op}
        ops = " and ".join(x.label for x in OPS.values() if x.name in ran or x.is_layer_output)
        ops = f"the sampler, {ops}" if summary.sampler.tokens else ops
        rest = f"anything but {ops}, such as weights, projections, norms, MLPs and logits"
        yield Skipped(Reason.OUT_OF_SCOPE, rest, whole.unchecked)
    if summary.request is not None and not summary.request.ids.found:
        yield Skipped(Reason.NOT_SAMPLED, summary.request.ids.wanted, HOW_TO_ASK)
    yield from _grouped_by_why(summary.layers, "layer")
    if count := sum(layer.verdicts[Verdict.UNCHECKED] for layer in summary.layers):
        yield Skipped(Reason.NO_ROWS, "Checks in which no row could be judged", count=count)
    if not whole.unchecked:
        for why in whole.reasons:
            yield Skipped(Reason.MODEL_PARTLY_CHECKED, "the whole model", why)
        yield from _grouped_by_why(whole.parts, "part")
    yield from _grouped_by_why(summary.sampler.parts, "part")


def _grouped_by_why(totals: Iterable[LayerSummary | PartSummary], noun: str) -> Iterator[Skipped]:
    names_by_why: dict[str, list[str]] = defaultdict(list)
    for each in totals:
        if each.unchecked:
            names_by_why[each.unchecked].append(each.name)
    for why, names in names_by_why.items():
        yield Skipped(Reason.NO_CHECK, counted(len(names), noun), f"{why} ({listed(names)})")


def _not_exercised(summary: "Summary") -> list[Skipped]:
    """List what the engine had on and no check covered."""
    found: list[tuple[str, str]] = []
    for manifest in summary.manifests:
        found += manifest.features
        idle = [path for path in manifest.paths if path not in summary.reach.paths]
        found += [_PATHS.get(path, (path, "no checked step used it")) for path in idle]
    for kind, inputs in TOWER_INPUTS.items():
        tower = [each for each in summary.layers if each.layer.kind == kind]
        if tower and not any(each.checks for each in tower):
            found.append((inputs, "no layer of the tower has a check"))
    return [Skipped(Reason.NOT_EXERCISED, what, why) for what, why in found]


def _notes_on_request(request: "OneRequest") -> Iterator[str]:
    ids = request.ids
    if ids.found:
        yield (
            f"In the engine, that id stands for: {listed(sorted(ids.found))}. "
            "Only what was sampled from these counts here."
        )
    elif ids.similar:
        yield f"Similar ids of other requests: {listed(sorted(ids.similar))}."
    if request.server.failures:
        yield "The trace as a whole has failures; leave out --request to see them all."
    for skipped in skipped_by_workers(request.server, request.server.part_skipped):
        yield f"Over all requests: {skipped.sentence}"


def _notes_on_layers(summary: "Summary") -> Iterator[str]:
    num_layers = Counter(
        x for each in summary.layers if not each.layer.unchecked for x in each.notes
    )
    for design, count in summary.designs.items():
        num_layers[f"by design, {design}; the checks allow for it"] = count
    yield from (f"{counted(count, 'layer')}: {note}" for note, count in num_layers.items())
    if count := sum(layer.from_cache for layer in summary.layers):
        yield f"Checks that took earlier keys from the cache, and so trust it: {count:,}"
