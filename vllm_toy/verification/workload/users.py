"""Makes requests of the prompts and pictures that a user gives."""

import numbers
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.reference.media_files import Media
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.exchange import Request, max_tokens_of
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder

# Text, token ids, or one of vLLM's prompt dictionaries.
Prompt = str | Sequence[int] | Mapping[str, object]
_MAX_TOKENS = 16
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # What Python makes of bytes that are not text.


def users_steps(
    builder: WorkloadBuilder, prompts: Sequence[Prompt], images: Sequence[Image]
) -> Iterator[Step]:
    """Send the user's texts as one batch, and each request with images alone."""
    texts: list[Request] = []
    for number, prompt in enumerate(prompts, 1):
        request = from_prompt(builder, f"prompt {number}", prompt)
        if isinstance(request, Skipped):
            yield request
        elif request.media:
            yield [request]
        else:
            texts.append(request)
    if texts:
        yield texts
    for number, image in enumerate(images, 1):
        yield [from_image(builder, f"image {number}", image)]


def as_list(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """Like `LLM.generate`, take one prompt or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed: list = list(prompts)
    is_one = bool(listed) and isinstance(listed[0], numbers.Integral)
    return [listed] if is_one else listed


def from_prompt(builder: WorkloadBuilder, name: str, prompt: Prompt) -> Request | Skipped:
    """Make a user's prompt a request, or say why the reference cannot follow it."""
    if not isinstance(prompt, Mapping):
        return _request(builder, name, prompt, [])
    if prompt.get("prompt_embeds") is not None:
        return Skipped(Reason.UNSUPPORTED, name, "the reference cannot be given prompt embeddings")
    if prompt.get("mm_processor_kwargs"):
        return Skipped(
            Reason.UNSUPPORTED,
            name,
            "the reference knows only the engine's own mm_processor_kwargs",
        )
    data = prompt.get("multi_modal_data") or {}
    if not isinstance(data, Mapping):
        raise InputError(f"the multi_modal_data of {name} is not a dictionary")
    given = data.get("image", [])
    images = list(given) if isinstance(given, list | tuple) else [given]
    if set(data) - {"image"} or not all(isinstance(image, Image) for image in images):
        return Skipped(Reason.UNSUPPORTED, name, "the reference reads only text and PIL images")
    token_ids = prompt.get("prompt_token_ids")
    content = prompt.get("prompt") if token_ids is None else token_ids
    media = [Media.from_image(image) for image in images]
    return _request(builder, name, content, media, max_tokens_of(prompt, name))


def from_image(builder: WorkloadBuilder, name: str, image: Image) -> Request:
    if not isinstance(image, Image):
        raise InputError(f"{name} is a {type(image).__name__}, not a PIL image")
    media = [Media.from_image(image)]
    _require_room(builder, name, media)
    return _request(builder, name, builder.question_about(media), media)


def _request(
    builder: WorkloadBuilder,
    name: str,
    content: object,
    media: Sequence[Media],
    max_tokens: int | None = None,
) -> Request:
    _require_room(builder, name, media)
    prompt = content if media and isinstance(content, str) else _token_ids(builder, name, content)
    request = builder.request(name, prompt, max_tokens or _MAX_TOKENS, media)
    if request is None or request.max_tokens < (max_tokens or 1):
        wanted = f"for its max_tokens of {max_tokens:,} " if max_tokens else ""
        raise InputError(
            f"{name} has {builder.length_of(prompt, media):,} tokens, which leaves no room "
            f"{wanted}under the engine's {builder.limits.max_model_len:,} (--max-model-len)"
        )
    return request


def _require_room(builder: WorkloadBuilder, name: str, media: Sequence[Media]) -> None:
    if media and not builder.reads_images:
        raise InputError(f"{name} cannot be used: this model reads no images")
    for modality, count in Counter(item.modality for item in media).items():
        limit = builder.limits.max_media.get(modality, 0)
        if count > limit:
            raise InputError(
                f"{name} cannot be used: the engine takes {limit} {modality}s "
                "in a request (--limit-mm-per-prompt)"
            )


def _token_ids(builder: WorkloadBuilder, name: str, content: object) -> tuple[int, ...]:
    if isinstance(content, str):
        if _SURROGATE.search(content):
            raise InputError(f"{name} is not valid Unicode")
        content = builder.encode(content)
    given = list(content) if isinstance(content, Iterable) else [content]
    tokens = tuple(int(token) for token in given if isinstance(token, numbers.Integral))
    if len(tokens) < len(given):
        raise InputError(f"{name} is neither text nor a list of token ids")
    if not tokens:
        raise InputError(f"{name} is empty")
    for token in tokens:
        if not 0 <= token < builder.vocab_size:
            raise InputError(
                f"{name} has the token {token}, outside the vocabulary of {builder.vocab_size:,}"
            )
    return tokens
