"""Sums up a trace by layer, in memory that does not grow with the number of findings."""

import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm_toy.oracle.finding import HEALTH, Verdict, worst_of
from vllm_toy.trace.reader import Trace, file_of
from vllm_toy.trace.schema import SKIP_REASONS, Layer, Manifest, Record, Status

# A sampled check sees a few heads, and one such head is normal. All of a layer's are not.
_ONLY_IF_EVERYWHERE = ("dead_query", "dead_key", "dead_value", "many_zeros", "uniform_attention")


@dataclass
class LayerSummary:
    model: str
    layer: Layer
    num_heads: int = 0  # Over all ranks.
    rows: int = 0
    from_cache: int = 0
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    phases: Counter[str] = field(default_factory=Counter)  # Attention checks only.
    rope_checks: int = 0
    head_ratios: dict[int, float] = field(default_factory=dict)  # By global head.
    # By verdict and likeliest cause: how often, and the record that shows it best.
    failures: Counter[tuple[Verdict, str]] = field(default_factory=Counter)
    examples: dict[tuple[Verdict, str], Record] = field(default_factory=dict)
    _flags: Counter[str] = field(default_factory=Counter)

    def add(self, record: Record) -> None:
        finding = record.finding
        self.verdicts[finding.verdict] += 1
        self._flags.update(finding.health)
        if finding.verdict == Verdict.UNCHECKED:
            return
        self.rows += finding.rows
        self.from_cache += record.history == "cache"
        if record.stage == "rope":
            self.rope_checks += 1
        else:
            self.phases[record.phase] += 1
        ratios = self.head_ratios
        for head, ratio in enumerate(finding.head_ratios, record.first_head):
            if ratio > ratios.get(head, -1):
                ratios[head] = ratio
        if record.failed:
            kind = (finding.verdict, finding.causes[0] if finding.causes else "unexplained")
            self.failures[kind] += 1
            if kind not in self.examples or (record.case and not self.examples[kind].case):
                self.examples[kind] = record

    @property
    def checks(self) -> int:
        return self.verdicts.total() - self.verdicts[Verdict.UNCHECKED]

    @property
    def verdict(self) -> Verdict:
        return worst_of(self.verdicts)

    @property
    def budget_ratio(self) -> float:
        return max(self.head_ratios.values(), default=0.0)

    @property
    def ranked_failures(self) -> list[tuple[Verdict, str]]:
        """Bugs first, and named causes before `unexplained`."""
        return sorted(
            self.failures,
            key=lambda kind: (-kind[0].severity, kind[1] == "unexplained", -self.failures[kind]),
        )

    @property
    def causes(self) -> list[str]:
        return list(dict.fromkeys(cause for _, cause in self.ranked_failures))

    @property
    def health(self) -> list[str]:
        needed = dict.fromkeys(_ONLY_IF_EVERYWHERE, max(1, self.phases.total()))
        return [flag for flag in HEALTH if self._flags[flag] >= needed.get(flag, 1)]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.layer.name,
            "kind": self.layer.kind,
            "index": self.layer.index,
            "model": self.model,
            "verdict": self.verdict,
            "causes": self.causes,
            "checks": self.checks,
            "rows": self.rows,
            "budget_ratio": self.budget_ratio,
            "health": self.health,
            "heads": self.num_heads,
            "heads_checked": len(self.head_ratios),
            "phases": dict(self.phases),
            "rope_checks": self.rope_checks,
            "checks_with_cached_history": self.from_cache,
            "unchecked": self.layer.unchecked,
            "notes": self.layer.notes,
            "failures": [
                {"count": self.failures[kind], **_example(self.examples[kind])}
                for kind in self.ranked_failures
            ],
        }


def reproduction(record: Record) -> str:
    return f"vllm-toy check {shlex.quote(str(file_of(record, record.case or '')))}"


def _example(record: Record) -> dict[str, Any]:
    finding, worst = record.finding, record.finding.worst
    return {
        "verdict": finding.verdict,
        "causes": finding.causes,
        "stage": record.stage,
        "phase": record.phase,
        "head": worst and worst.head,
        "row": worst and worst.row,
        "rank": record.rank,
        "request": record.request,
        "evidence": finding.evidence,
        "case": record.case and str(file_of(record, record.case)),
    }


@dataclass
class Summary:
    manifests: list[Manifest]
    layers: list[LayerSummary]
    status: Status

    @property
    def checks(self) -> int:
        return sum(layer.checks for layer in self.layers)

    @property
    def verdict(self) -> Verdict:
        # A failure that a full disk kept out of the records is still a failure.
        counted = [v for v in (Verdict.PRECISION_LOSS, Verdict.BUG) if self.status.verdicts.get(v)]
        return worst_of([*(layer.verdict for layer in self.layers), *counted])

    @property
    def headline(self) -> str:
        verdict = self.verdict
        if verdict == Verdict.UNCHECKED:
            return "Nothing was checked, so this is not a pass."
        if verdict == Verdict.ROUNDING:
            sick = (
                f", but the model looks unhealthy from {first.layer.name} on"
                if (first := self._unhealthy)
                else ""
            )
            skipped = sum(self.status.skipped.values())
            more = f" Another {skipped:,} were planned and not made." if skipped else ""
            return f"All {self.checks:,} checks are within what rounding explains{sick}.{more}"
        worst = [layer for layer in self.layers if layer.verdict == verdict]
        what = "A bug" if verdict == Verdict.BUG else "No bug, but precision is lost"
        if not worst:
            return f"{what}: counted, but its record did not reach the disk. See the server's log."
        others = (
            f", and in {len(worst) - 1} more of {len(self.layers)} layers" if len(worst) > 1 else ""
        )
        return f"{what} in {worst[0].layer.name} ({worst[0].causes[0]}){others}."

    @property
    def _unhealthy(self) -> LayerSummary | None:
        # Padding leaves rows without keys in healthy models too.
        return next((layer for layer in self.layers if set(layer.health) - {"empty_rows"}), None)

    @property
    def advice(self) -> str:
        verdict = self.verdict
        if verdict == Verdict.UNCHECKED:
            return "Send a request, or see below why the layers cannot be checked."
        if verdict == Verdict.ROUNDING and (sick := self._unhealthy):
            symptom = HEALTH[sick.health[0]]
            return f"The kernels are right. Look at what feeds {sick.layer.name}: {symptom}"
        if (
            worst := next(
                (each for each in self.layers if each.failures and each.verdict == verdict), None
            )
        ) is None:
            return (
                "Nothing in these layers needs fixing."
                if verdict == Verdict.ROUNDING
                else "Read the server's log."
            )
        record = worst.examples[worst.ranked_failures[0]]
        steps = [f"Start with {worst.layer.name}.", *record.finding.evidence[:1]]
        if record.case:
            steps.append(f"Reproduce it without the model: {reproduction(record)}")
        return " ".join(steps)

    @property
    def coverage(self) -> str:
        checked = [layer for layer in self.layers if layer.checks]
        heads, covered = (
            sum(each.num_heads for each in self.layers),
            sum(len(each.head_ratios) for each in checked),
        )
        phases = sorted({phase for layer in checked for phase in layer.phases}, reverse=True)
        rope = "with" if any(layer.rope_checks for layer in checked) else "without"
        return (
            f"Checked: {len(checked)} of {len(self.layers)} layers "
            f"and {covered:,} of {heads:,} heads, in "
            f"{self.checks:,} checks ({', '.join(phases) or 'no phase'}; {rope} RoPE)."
        )

    @property
    def designs(self) -> Counter[str]:
        """Each back end's known coarseness, and the number of layers that it applies to."""
        return Counter(each.layer.design for each in self.layers if each.layer.design)

    @property
    def caveats(self) -> list[str]:
        """What was not checked, or not fully, and what is amiss besides the verdict."""
        counts: Counter[str] = Counter()
        for each in self.layers:
            if each.layer.unchecked:
                counts[f"unchecked, because {each.layer.unchecked}"] += 1
            else:
                counts.update(each.layer.notes)
                counts["unchecked, because no row has been checked yet"] += not each.checks
            counts.update(f"{flag}: {HEALTH[flag]}" for flag in each.health)
        for design, count in self.designs.items():
            counts[f"by design, {design}; the checks allow for it"] = count
        lines = [
            f"{count} {'layer' if count == 1 else 'layers'}: {text}"
            for text, count in counts.items()
            if count
        ]
        totals = {
            "Checks that took earlier keys from the cache, and so trust it": sum(
                each.from_cache for each in self.layers
            ),
            **{
                f"Checks not made, because {SKIP_REASONS.get(reason, reason)}": count
                for reason, count in self.status.skipped.items()
            },
            "Checks in which no row could be judged": sum(
                each.verdicts[Verdict.UNCHECKED] for each in self.layers
            ),
            "Checks dropped because the queue was full": self.status.dropped,
            "Findings lost to the size cap or a disk error": self.status.unrecorded,
            "Errors in shadow mode itself, which the server's log describes": self.status.errors,
        }
        return [*lines, *(f"{text}: {count:,}" for text, count in totals.items() if count)]

    def to_json(self) -> dict[str, Any]:
        runs = [
            {
                name: getattr(m, name)
                for name in ("model", "device", "dtype", "rank", "versions", "settings")
            }
            for m in self.manifests
        ]
        return {
            "verdict": self.verdict,
            "checks": self.checks,
            "rows": sum(layer.rows for layer in self.layers),
            "dropped": self.status.dropped,
            "skipped": self.status.skipped,
            "by_design": [
                {"description": design, "layers": count} for design, count in self.designs.items()
            ],
            "unrecorded": self.status.unrecorded,
            "errors": self.status.errors,
            "runs": runs,
            "layers": [layer.to_json() for layer in self.layers],
        }


def summarise(trace: Trace, observe: Callable[[str, Record], None] | None = None) -> Summary:
    """`observe` sees each record with its model's name, which saves a second pass."""
    layers: dict[tuple[str, str], LayerSummary] = {}
    for run in trace.runs:
        model = run.manifest.model
        for layer in run.manifest.layers:
            summary = layers.setdefault((model, layer.name), LayerSummary(model, layer))
            # A rank whose files were not copied in shows as heads without checks.
            summary.num_heads = max(
                summary.num_heads, layer.total_heads, layer.first_head + layer.num_heads
            )
        for record in run.records():
            layers[model, record.layer].add(record)
            if observe is not None:
                observe(model, record)
    models = list(dict.fromkeys(model for model, _ in layers))
    ordered = sorted(
        layers.values(),
        key=lambda s: (models.index(s.model), s.layer.kind != "vision", s.layer.index),
    )
    status = Status.total(run.status for run in trace.runs)
    return Summary([run.manifest for run in trace.runs], ordered, status)
