"""Reads a user's request in any of its usual forms, and refuses what cannot be applied.

The forms are OpenAI's chat and completion bodies, lines of its batch files, and ShareGPT's
conversations. This module needs no torch, so that a command can refuse a file at once.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from vllm_toy.errors import InputError
from vllm_toy.reference.text import MEDIA_PARTS, parts_of

Fields = dict[str, Any]
MAX_REQUESTS = 1000  # The reference judges every part of each.

# The fields that decide the prompt, with their types. They make a `Request.body`.
PROMPT_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("messages", "tools", "documents"), list[dict[str, Any]]),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), bool),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), dict[str, Any]),
    "media_io_kwargs": dict[str, dict[str, Any]],
    "add_special_tokens": bool,
    "reasoning_effort": str,
    "tool_choice": Literal["auto", "none"],
}
# Those that are keywords of `SamplingParams`.
SAMPLING_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("top_k", "seed", "min_tokens"), int),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), list[int]),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"), bool),
    "spaces_between_special_tokens": bool,
    "stop": str | list[str],
    "bad_words": list[str],
    "logit_bias": dict[int, float],
    "structured_outputs": dict[str, Any],
}
_OTHER_FIELDS: dict[str, Any] = {"stream": bool, "custom_id": str | int}
_AS_GIVEN = ("prompt", "prompt_token_ids", "prompt_embeds", "multi_modal_data")
OF_NO_BEARING = {
    *("model", "user", "id", "request_id", "metadata", "store", "priority", "service_tier"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "echo", "stream_options", "cache_salt"),
    *("return_token_ids", "return_tokens_as_token_ids", "multi_modal_uuids", "error"),
    *("parallel_tool_calls", "include_reasoning"),  # They act on the finished text.
}
# Those that change the answer and cannot be applied, each with the value at which it does not.
_REFUSED: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "length_penalty"), 1),
    **dict.fromkeys(("use_beam_search", "truncate_prompt_tokens", "suffix", "chat_template")),
    **dict.fromkeys(("sampling_params", "max_new_tokens", "lora_request", "logits_processors")),
    **dict.fromkeys(("functions", "function_call", "thinking_token_budget", "vllm_xargs")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("repetition_detection", "kv_transfer_params", "system", "watermarking")),
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios")),
}
_WAYS_OUT = {
    "chat_template": "pass the template with --chat-template",
    "n": "repeat the request instead",
    "system": "make it the first of the messages",
    "sampling_params": "put its fields beside the prompt",
    "max_new_tokens": "name it max_tokens",
    "image": "put it into the messages as a data URL",
    "images": "put them into the messages as data URLs",
}
_ENDPOINTS = ("/v1/chat/completions", "/v1/completions")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"),
    "system": "system",
}
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # What Python makes of bytes that are not text.


class _Function(msgspec.Struct):
    name: str


class _Tool(msgspec.Struct):
    function: _Function


class _Call(_Tool):
    id: str


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Turn(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


class _Choice(msgspec.Struct):
    message: dict[str, Any] | None = None
    text: str | None = None
    token_ids: list[int] | None = None


def read_request(entry: Mapping[str, Any], place: str) -> tuple[Fields, list[str]]:
    """Return a request's fields as one flat body, and the names of those that have no bearing.

    The answer that was served, if any, is `response`: a `message`, a `text` or `token_ids`.
    Reading the result again changes nothing.
    """
    given = _flattened(entry, place)
    _refuse_what_cannot_be_applied(given, place)
    if "tools" not in given:
        given.pop("tool_choice", None)
    if "conversations" in given:
        given |= _from_sharegpt(given.pop("conversations"), place)
    if (grammar := _grammar(given.pop("response_format", None), place)) is not None:
        given["structured_outputs"] = grammar
    max_tokens = given.pop("max_tokens", None)
    max_tokens = given.pop("max_completion_tokens", max_tokens)
    if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
        raise InputError(f"the max_tokens of {place} must be a whole number above 0")
    fields = {name: given.pop(name) for name in _AS_GIVEN if name in given}
    for name, kind in (PROMPT_FIELDS | SAMPLING_FIELDS | _OTHER_FIELDS).items():
        if name in given:
            fields[name] = _as_json(given.pop(name), kind, f"the {name} of {place}")
    if "response" in given:
        fields["response"] = _served(given.pop("response"), place)
    if "messages" in fields:
        _read_chat(fields, is_as_sent="model" in given, place=place)
    return fields | {"max_tokens": max_tokens}, sorted(given.keys() - _REFUSED.keys())


def _flattened(entry: Mapping[str, Any], place: str) -> Fields:
    """Lift a body out of its wrapping, and drop the nulls that a table has in unused columns."""
    fields = dict(entry)
    for wrapping in ("body", "request", "extra_body"):
        if isinstance(fields.get(wrapping), Mapping):
            inner = fields.pop(wrapping)
            if wrapping == "body" and str(fields.pop("url", _ENDPOINTS[0])) not in _ENDPOINTS:
                raise InputError(f"{place} is for another API than {' and '.join(_ENDPOINTS)}")
            fields.pop("method", None)
            fields |= inner
    empty = (list, dict)
    return {str(k): x for k, x in fields.items() if x is not None and (type(x) not in empty or x)}


def _refuse_what_cannot_be_applied(fields: Fields, place: str) -> None:
    if "conversations" in fields and isinstance(fields.get("system"), str):
        turns = _checked(fields["conversations"], list[Any], f"the conversations of {place}")
        system = fields.pop("system")
        fields["conversations"] = [{"from": "system", "value": system}] * bool(system) + turns
    refused = [x for x, neutral in _REFUSED.items() if fields.get(x) and fields[x] != neutral]
    if fields.get("tool_choice", "auto") not in ("auto", "none"):  # That takes a tool parser.
        refused.append("tool_choice")
    if refused:
        way_out = _WAYS_OUT.get(refused[0], "leave that out")
        raise InputError(f"{place} sets {', '.join(refused)}, which verify cannot apply; {way_out}")


def _checked(value: object, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot read {what}: {error}") from None


def _as_json(value: object, kind: Any, what: str) -> Any:
    """Copy a value as plain JSON, and check its type."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        require_unicode(text, what)
        msgspec.json.decode(text, type=kind)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InputError(f"cannot read {what}: {error}") from None
    return json.loads(text)


def require_unicode(text: str, what: str) -> None:
    if _SURROGATE.search(text):
        raise InputError(f"{what} is not valid Unicode")


def _grammar(response_format: Any, place: str) -> Fields | None:
    """Turn a `response_format` into `structured_outputs`."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
    raise InputError(
        f"the response_format of {place} is neither text, json_object nor a json_schema with its "
        "schema; give another grammar as structured_outputs"
    )


def _from_sharegpt(conversation: object, place: str) -> Fields:
    messages = []
    for turn in _checked(conversation, list[_Turn], f"the conversations of {place}"):
        if turn.speaker.lower() not in _SHAREGPT_ROLES:
            raise InputError(
                f"{place} has a turn from {turn.speaker[:40]!r}, and verify knows "
                f"{', '.join(_SHAREGPT_ROLES)}; give tool calls as OpenAI's messages"
            )
        messages.append({"role": _SHAREGPT_ROLES[turn.speaker.lower()], "content": turn.value})
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return {"messages": messages[:-1], "response": messages[-1]}
    return {"messages": messages}


def _read_chat(fields: Fields, is_as_sent: bool, place: str) -> None:
    if fields.keys() & {"prompt", "prompt_token_ids"}:
        raise InputError(f"{place} has both messages and a prompt; keep the one that was sent")
    messages = fields["messages"]
    _checked(fields.get("tools", []), list[_Tool], f"the tools of {place}")
    _checked(messages, list[_Message], f"the messages of {place}")
    for message in messages:
        for part in parts_of(message):
            _read_part(part, place)
    if "chat_template" in fields.get("chat_template_kwargs", {}):
        raise InputError(f"{place} has a chat template of its own; pass it with --chat-template")
    if fields.get("continue_final_message"):
        fields.setdefault("add_generation_prompt", False)
    is_as_sent |= bool(fields.keys() & {"response", "add_generation_prompt"})
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        if is_as_sent:
            fields.setdefault("add_generation_prompt", True)
        else:  # A transcript, which ends with the answer.
            fields["response"] = {"message": messages.pop()}


def _read_part(part: Fields, place: str) -> None:
    kind = part.get("type")
    if kind == "text" and isinstance(part.get("text"), str):
        return
    if not isinstance(kind, str) or kind not in MEDIA_PARTS:
        raise InputError(
            f"{place} has a part of the type {str(kind)[:40]!r} that verify cannot read; it takes "
            f"text, {', '.join(MEDIA_PARTS)}"
        )
    if isinstance(part.get(kind), str):
        part[kind] = {"url": part[kind]}
    url = url_of(part)
    if url is None:
        raise InputError(f"{place} has a part of the type {kind} without its contents")
    if not url.startswith(("data:", "file://")):
        raise InputError(
            f"{place} names {url.partition('?')[0][:80]!r}, and verify fetches nothing. Put the "
            "file into the request as a data URL, or save it, name it with file:// and pass "
            "--allowed-local-media-path FOLDER"
        )


def url_of(part: Mapping[str, Any]) -> str | None:
    """The address of a message's picture, video or sound."""
    match part.get(part["type"]):
        case {"data": str(data), "format": str(suffix)} if part["type"] == "input_audio":
            return f"data:audio/{suffix};base64,{data}"
        case {"url": str(url)}:
            return url
    return None


def media_parts(body: Mapping[str, Any]) -> Iterator[Fields]:
    for message in body.get("messages", ()):
        yield from (part for part in parts_of(message) if part["type"] in MEDIA_PARTS)


def _served(response: Any, place: str) -> Fields:
    """Find the answer in a batch's output, a completion, a message or a text."""
    what = f"the response of {place}"
    match response:
        case {"body": body}:
            return _served(body, place)
        case {"choices": [first, *_]}:
            response = first
        case {"role": _}:
            response = {"message": response}
        case str():
            response = {"text": response}
    response = _as_json(response, dict[str, Any], what)
    choice = _checked(response, _Choice, what)
    if choice.token_ids:
        return {"token_ids": choice.token_ids}
    if choice.text is not None:
        return {"text": choice.text}
    if choice.message is None:
        raise InputError(f"{what} has no answer: expected choices, a message or a text")
    message = {"role": "assistant", **choice.message}
    _checked(message, _Message, what)
    if not all(
        x.get("type") == "text" and isinstance(x.get("text"), str) for x in parts_of(message)
    ):
        raise InputError(f"{what} has parts that are not text")
    return {"message": message}
