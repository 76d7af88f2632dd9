"""Turns an OpenAI request body into an engine's input, with the code that vLLM's server uses."""

import asyncio
import copy
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_toy.errors import RequestRefused


def render(engine: Any, chat_template: str | None, body: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the chat template, the tokenizer and the media's processor to a body."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.renderers.online_renderer import OnlineRenderer

    options: dict[str, Any] = {}
    if not hasattr(engine.renderer, "chat_template_config"):  # vLLM 0.26.
        options = {"chat_template": chat_template, "chat_template_content_format": "auto"}
    server = OnlineRenderer(
        engine.model_config, engine.renderer, request_logger=None, enable_auto_tools=True, **options
    )
    fields = copy.deepcopy(dict(body))  # vLLM changes messages in place.
    is_chat = "messages" in body
    work = (
        server.render_chat(ChatCompletionRequest(**fields))
        if is_chat
        else server.render_completion(CompletionRequest(**fields))
    )
    with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
        rendered = thread.submit(asyncio.run, work).result()
    if hasattr(rendered, "error"):
        raise RequestRefused(f"vLLM refused it: {rendered.error.message}")
    [engine_input] = rendered[1] if is_chat else rendered
    return engine_input
