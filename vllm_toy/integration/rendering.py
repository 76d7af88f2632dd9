"""Turns an OpenAI request body into an engine's input, with the code that vLLM's server uses."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from vllm_toy.errors import RequestRefused
from vllm_toy.reference.text import TextOptions

_CHAT_OPTIONS = ("chat_template", "chat_template_content_format", "default_chat_template_kwargs")


def with_engine_options(options: TextOptions, model_config: Any) -> TextOptions | None:
    """Add what the engine's flags say, or return None if it has no tokenizer."""
    from vllm.tokenizers.registry import tokenizer_args_from_config

    if model_config.skip_tokenizer_init:
        return None
    mode, *_ = tokenizer_args_from_config(model_config)  # It resolves "auto".
    folder = model_config.allowed_local_media_path
    return replace(options, tokenizer_mode=mode, allowed_local_media_path=folder)


def chat_options_of(llm: Any) -> TextOptions:
    """The options for chats that a `vllm.LLM` was built with."""
    config = getattr(llm.llm_engine.renderer, "chat_template_config", None)
    if config is None:  # vLLM 0.26.
        return TextOptions(llm.chat_template)
    kwargs = config.default_chat_template_kwargs or {}
    return TextOptions(config.chat_template, config.chat_template_content_format, kwargs)


def render(engine: Any, options: TextOptions, body: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the chat template, the tokenizer and the media's processor to a body."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.renderers.online_renderer import OnlineRenderer

    fields = copy.deepcopy(dict(body))  # vLLM changes messages in place.
    is_chat = "messages" in body
    request = ChatCompletionRequest(**fields) if is_chat else CompletionRequest(**fields)
    # The thread is for notebooks, whose own already runs an event loop.
    with _as_a_server(engine.renderer, options) as keywords, ThreadPoolExecutor(1) as thread:
        server = OnlineRenderer(
            engine.model_config,
            engine.renderer,
            request_logger=None,
            enable_auto_tools=True,
            **keywords,
        )
        work = server.render_chat(request) if is_chat else server.render_completion(request)
        rendered = thread.submit(asyncio.run, work).result()
    if hasattr(rendered, "error"):
        raise RequestRefused(f"vLLM refused it: {rendered.error.message}")
    [engine_input] = rendered[1] if is_chat else rendered
    return engine_input


@contextlib.contextmanager
def _as_a_server(renderer: Any, options: TextOptions) -> Iterator[dict[str, Any]]:
    """Give a renderer the server's options for a while. Yields those that it cannot hold."""
    keywords = {name: getattr(options, name) for name in _CHAT_OPTIONS}
    if not hasattr(renderer, "mm_request_policy"):  # vLLM 0.26.
        yield keywords
        return
    from vllm.renderers.chat_utils import ChatTemplateConfig

    config, policy = renderer.chat_template_config, renderer.mm_request_policy
    try:
        renderer.set_chat_template_config(ChatTemplateConfig(**keywords))
        # The requests are the user's own, so they may have options for their media.
        renderer.set_mm_request_policy(replace(policy, trust_request_mm_kwargs=True))
        yield {}
    finally:
        renderer.set_chat_template_config(config)
        renderer.set_mm_request_policy(policy)
