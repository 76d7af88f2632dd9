"""The flags of `vllm serve` that decide how a chat becomes a prompt. No engine flag has them."""

import argparse
import json
from pathlib import Path

from vllm_toy.errors import InputError
from vllm_toy.reference.text import TextOptions


def add_chat_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    formats = ("auto", "string", "openai")
    return [
        parser.add_argument("--chat-template", default=None),
        parser.add_argument("--chat-template-content-format", choices=formats, default="auto"),
        parser.add_argument("--default-chat-template-kwargs", type=json_object, default={}),
    ]


def chat_options_in(args: argparse.Namespace) -> TextOptions:
    template = args.chat_template
    if template is not None and "{" not in template:  # Else it is the template itself.
        try:
            template = Path(template).read_text("utf-8")
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read the --chat-template {template}: {why}") from None
    return TextOptions(
        template, args.chat_template_content_format, args.default_chat_template_kwargs
    )


def json_object(text: str) -> dict[str, object]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value
