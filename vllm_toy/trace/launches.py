"""Groups runs into launches: the ranks that one start of an engine wrote."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_toy.trace.run import WorkerRun
from vllm_toy.trace.schema import Manifest


@dataclass
class Launch:
    runs: list[WorkerRun]  # One for each rank.

    @property
    def name(self) -> str:
        return str(self.runs[0].path)

    @property
    def ranks(self) -> set[int]:
        return {run.manifest.rank for run in self.runs}

    @property
    def world_size(self) -> int:
        """At least this many. Not every manifest counts the stages of a pipeline."""
        settings = self.runs[0].manifest.settings
        stated = [settings.get(name) for name in ("world_size", "tensor_parallel_size")]
        sizes = [size for size in stated if isinstance(size, int)]
        return max([*sizes, max(self.ranks) + 1])


def _engine(manifest: Manifest) -> str:
    return repr((manifest.model, manifest.dtype, manifest.settings, manifest.start_id))


def launches(runs: Iterable[WorkerRun]) -> list[Launch]:
    """`runs` are in the order of their starts. Each joins the last launch that lacks its rank."""
    by_engine: dict[str, list[Launch]] = defaultdict(list)
    for run in runs:
        alike = by_engine[_engine(run.manifest)]
        lacking = (each for each in reversed(alike) if run.manifest.rank not in each.ranks)
        launch = next(lacking, None)
        if launch is None:
            alike.append(Launch([run]))
        else:
            launch.runs.append(run)
    return [launch for alike in by_engine.values() for launch in alike]


def newest_start(runs: Sequence[WorkerRun]) -> list[WorkerRun]:
    """The runs of the last launch, with those of its data-parallel replicas."""
    return start_of(runs[-1], runs) if runs else []


def start_of(one: WorkerRun, runs: Sequence[WorkerRun]) -> list[WorkerRun]:
    """Those of `runs` that started together with `one`."""
    if one.manifest.start_id:
        return [run for run in runs if run.manifest.start_id == one.manifest.start_id]
    return next(each.runs for each in launches(runs) if any(run is one for run in each.runs))
