"""Fills in a self-contained page. Users' text is escaped here, or set as text by a script."""

import html
import json
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from vllm_toy.text import printable

_ASSETS = files(__package__) / "assets"


@dataclass(frozen=True, repr=False)
class Page:
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        file = Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" allow="clipboard-write" title="vllm_toy report" '
        frame += 'style="width:100%;height:48rem;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


class Meter(NamedTuple):
    """How much of something was checked. It stands beside the verdict."""

    label: str
    done: int
    total: int
    unit: str


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def render(template: str, **values: object) -> Page:
    """`assets/base.html` needs a `statement`, `runs` and `meters`."""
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
    return Page(environment.get_template(template).render(values))
