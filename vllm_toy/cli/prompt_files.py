"""Reads the prompts that users bring in a file."""

import json
from pathlib import Path

from vllm_toy.errors import InputError

Prompt = str | tuple[int, ...]

_FORMS = 'a string, a list of token ids, or an object with "prompt" or "prompt_token_ids"'


def read_prompts(path: Path) -> list[Prompt]:
    """A .json file holds a list; any other has one prompt to a line, as JSON if it is .jsonl."""
    text = _text(path)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    suffix = path.suffix.lower()
    prompts: list[Prompt]
    if suffix == ".json":
        entries = _json(text, str(path))
        if not isinstance(entries, list):
            raise InputError(f"{path} must hold a list of prompts")
        prompts = [_prompt(x, f"entry {number} of {path}") for number, x in enumerate(entries, 1)]
    elif suffix == ".jsonl":
        places = {f"line {number} of {path}": line for number, line in lines.items()}
        prompts = [_prompt(_json(line, place), place) for place, line in places.items()]
    else:
        prompts = [line.strip() for line in lines.values()]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts


def _text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as that")
    return text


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
        if "multi_modal_data" in entry:
            raise InputError(f"{place} has multi_modal_data; give pictures with --image")
        entry = entry.get("prompt_token_ids", entry.get("prompt"))
    if isinstance(entry, str) and entry:
        return entry
    if isinstance(entry, list) and entry and all(type(token) is int for token in entry):
        return tuple(entry)
    hint = "; token ids are whole numbers, without quotes" if isinstance(entry, list) else ""
    raise InputError(f"{place} is not a prompt: expected {_FORMS}{hint}")
