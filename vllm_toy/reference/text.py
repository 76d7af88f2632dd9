"""What transformers makes of messages and text, and of token ids.

Commands use `TextOptions` before they load torch, so importing this module loads no library.
"""

import contextlib
import copy
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_toy.reference.quirks import quirks_of
from vllm_toy.reference.source import NoReference, first_line

if TYPE_CHECKING:
    from vllm_toy.reference.checkpoint import Checkpoint

Body = Mapping[str, Any]  # An OpenAI request.
Message = dict[str, Any]
Tokens = tuple[int, ...]

# The types of an OpenAI message's parts, and the modality of each.
MEDIA_PARTS = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents")
_PRINTED_PART = "{'type': "  # What a template for strings makes of a list of parts.
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TIME_OF_DAY = re.compile(r"%-?[HIMSTRXcfpr]")
_MISTRAL_ID_LENGTH = 9
_CONTEXT = 8  # Tokens that decide how the next ones are spelled.


@dataclass(frozen=True)
class TextOptions:
    """An engine's settings for text, which a reference applies before it compares."""

    chat_template: str | None = None  # In place of the checkpoint's.
    chat_template_content_format: str = "auto"  # Or "string", or "openai".
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_mode: str = "auto"
    allowed_local_media_path: str = ""  # The folder whose files a request may name.
    is_offline: bool = False  # It also has `LLM.generate` and `LLM.chat`.


class TextReference:
    """Tokenizes for one checkpoint and one engine's options."""

    def __init__(self, checkpoint: "Checkpoint", options: TextOptions) -> None:
        self._checkpoint = checkpoint
        self._options = options

    @functools.cached_property
    def tokenizer(self) -> Any:
        from vllm_toy.reference import mistral

        checkpoint = self._checkpoint
        if self._options.tokenizer_mode == "mistral" and not _is_mistral(checkpoint.tokenizer):
            path = checkpoint.repository.find(*mistral.tokenizer_files())
            if path is None:
                raise NoReference("we find no tokenizer of Mistral's beside the weights")
            return mistral.load_tokenizer(path)
        return checkpoint.tokenizer

    @property
    def is_mistral(self) -> bool:
        return _is_mistral(self.tokenizer)

    @property
    def why_chats_differ(self) -> str | None:
        """Why the engine is not meant to write chats as transformers does, if so."""
        mode = self._options.tokenizer_mode
        if quirks_of(self._checkpoint.config.model_type).uses_harmony:
            return "vLLM's server writes this model's chats with Harmony, and not with a template"
        if mode not in ("auto", "mistral") and (self.is_mistral or mode not in ("hf", "slow")):
            return f"transformers does not write chats as --tokenizer-mode {mode} does"
        formats = [] if self.is_mistral else _CLOCK.findall(self._template(tools=None) or "")
        if any(_TIME_OF_DAY.search(format) for _, format in formats):
            return "its chat template prints the time of day"
        return self._checkpoint.why_no_processor  # It may hold the template.

    def is_comparable(self, body: Body) -> bool:
        """Whether the engine is meant to write this chat as transformers does."""
        # In a string, vLLM places media by a rule of each model's own.
        is_string = self._options.chat_template_content_format == "string"
        return self.why_chats_differ is None and not (is_string and _has_media(body["messages"]))

    @property
    def has_template(self) -> bool:
        return self.is_mistral or self._template(tools=None) is not None

    def encode(self, text: str, add_special_tokens: bool) -> Tokens:
        encoded = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tuple(encoded)

    def renderings(self, body: Body) -> list[str] | list[Tokens]:
        """Apply the chat template in each way that is right, or raise `NoReference`.

        Mistral's tokenizer gives ids. Any other gives text, with one placeholder for each picture.
        """
        if self.is_mistral:
            return [self._mistral_tokens(body)]
        template = self._template(body.get("tools"))
        if template is None:
            raise NoReference("the checkpoint has no chat template; --chat-template gives one")
        texts: list[str] = []
        errors = []
        for keywords in self._ways_to_render(body, template):
            try:
                texts.append(self.tokenizer.apply_chat_template(tokenize=False, **keywords))
            except Exception as error:  # A template raises what it likes.
                errors.append(error)
        if not texts:
            raise NoReference(f"the chat template refuses it: {first_line(errors[0])}")
        texts = list(dict.fromkeys(texts))
        return [text for text in texts if _is_faithful(text, body["messages"])] or texts

    def tokens_of(self, rendering: str | Tokens, body: Body) -> Tokens:
        if not isinstance(rendering, str):
            return rendering
        return self.encode(rendering, body.get("add_special_tokens", "messages" not in body))

    def with_start(self, tokens: Tokens) -> Tokens:
        """Add BOS where a processor does: if the tokenizer adds one and the template has none."""
        start = self.encode("", add_special_tokens=True)[:1]
        is_added = self._processor is not None and start == (self.tokenizer.bos_token_id,)
        return start + tokens if is_added and tokens[:1] != start else tokens

    def continuation(self, prompt: Sequence[int], text: str) -> Tokens:
        """Tokenize a text that follows these tokens, and so starts no new sentence piece."""
        context = spelled(self.tokenizer, prompt[-_CONTEXT:])
        before = self.encode(context, add_special_tokens=False)
        both = self.encode(context + text, add_special_tokens=False)
        if both[: len(before)] == before:
            return both[len(before) :]
        return self.encode(text, add_special_tokens=False)

    def reply(self, body: Body, message: Message) -> Tokens:
        """Tokenize an assistant's reply with tool calls or reasoning, as the template writes it."""
        closed = {**body, "messages": [*body["messages"], message], "add_generation_prompt": False}
        prompt, both = (self.tokens_of(self.renderings(x)[-1], body) for x in (body, closed))
        if both[: len(prompt)] != prompt:
            raise NoReference("the chat template does not write it as a continuation of the prompt")
        tokens = both[len(prompt) :]
        end = self.tokenizer.eos_token_id
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens

    @property
    def _processor(self) -> Any:
        return getattr(self._checkpoint.media_reader, "processor", None)

    def _template(self, tools: object) -> str | None:
        override = self._options.chat_template
        of_processor = getattr(self._processor, "chat_template", None)
        if isinstance(of_processor, Mapping):
            of_processor = of_processor.get("default")
        if override is None and of_processor is not None and not tools:
            return of_processor
        try:
            return self.tokenizer.get_chat_template(override, tools=tools)
        except ValueError:  # It has none.
            return of_processor

    def _keywords(self, body: Body) -> dict[str, Any]:
        keywords = {**self._options.default_chat_template_kwargs, "add_generation_prompt": True}
        if (effort := body.get("reasoning_effort")) is not None:
            keywords |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        own = {name: body[name] for name in _TEMPLATE_FIELDS if name in body}
        return keywords | body.get("chat_template_kwargs", {}) | own

    def _ways_to_render(self, body: Body, template: str) -> Iterator[dict[str, Any]]:
        """The API leaves open whether content is a string or a list, and how a tool is spelled."""
        messages = body["messages"]
        has_developer = "developer" in template
        forms = {"openai": [True], "string": [False]}.get(
            self._options.chat_template_content_format, [False, True]
        )
        if _has_media(messages):
            forms = [True]
        spellings = [messages]
        if any(message.get("tool_calls") for message in messages):
            spellings.append(list(map(_calls_by_schema, messages)))
        conversations = [_conversation(x, y, has_developer) for x in spellings for y in forms]
        tools = body.get("tools")
        # A template may print the date, which can be another one where or when the engine runs.
        for dated in dict.fromkeys([template, _on_day(template, -1), _on_day(template, 1)]):
            for conversation in conversations:
                for listed in [tools, list(map(_by_schema, tools))] if tools else [None]:
                    given = {"conversation": conversation, "tools": listed, "chat_template": dated}
                    yield self._keywords(body) | given

    def _mistral_tokens(self, body: Body) -> Tokens:
        messages = copy.deepcopy(body["messages"])
        for message in messages:  # Mistral's ids are short, and vLLM cuts longer ones.
            for call in message.get("tool_calls") or ():
                call["id"] = call["id"][-_MISTRAL_ID_LENGTH:]
            if "tool_call_id" in message:
                message["tool_call_id"] = message["tool_call_id"][-_MISTRAL_ID_LENGTH:]
        keywords = {x: body[x] for x in ("continue_final_message", "reasoning_effort") if x in body}
        try:
            return tuple(
                self.tokenizer.apply_chat_template(
                    messages, tools=copy.deepcopy(body.get("tools")), return_dict=False, **keywords
                )
            )
        except Exception as error:  # mistral_common has an error for each rule.
            raise NoReference(f"mistral_common refuses it: {first_line(error)}") from None


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A message's content as a list of parts."""
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _on_day(template: str, days_from_now: int) -> str:
    """Put a date in the place of a template's looks at the clock."""
    day = datetime.datetime.now() + datetime.timedelta(days=days_from_now)
    return _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), template)


def _has_media(messages: Sequence[Message]) -> bool:
    return any(part["type"] in MEDIA_PARTS for x in messages for part in parts_of(x))


def _conversation(
    messages: Sequence[Message], as_parts: bool, has_developer: bool
) -> list[Message]:
    """Turn OpenAI's messages into transformers'."""
    conversation = []
    for given in messages:
        message = {name: x for name, x in copy.deepcopy(given).items() if x not in (None, [])}
        parts = [
            {"type": MEDIA_PARTS[x["type"]]} if x["type"] in MEDIA_PARTS else x
            for x in parts_of(given)
        ]
        is_text = all(part["type"] == "text" for part in parts)
        is_string = is_text and (not as_parts or given["role"] == "tool")
        message["content"] = "\n".join(part["text"] for part in parts) if is_string else parts
        if reasoning := given.get("reasoning") or given.get("reasoning_content"):
            message["reasoning"] = message["reasoning_content"] = reasoning
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _arguments(call["function"].get("arguments"))
        conversation.append(message)
    if has_developer or all(x["role"] != "developer" for x in conversation):
        return conversation
    # For a template without that role, vLLM makes one system message of all instructions.
    instructions = [x for x in conversation if x["role"] in ("system", "developer")]
    text = "\n\n".join("\n".join(y.get("text", "") for y in parts_of(x)) for x in instructions)
    system = _conversation([{"role": "system", "content": text}], as_parts, has_developer)
    return system + [x for x in conversation if x not in instructions]


def _arguments(given: object) -> object:
    """Templates take a call's arguments as an object, and the API has them as JSON text."""
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    return given if isinstance(given, dict) else {}


def _by_schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with the fields that the API declares, in their order."""
    function = tool["function"]
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    strict = {} if function.get("strict") is None else {"strict": function["strict"]}
    return {"type": "function", "function": fields | strict}


def _calls_by_schema(message: Message) -> Message:
    """A message whose tool calls have the fields that the API declares, in their order."""
    calls = [
        {
            "id": call["id"],
            "function": {name: call["function"].get(name) for name in ("arguments", "name")},
            "type": "function",
        }
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls}


def _is_faithful(rendering: str, messages: Sequence[Message]) -> bool:
    """Whether a template understood the content. In the wrong form, it drops or prints that."""
    texts = [part["text"] for x in messages for part in parts_of(x) if part["type"] == "text"]
    if rendering.count(_PRINTED_PART + "'text', 'text'") > sum(
        x.count(_PRINTED_PART) for x in texts
    ):
        return False
    asked = [part for x in messages if x["role"] == "user" for part in parts_of(x)]
    return all(part["text"].strip() in rendering for part in asked[-1:] if part["type"] == "text")


def _is_mistral(tokenizer: object) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


def uses_mistral_common(checkpoint: "Checkpoint") -> bool:
    """Whether an engine may have taken Mistral's tokenizer for this checkpoint."""
    return _is_mistral(checkpoint.tokenizer) or bool(checkpoint.repository.find("tekken.json"))


def spelled(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
    size = len(tokenizer)  # A model's vocabulary may be padded beyond it.
    return tokenizer.decode(
        [token for token in tokens if token < size],
        skip_special_tokens=skip_special_tokens,
        clean_up_tokenization_spaces=False,
    )


def decoded_after(
    tokenizer: Any, prompt: Sequence[int], tokens: Sequence[int], skip_special_tokens: bool
) -> str | None:
    """The text that tokens add to a prompt, or None if the prompt ends inside a character."""
    before = spelled(tokenizer, prompt, skip_special_tokens)
    both = spelled(tokenizer, [*prompt, *tokens], skip_special_tokens)
    return both[len(before) :] if both.startswith(before) and before[-1:] != "\ufffd" else None
