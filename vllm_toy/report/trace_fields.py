"""The keys that `vllm-toy report --json` adds to those of every command."""

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.json_output import unknown_ops_json
from vllm_toy.report.view import JsonObject
from vllm_toy.results.skipped import Reason
from vllm_toy.results.summary import Summary
from vllm_toy.results.totals import FailureGroup, LayerSummary, PartSummary
from vllm_toy.trace.parts import PartFailure
from vllm_toy.trace.reader import file_of
from vllm_toy.trace.schema import Manifest, Record


def summary_fields(summary: Summary) -> JsonObject:
    designs = summary.designs.items()
    idle = summary.report.skipped_for(Reason.NOT_EXERCISED)
    request = summary.request
    current = summary.current
    server = request.server if request else summary.status
    return {
        "missing": [gap.what for gap in summary.gaps],
        "checks": summary.checks,
        "rows": summary.rows,
        "dropped": summary.status.dropped,
        "skipped": summary.status.skipped,
        "by_design": [{"description": design, "layers": count} for design, count in designs],
        "unrecorded": summary.status.unrecorded,
        "errors": summary.status.errors,
        "not_understood": unknown_ops_json(summary.unknown_ops),
        "runs": [_run(manifest) for manifest in summary.manifests],
        "layers": [_layer(layer, summary) for layer in summary.layers],
        "whole_model": _whole_model(summary),
        "first": _first(summary),
        "parts": [_part(part, summary) for part in summary.parts],
        "not_exercised": [{"what": each.what, "why": each.why} for each in idle],
        "newest_start": {"verdict": current.verdict, "checks": current.checks},
        "paused": server.paused > 0,
        "asked": server.asked,
        "request": request and {"id": request.ids.wanted, "engine_ids": sorted(request.ids.found)},
    }


def _run(manifest: Manifest) -> JsonObject:
    return {
        "model": manifest.model,
        "device": manifest.device,
        "dtype": manifest.dtype,
        "rank": manifest.rank,
        "started": manifest.started,
        "versions": manifest.versions,
        "settings": manifest.settings,
    }


def _layer(summary: LayerSummary, trace: Summary) -> JsonObject:
    layer = summary.layer
    return {
        "name": layer.name,
        "kind": layer.kind,
        "index": layer.index,
        "model": summary.model,
        "verdict": summary.verdict,
        "causes": summary.causes,
        "checks": summary.checks,
        "rows": summary.rows,
        "budget_ratio": summary.budget_ratio,
        "health": summary.health,
        "heads": summary.num_heads,
        "heads_checked": len(summary.head_ratios),
        "phases": summary.phases,
        "checks_by_op": summary.checks_by_op,
        "checks_with_cached_history": summary.from_cache,
        "unchecked": layer.unchecked,
        "notes": layer.notes,
        "not_exercised": summary.not_exercised,
        "failures": [
            _failure(x) | {"earlier_start": trace.is_from_an_earlier_start(summary, x)}
            for x in summary.failures
        ],
    }


def _failure(failure: FailureGroup[Record]) -> JsonObject:
    record = failure.example
    finding = record.finding
    return {
        "count": failure.count,
        "verdict": finding.verdict,
        "causes": finding.causes,
        "stage": record.stage,
        "phase": record.phase,
        "head": finding.worst and finding.worst.head,
        "row": finding.worst and finding.worst.row,
        "rank": record.rank,
        "request": record.request,
        "evidence": finding.evidence,
        "case": record.case and str(file_of(record, record.case)),
    }


def _first(summary: Summary) -> str | None:
    return next((part.name for part in summary.parts_with(Verdict.BUG)), None)


def _whole_model(summary: Summary) -> JsonObject:
    whole = summary.whole_model
    return {
        "of": whole.subject,
        "methods": whole.methods,
        "unchecked": whole.unchecked,
        "first": _first(summary),
        "tokens": whole.tokens,
        "phases": whole.phases,
        "skipped": whole.tokens_skipped(summary.status),
        "notes": whole.notes,
    }


def _part(part: PartSummary, trace: Summary) -> JsonObject:
    return {
        "name": part.name,
        "kind": part.kind,
        "layer": part.layer,
        "model": part.model,
        "verdict": part.verdict,
        "causes": part.causes,
        "checks": part.checks,
        "rows": part.rows,
        "budget_ratio": part.budget_ratio,
        "unchecked": part.unchecked,
        "failures": [
            _part_failure(x) | {"earlier_start": trace.is_from_an_earlier_start(part, x)}
            for x in part.failures
        ],
    }


def _part_failure(failure: FailureGroup[PartFailure]) -> JsonObject:
    example = failure.example
    return {
        "count": failure.count,
        "verdict": failure.verdict,
        "causes": example.finding.causes,
        "phases": example.phases,
        "requests": example.requests,
        "evidence": example.finding.evidence,
    }
