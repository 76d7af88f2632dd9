"""A case in one safetensors file, with its spec in the metadata."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from vllm_toy.errors import InputError
from vllm_toy.oracle.arguments import as_keywords, keywords_of, parse_keywords
from vllm_toy.oracle.finding import Numbering
from vllm_toy.oracle.op import Case, Op
from vllm_toy.oracle.registry import op_named
from vllm_toy.trace.schema import NEWEST_CASE_FORMAT, Versioned, require_known_format, to_line

METADATA_KEY = "vllm_toy"


@dataclass(frozen=True)
class _Header:
    """What our files keep in their metadata."""

    format_version: int
    stage: str  # The op's name.
    spec: dict[str, object]  # Its keywords that are not tensors.
    numbering: Numbering | None


class StoredCase(NamedTuple):
    """A case whose keywords are not parsed yet, so that a command's flags can replace some."""

    op: Op
    tensors: dict[str, Tensor]  # Those that are no keywords.
    keywords: dict[str, object]
    numbering: Numbering | None

    @classmethod
    def of(
        cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path
    ) -> "StoredCase":
        header = _decode(metadata.get(METADATA_KEY, ""), path)
        op = op_named(header.stage)
        known = keywords_of(op.spec_type)
        own = {name: x for name, x in tensors.items() if name not in known}
        keywords = {name: x for name, x in tensors.items() if name in known} | header.spec
        return cls(op, own, keywords, header.numbering)

    def as_case(self) -> Case:
        spec = parse_keywords(self.op.spec_type, self.keywords)
        return Case(self.op, self.tensors, spec, self.numbering)


def to_bytes(case: Case) -> bytes:
    scalars = {name: x for name, x in as_keywords(case.spec).items() if not isinstance(x, Tensor)}
    header = _Header(case.op.case_format(case.spec), case.op.name, scalars, case.numbering)
    # safetensors refuses tensors that share memory.
    tensors = {name: x.contiguous().clone() for name, x in case.stored_tensors.items()}
    return safetensors.torch.save(tensors, {METADATA_KEY: to_line(header).decode()})


def load_case(path: Path) -> Case:
    with reading(path):
        tensors, metadata = read_safetensors(path)
    return StoredCase.of(tensors, metadata, path).as_case()


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file of tensors into an `InputError`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        yield
    except safetensors.SafetensorError as error:
        raise InputError(
            f"cannot read {path}: it is cut short, or is no safetensors file ({error})"
        ) from None
    except Exception as error:  # Each library has its own errors for damaged files.
        raise InputError(f"cannot read {path}: {str(error).partition('. ')[0]}") from None


def _decode(header: str, path: Path) -> _Header:
    import msgspec  # Writing does without it, and so does the parity suite on a bare machine.

    try:
        require_known_format(path, msgspec.json.decode(header, type=Versioned), NEWEST_CASE_FORMAT)
        return msgspec.json.decode(header, type=_Header)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path} has a damaged description: {error}") from None
