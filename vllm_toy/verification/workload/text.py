"""The requests that reach the tokenizer and the detokenizer, and the making of one from a body."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference
from vllm_toy.reference.text import Body, TextReference, Tokens, decoded_after, parts_of
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Depth, Request
from vllm_toy.verification.traits import traits_of_media
from vllm_toy.verification.workload.bodies import media_parts, url_of
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder, not_taken

_ASKED = {"role": "user", "content": "When does the ferry leave?"}
_WEATHER = {
    "type": "function",
    "function": {
        "name": "wind_at",
        "description": "The wind at a harbour, in knots & <gusts>.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "Such as Tórshavn."}},
            "required": ["place"],
        },
    },
}
_CALL = {
    "id": "a1b2c3d4e",  # Mistral's templates demand nine letters or digits.
    "type": "function",
    "function": {"name": "wind_at", "arguments": '{"place": "Tórshavn"}'},
}
_CHATS: dict[str, Body] = {
    "a chat with a system message": {
        "messages": [{"role": "system", "content": "Be brief."}, _ASKED]
    },
    "a chat of several turns": {
        "messages": [
            {"role": "user", "content": " Wann fährt die Fähre?\n"},
            {"role": "assistant", "content": "七点。🚢"},
            {"role": "user", "content": [{"type": "text", "text": x} for x in ("Why", "then?")]},
        ]
    },
    "a chat with tools": {"messages": [_ASKED], "tools": [_WEATHER]},
    "a chat with a tool's result": {
        "messages": [
            _ASKED,
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "12"},
        ],
        "tools": [_WEATHER],
    },
    "a chat to continue": {
        "messages": [_ASKED, {"role": "assistant", "content": "It leaves at"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
}
_WITH_OPTIONS = {
    "messages": [_ASKED],
    "chat_template_kwargs": {"enable_thinking": False, "thinking": True},
}
_TEXTS = {
    "text with whitespace": "  Don't\tSTOP ,\r\n\n\n    at 1234567.5 \u00a0x ",
    "text in other scripts": "Привет, 世界! مرحبا नमस्ते e\u0301 ﬁ 👩🏽‍🚀",
}
_WITH_LOGPROBS = {"prompt": "A café, 5 € and a 🦩 too"}
_DECODED_IN_A_CHAT = 4
_BEFORE_FORCED = "1+1=2"  # It shares no token with what is forced.
_RARE_CHARACTERS = "🦩𠜎龘ꙮ€é"
# The first forced token gets the highest bias that the API allows, and the others less in turn.
_BIASES = (100.0, 78.0, 56.0, 34.0, 12.0)
_PENALTY = 100.0  # It takes a token's lead away once that has been chosen.


def text_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    """Without any of these, the judges of the two parts say that they were not checked."""
    if builder.is_quick or builder.limits.text is None:
        return
    reference = text_reference(builder)
    bodies: dict[str, Body] = {name: {"prompt": text} for name, text in _texts(reference).items()}
    scored = _built_in(builder, "text with logprobs", _WITH_LOGPROBS, _DECODED_IN_A_CHAT)
    yield scored if isinstance(scored, Skipped) else [replace(scored[0], depth=Depth.OUTPUTS)]
    if (why := why_no_chats(builder)) is None:
        bodies |= _CHATS
        if not reference.is_mistral:  # Which has no template.
            bodies["a chat with the template's options"] = _WITH_OPTIONS
        yield _built_in(builder, "a chat", {"messages": [_ASKED]}, _DECODED_IN_A_CHAT)
    else:
        yield not_taken("chats", why)
    steps = [_built_in(builder, name, body, 1) for name, body in bodies.items()]
    if builder.limits.text.is_offline:  # `LLM` has its own defaults, such as for adding BOS.
        offline: dict[str, Body] = {"text through LLM.generate": {"prompt": _ASKED["content"]}}
        if why is None:
            offline["a chat through LLM.chat"] = {"messages": [_ASKED]}
        steps += [_built_in(builder, x, body, 1, is_offline=True) for x, body in offline.items()]
    yield from (step for step in steps if isinstance(step, Skipped))
    wave = [request for step in steps if isinstance(step, list) for request in step]
    wave += _forced_requests(builder, reference)
    if wave:
        yield [replace(request, depth=Depth.NONE, scores_prompt=False) for request in wave]


def text_reference(builder: WorkloadBuilder) -> TextReference:
    assert builder.limits.text is not None
    return TextReference(builder.checkpoint, builder.limits.text)


def why_no_chats(builder: WorkloadBuilder) -> str | None:
    """Why no chat can be sent and compared with transformers', if so."""
    if builder.limits.text is None:
        return "the engine takes only token ids"
    reference = text_reference(builder)
    if not reference.has_template:
        return "the checkpoint has no chat template; --chat-template gives one"
    return reference.why_chats_differ


def from_body(builder: WorkloadBuilder, name: str, body: Body, max_tokens: int) -> Request | None:
    """Make a request that is sent as this body, or return None if it leaves no room for a token.

    It raises `NoReference` if transformers cannot make a prompt of the body.
    """
    reference = text_reference(builder)
    media = [Media.from_url(url_of(part) or "") for part in media_parts(body)]
    is_chat = "messages" in body
    is_judged = not is_chat or reference.is_comparable(body)
    renderings: Sequence[str | Tokens]
    if not is_chat:
        renderings = [body["prompt"] if isinstance(body["prompt"], str) else tuple(body["prompt"])]
    elif is_judged or media or reference.has_template:
        renderings = reference.renderings(body)
    else:  # Only its length is needed.
        renderings = ["\n".join(x["text"] for each in body["messages"] for x in parts_of(each))]
    if media:
        expected = [_with_media(builder, x, media, body) for x in renderings]
    else:
        expected = [reference.tokens_of(x, body) for x in renderings]
    # The request's own options change how many tokens its media take, so their count stands in.
    request = builder.request(name, expected[0], max_tokens)
    if request is None:
        return None
    if media:
        request = replace(
            request,
            prompt=renderings[0],
            media=tuple(media),
            traits=(*traits_of_media(media), *request.traits),
            processor_options=body.get("mm_processor_kwargs", {}),
            media_options=body.get("media_io_kwargs", {}),
        )
    if is_chat:
        expected += map(reference.with_start, tuple(expected))
    return replace(request, body=body, expected=tuple(dict.fromkeys(expected)) if is_judged else ())


def _with_media(
    builder: WorkloadBuilder, rendering: str | Tokens, media: Sequence[Media], body: Body
) -> Tokens:
    if not isinstance(rendering, str):
        return rendering
    reader = builder.checkpoint.media_reader
    assert reader is not None
    options = {"add_special_tokens": body.get("add_special_tokens", False)}
    options |= body.get("mm_processor_kwargs", {})
    inputs = reader.inputs(rendering, media, options, body.get("media_io_kwargs", {}))
    return tuple(inputs["input_ids"][0].tolist())


def _built_in(
    builder: WorkloadBuilder, name: str, body: Body, max_tokens: int, is_offline: bool = False
) -> Step:
    try:
        request = from_body(builder, name, body, max_tokens)
    except NoReference as error:
        return Skipped(Reason.UNSUPPORTED, name, str(error))
    if request is None:
        return builder.too_long(name, builder.limits.max_model_len)
    if max(request.expected[0]) >= builder.vocab_size:
        return not_taken(name, "the tokenizer makes tokens of it that the model lacks")
    return [replace(request, is_optional=True, is_offline=is_offline)]


def _texts(reference: TextReference) -> dict[str, str]:
    tokenizer = reference.tokenizer
    start, end = tokenizer.bos_token or "", tokenizer.eos_token or ""
    return _TEXTS | {"text with special tokens": f"{start}One{end} two {end}\n"}


def _forced_requests(builder: WorkloadBuilder, reference: TextReference) -> Iterator[Request]:
    """Make the engine generate tokens that are hard to turn into text, whatever its model.

    Where it generates others, those are judged, and the report says what was not reached.
    """
    prompt = reference.encode(_BEFORE_FORCED, add_special_tokens=True)
    for name, wanted, settings, streams in _awkward_answers(reference, prompt):
        tokens = tuple(x for x in dict.fromkeys(wanted) if x < builder.vocab_size)[: len(_BIASES)]
        is_repeated = len(tokens) == 1
        length = len(wanted if is_repeated else tokens)
        request = tokens and from_body(builder, name, {"prompt": list(prompt)}, length)
        if not request:
            continue
        means = {
            "allowed_token_ids": list(tokens),
            "logit_bias": dict(zip(map(str, tokens), _BIASES, strict=False)),
            "repetition_penalty": 1.0 if is_repeated else _PENALTY,
        }
        unusable = builder.limits.unusable_settings
        sampling = {
            keyword: x for keyword, x in means.items() if keyword not in unusable
        } | settings
        yield replace(request, sampling=sampling, streams=streams, is_optional=True)


def _awkward_answers(
    reference: TextReference, prompt: Tokens
) -> Iterator[tuple[str, Tokens, dict[str, Any], bool]]:
    """Yield a name, the tokens to force, keywords of `SamplingParams`, and whether it streams."""
    tokenizer = reference.tokenizer

    def tokens_of(text: str) -> Tokens:
        return reference.continuation(prompt, text)

    split = [x for x in map(tokens_of, _RARE_CHARACTERS) if 1 < len(x) == len(set(x))]
    if split:
        yield "a character split over tokens", split[0] + tokens_of("!"), {}, False
        yield "a streamed character", min(split, key=len) + tokens_of(" a"), {}, True
    words = tokens_of(" we go .\n")
    yield "leading spaces", words, {}, True
    if tokenizer.eos_token_id is not None:
        around = (*tokens_of("x")[-1:], tokenizer.eos_token_id, *tokens_of(" y"))
        yield "a special token to skip", around, {}, False
        yield "a special token to keep", around, {"skip_special_tokens": False}, True
        # One token over and over needs no penalty, which some engines apply late or not at all.
        ends = (tokenizer.eos_token_id,) * 2
        yield "only special tokens, to skip", ends, {}, True
        yield "only special tokens, to keep", ends, {"skip_special_tokens": False}, False
    repeated = tokens_of(" we")[-1:] * 4
    if twice := decoded_after(tokenizer, prompt, repeated[:2], True):
        yield (
            "a stop string in one token's repeats",
            repeated,
            {"stop": [twice[1:] + twice[0]]},
            True,
        )
    words = tuple(dict.fromkeys(tokens_of(" we go up by car")))[: len(_BIASES)]
    if len(words) < len(_BIASES):
        return
    yield "a stop token", words, {"stop_token_ids": [words[2]]}, False
    text, first, second = (decoded_after(tokenizer, prompt, words[:n], True) for n in (5, 2, 3))
    if text is None or first is None or second is None:
        return
    # It starts in the second token, and ends in the fourth.
    stop = {"stop": [text[len(first) - 1 : len(second) + 1]]}
    yield "a stop string", words, stop, False
    yield "a streamed stop string", words, stop, True
    yield "a stop string to keep", words, stop | {"include_stop_str_in_output": True}, True
    yield "the start of a stop string", words, {"stop": [text[-2:] + "§§"]}, True
