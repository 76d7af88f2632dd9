"""The steps of one attention call as NumPy arrays, computed by the oracle when asked for."""

from collections.abc import Iterator, Mapping

import numpy as np

from vllm_toy.oracle.attention.exact import intermediates
from vllm_toy.oracle.attention.problem import Problem


class Step(np.ndarray):
    """A float64 array, `[B, H, L, keys]` or for the output `[B, H, L, D]`."""

    @property
    def _finite(self) -> np.ndarray:
        return np.asarray(self)[np.isfinite(self)]

    @property
    def range(self) -> tuple[float, float]:
        """Of the finite elements, like `norm`. Hidden logits are minus infinity."""
        finite = self._finite
        if not finite.size:
            return np.nan, np.nan
        return float(finite.min()), float(finite.max())

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self._finite))

    @property
    def zero_share(self) -> float:
        return float((np.asarray(self) == 0).mean())

    @property
    def summary(self) -> str:
        low, high = self.range
        sizes = f"{low:.3g} to {high:.3g}, norm {self.norm:.3g}"
        return f"{list(self.shape)}, {sizes}, {self.zero_share:.0%} zeros"


class Steps(Mapping[str, Step]):
    def __init__(self, problem: Problem | None) -> None:
        self._problem = problem
        self._names = () if problem is None else intermediates.NAMES

    def __getitem__(self, name: str) -> Step:
        if self._problem is None or name not in self._names:
            raise KeyError(f"{name!r}; the steps are: {', '.join(self) or 'none'}")
        step = intermediates.compute(self._problem, name)
        return step.cpu().numpy().view(Step)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return "\n".join(f"{name:17} {step.summary}" for name, step in self.items())
