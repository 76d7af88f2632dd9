"""A folder, or a repository of the Hugging Face Hub at one revision."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers.utils import cached_file

from vllm_toy.errors import InputError
from vllm_toy.reference.source import first_line


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    download_dir: str | None

    @property
    def keywords(self) -> dict[str, str | None]:
        """For transformers' loaders."""
        return {"revision": self.revision, "cache_dir": self.download_dir}

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has, downloaded if need be."""
        for name in names:
            try:
                found = cached_file(
                    self.name,
                    name,
                    _raise_exceptions_for_missing_entries=False,
                    _raise_exceptions_for_connection_errors=False,
                    **self.keywords,
                )
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {self.name}: {first_line(error)}") from None
            if found is not None:
                return Path(found)
        return None


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"cannot read {path}: it holds no JSON object")
    return content
