"""What a page shows of a whole model, whether `verify`, shadow mode or a diff judged its parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.part_grid import Block, blocks_of
from vllm_toy.report.wording import Command
from vllm_toy.trace.schema import FAILURES


@dataclass(frozen=True, eq=False)
class Tile:
    """A part: its cell in the picture, and what a click on that tells."""

    name: str
    kind: str
    layer: str | None
    verdict: Verdict
    lines: Sequence[str]
    commands: Sequence[Command] = ()


@dataclass(frozen=True)
class ModelPicture:
    tiles: Sequence[Tile]  # In the order of the forward pass.

    @property
    def blocks(self) -> list[Block[Tile]]:
        return list(blocks_of(self.tiles))

    @property
    def failing(self) -> list[Tile]:
        """Bugs first, each verdict in the order of the forward pass."""
        failing = [tile for tile in self.tiles if tile.verdict in FAILURES]
        return sorted(failing, key=lambda tile: -tile.verdict.severity)

    @property
    def first(self) -> Tile | None:
        return next(iter(self.failing), None)

    @property
    def num_checked(self) -> int:
        return sum(tile.verdict != Verdict.UNCHECKED for tile in self.tiles)

    def number(self, tile: Tile) -> int:
        """Names need not be unique, as in a trace of two models."""
        return self.tiles.index(tile)
