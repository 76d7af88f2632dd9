"""Reads the prompts and pictures that users bring in files."""

import json
import re
import sys
from pathlib import Path

from PIL import ExifTags, Image

from vllm_toy.errors import InputError
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.text import printable
from vllm_toy.verification.exchange import max_tokens_of

Prompt = dict[str, object]  # With "prompt" or "prompt_token_ids", and perhaps "max_tokens".
_READ_FIELDS = ("prompt", "prompt_token_ids", "max_tokens")
_STARTS_LIKE_JSON = re.compile(r"""\s*(\[\s*)?\{\s*"[^"\n]*"\s*:""")
_FORMS = 'a string, a list of token ids, or an object with "prompt" or "prompt_token_ids"'
# As plain text, their headers, quotes and other columns would become prompts.
_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ORIENTATION = ExifTags.Base.Orientation


def read_prompts(path: Path) -> list[Prompt]:
    """Read a JSON list, JSON Lines, or text with a prompt on each line.

    The suffix decides. Where it names no JSON, as with a pipe or a .txt, the contents do.
    """
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path} would be read as plain text, with a prompt on each line; "
            "save the prompts as .txt, .json or .jsonl"
        )
    text = _text(path)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if suffix not in _JSON_SUFFIXES:
        suffix = _suffix_by_contents(text, lines)
    entries: dict[str, object]  # By their places.
    if suffix == ".json":
        entries = _from_list(text, path)
    elif suffix in _JSON_SUFFIXES:
        entries = _from_json_lines(text, path)
    else:
        entries = {f"line {number} of {path}": line for number, line in enumerate(lines, 1)}
    if not entries:
        raise InputError(f"{path} holds no prompts")
    prompts = [_prompt(entry, place) for place, entry in entries.items()]
    fields = {field for entry in entries.values() if isinstance(entry, dict) for field in entry}
    if ignored := sorted(fields - set(_READ_FIELDS)):
        print(printable(f"Not used from {path}: {', '.join(ignored)}."), file=sys.stderr)
    return prompts


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _suffix_by_contents(text: str, lines: list[str]) -> str:
    whole = _parsed(text)
    if isinstance(whole, list) and not all(type(x) is int for x in whole):
        return ".json"
    if _STARTS_LIKE_JSON.match(text):  # Even if it is broken further on.
        return ".json" if lines[0].startswith("[") else ".jsonl"
    return ".jsonl" if all(isinstance(_parsed(x), str | list | dict) for x in lines) else ".txt"


def _text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte-order mark decodes, with NULs.
        raise InputError(f"{path} is not UTF-8 text; save it as that")
    return text


def _from_list(text: str, path: Path) -> dict[str, object]:
    entries = _json(text, str(path)) if text.lstrip().startswith("[") else None
    if not isinstance(entries, list):
        raise InputError(
            f"{path} must hold a list of prompts; if it has one on each line, name it .jsonl"
        )
    return {f"entry {number} of {path}": x for number, x in enumerate(entries, 1)}


def _from_json_lines(text: str, path: Path) -> dict[str, object]:
    entries = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() == "[":
            raise InputError(f"{path} holds one list over several lines; name it .json")
        if line.strip():
            place = f"line {number} of {path}"
            entries[place] = _json(line, place)
    return entries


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
    max_tokens = None
    if isinstance(entry, dict):
        max_tokens = max_tokens_of(entry, place)
        # A table that is exported to JSON has null in the columns that a row does not use.
        if entry.get("multi_modal_data"):
            raise InputError(f"{place} has multi_modal_data; give pictures with --image")
        entry = entry.get("prompt_token_ids") or entry.get("prompt")
    if isinstance(entry, str) and entry:
        return {"prompt": entry, "max_tokens": max_tokens}
    if isinstance(entry, list) and entry and all(type(token) is int for token in entry):
        return {"prompt_token_ids": entry, "max_tokens": max_tokens}
    hint = "; token ids are whole numbers, without quotes" if isinstance(entry, list) else ""
    raise InputError(f"{place} is not a prompt: expected {_FORMS}{hint}")


def read_picture(path: Path) -> Image.Image:
    """Read a picture in 8 bits, with its transparency and orientation for an engine to apply."""
    try:
        with Image.open(path) as image:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            picture = _in_8_bits(image).convert(mode)
            tags = Image.Exif()
            tags[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} as a picture: {reason}") from None
    picture.info = {"exif": tags.tobytes()}
    return picture


def open_picture(path: Path) -> Image.Image:
    """Read a picture as it is displayed: upright, and on white."""
    return as_displayed(read_picture(path))


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit samples down. Pillow would clip them, and so turn most pictures white."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda sample: sample / 256).convert("L")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no fixed range; save it with 8 or 16 bits")
    return image
