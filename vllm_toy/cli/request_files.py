"""Reads the prompts and pictures that users bring in files."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from vllm_toy.errors import InputError
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.text import printable
from vllm_toy.verification.workload.bodies import MAX_REQUESTS, read_request

Prompt = dict[str, object]  # As `read_request` returns it.
_MAX_MEGABYTES = 256
_REQUEST_FIELDS = ("body", "request", "messages", "conversations", "prompt", "prompt_token_ids")
_STARTS_LIKE_JSON = re.compile(r"""\s*(\[\s*)?\{\s*"[^"\n]*"\s*:""")
_FORMS = (
    "a string, a list of token ids, or an object with prompt, prompt_token_ids, messages, "
    "conversations or body"
)
# As plain text, their headers, quotes and other columns would become prompts.
_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ORIENTATION = ExifTags.Base.Orientation


def read_prompts(*paths: Path) -> list[Prompt]:
    """Read files of prompts and requests. A batch's outputs join its inputs in any of them."""
    entries = [entry for path in paths for entry in _entries(path).items()]
    prompts = []
    unused: dict[str, None] = {}
    for place, entry in _with_outputs(entries):
        if not isinstance(entry, dict):
            entry = {"prompt_token_ids" if isinstance(entry, list) else "prompt": entry}
        fields, others = read_request(entry, place)
        prompts += _prompts(fields, place)
        unused |= dict.fromkeys(others)
        if len(prompts) > MAX_REQUESTS:
            raise InputError(
                f"--prompts takes at most {MAX_REQUESTS:,} requests, and {place} is past that; "
                "keep those that went wrong"
            )
    if unused:
        files = ", ".join(map(str, paths))
        print(printable(f"Not used from {files}: {', '.join(unused)}."), file=sys.stderr)
    return prompts


def _entries(path: Path) -> dict[str, object]:
    """Read JSON, JSON Lines, or text with a prompt on each line. Return each entry by its place.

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
    entries: dict[str, object]
    if suffix == ".json":
        entries = _from_json(text, lines, path)
    elif suffix in _JSON_SUFFIXES:
        entries = _from_json_lines(text, path)
    else:
        entries = {f"line {number} of {path}": line for number, line in enumerate(lines, 1)}
    if not entries:
        raise InputError(f"{path} holds no prompts")
    return entries


def _is_output(entry: Any) -> bool:
    """Whether it is a line of a batch's output, which has no request of its own."""
    if not isinstance(entry, dict) or entry.get("custom_id") is None:
        return False
    has_request = any(entry.get(name) for name in _REQUEST_FIELDS)
    return not has_request and bool(entry.keys() & {"response", "error"})


def _with_outputs(entries: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, object]]:
    """Give each line of a batch's input the response with its `custom_id`."""
    outputs: dict[str, tuple[str, Any]] = {}
    for place, entry in entries:
        if _is_output(entry):
            first, _ = outputs.setdefault(str(entry["custom_id"]), (place, entry))
            if first != place:
                raise InputError(f"{first} and {place} have the same custom_id")
    joined: dict[str, str] = {}
    for place, entry in entries:
        if _is_output(entry):
            continue
        key = str(entry.get("custom_id")) if isinstance(entry, dict) else None
        if key is not None and key in outputs:
            if joined.setdefault(key, place) != place:
                raise InputError(f"{joined[key]} and {place} have the same custom_id")
            where, output = outputs[key]
            if output.get("error") or not output.get("response"):
                print(printable(f"No answer to score: {where} is an error."), file=sys.stderr)
            else:
                entry = entry | {"response": output["response"]}
        yield place, entry
    for key in sorted(outputs.keys() - joined.keys())[:1]:
        raise InputError(
            f"{outputs[key][0]} answers {key[:80]!r}, and no request has that custom_id; "
            "give the batch's input with another --prompts"
        )


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _suffix_by_contents(text: str, lines: list[str]) -> str:
    whole = _parsed(text)
    if isinstance(whole, dict) or (isinstance(whole, list) and {*map(type, whole)} - {int}):
        return ".json"
    if _STARTS_LIKE_JSON.match(text):  # Even if it is broken further on.
        return ".json" if lines[0].startswith("[") else ".jsonl"
    return ".jsonl" if all(isinstance(_parsed(x), str | list | dict) for x in lines) else ".txt"


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_MEGABYTES * 2**20 + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte-order mark decodes, with NULs.
        raise InputError(f"{path} is not UTF-8 text; save it as that")
    if len(text) > _MAX_MEGABYTES * 2**20:
        raise InputError(f"{path} is over {_MAX_MEGABYTES} MB; keep the requests that went wrong")
    return text


def _from_json(text: str, lines: Sequence[str], path: Path) -> dict[str, object]:
    has_lines = len(lines) > 1 and _parsed(lines[0]) is not None
    entries = None if has_lines else _json(text if lines else "[]", str(path))
    if isinstance(entries, dict):
        return {str(path): entries}
    if not isinstance(entries, list):
        raise InputError(
            f"{path} must hold one request or a list; if it has one on each line, name it .jsonl"
        )
    return {f"entry {number} of {path}": x for number, x in enumerate(entries, 1)}


def _from_json_lines(text: str, path: Path) -> dict[str, object]:
    entries = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() in ("[", "{"):
            raise InputError(f"{path} holds one value over several lines; name it .json")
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


def _prompts(fields: Prompt, place: str) -> list[Prompt]:
    """Check the prompt of a request. One for completions may hold several."""
    if fields.get("multi_modal_data") or fields.get("prompt_embeds"):
        raise InputError(
            f"{place} has multi_modal_data or prompt_embeds; give pictures with --image, "
            "or in messages as data URLs"
        )
    if "messages" in fields:
        return [fields]
    given = fields.pop("prompt", None)
    if "prompt_token_ids" in fields:
        given = fields.pop("prompt_token_ids")
    elif isinstance(given, list) and all(isinstance(x, str | list) for x in given):
        if "response" in fields and len(given) > 1:
            raise InputError(f"{place} has several prompts and a response; give each its own line")
        return [fields | _prompt(x, place) for x in given]
    return [fields | _prompt(given, place)]


def _prompt(given: object, place: str) -> Prompt:
    if isinstance(given, str) and given:
        return {"prompt": given}
    if isinstance(given, list) and given and all(type(token) is int for token in given):
        return {"prompt_token_ids": given}
    hint = "; token ids are whole numbers, without quotes" if isinstance(given, list) else ""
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
