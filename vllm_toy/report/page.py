"""Renders a view as a self-contained page. Users' text is escaped, or set as text by a script."""

import html
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from vllm_toy.oracle.finding import Verdict
from vllm_toy.report.part_grid import GridBlock, blocks_of
from vllm_toy.report.view import ResultView, View
from vllm_toy.text import printable
from vllm_toy.trace.schema import FAILURES

_ASSETS = files(__package__) / "assets"


@dataclass(frozen=True, repr=False)
class Page:
    """An HTML page, which displays by itself in a notebook."""

    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" allow="clipboard-write" title="vllm_toy report" '
        frame += 'style="width:100%;height:48rem;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def render(view: View) -> Page:
    content = view.page()
    assert content is not None, "only a command with a page takes --html"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    environment.globals["asset"] = _asset
    environment.policies["json.dumps_function"] = json.dumps
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template(content.template)
    return Page(
        template.render(content.values, view=view, runs=content.titles, meters=content.meters)
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


@dataclass(frozen=True)
class ModelPicture:
    """A whole model on a page, with a cell for each part."""

    tiles: Sequence[ResultView]  # In the order of the forward pass.

    @property
    def blocks(self) -> list[GridBlock[ResultView]]:
        return list(blocks_of(self.tiles))

    @property
    def failing(self) -> list[ResultView]:
        """The parts beyond rounding: bugs first, then in the order of the forward pass."""
        failing = [tile for tile in self.tiles if tile.verdict in FAILURES]
        return sorted(failing, key=lambda tile: -tile.verdict.severity)

    @property
    def first(self) -> ResultView | None:
        return next(iter(self.failing), None)

    @property
    def num_checked(self) -> int:
        return sum(tile.verdict != Verdict.UNCHECKED for tile in self.tiles)

    def number(self, tile: ResultView) -> int:
        """Identify a part by its place. Names need not be unique, as in a trace of two models."""
        return self.tiles.index(tile)
