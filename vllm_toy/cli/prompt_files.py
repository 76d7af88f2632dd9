"""Reads the prompts that users bring in a file."""

import json
from pathlib import Path

from vllm_toy.errors import InputError

Prompt = str | tuple[int, ...]

_FORMS = 'a string, a list of token ids, or an object with "prompt" or "prompt_token_ids"'
# As plain text, their headers, quotes and other columns would become prompts.
_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml")


def read_prompts(path: Path) -> list[Prompt]:
    """A .json file holds a list; any other has one prompt to a line, as JSON if it is .jsonl."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path} would be read as plain text, with a prompt on each line; "
            "save the prompts as .txt, .json or .jsonl"
        )
    text = _text(path)
    prompts: list[Prompt]
    if suffix == ".json":
        prompts = _from_list(text, path)
    elif suffix in (".jsonl", ".ndjson"):
        prompts = _from_json_lines(text, path)
    else:
        prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from None


def _from_list(text: str, path: Path) -> list[Prompt]:
    entries = _json(text, str(path)) if text.lstrip().startswith("[") else None
    if not isinstance(entries, list):
        raise InputError(
            f"{path} must hold a list of prompts; if it has one on each line, name it .jsonl"
        )
    return [_prompt(x, f"entry {number} of {path}") for number, x in enumerate(entries, 1)]


def _from_json_lines(text: str, path: Path) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() == "[":
            raise InputError(f"{path} holds one list over several lines; name it .json")
        if line.strip():
            place = f"line {number} of {path}"
            prompts.append(_prompt(_json(line, place), place))
    return prompts


def _json(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise InputError(
            f"{place} is not JSON: {error.msg} at {line}column {error.colno}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON: {error}") from None


def _prompt(entry: object, place: str) -> Prompt:
    if isinstance(entry, dict):
        # A table that is exported to JSON has null in the columns that a row does not use.
        if entry.get("multi_modal_data"):
            raise InputError(f"{place} has multi_modal_data; give pictures with --image")
        entry = entry.get("prompt_token_ids") or entry.get("prompt")
    if isinstance(entry, str) and entry:
        return entry
    if isinstance(entry, list) and entry and all(type(token) is int for token in entry):
        return tuple(entry)
    hint = "; token ids are whole numbers, without quotes" if isinstance(entry, list) else ""
    raise InputError(f"{place} is not a prompt: expected {_FORMS}{hint}")
