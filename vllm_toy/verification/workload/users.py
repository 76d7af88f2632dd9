"""Makes requests of the prompts, chats and pictures that a user gives."""

import mimetypes
import numbers
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from PIL.Image import Image

from vllm_toy.errors import InputError
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference, first_line
from vllm_toy.reference.text import MEDIA_PARTS, TextOptions, TextReference, Tokens, parts_of
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import printable
from vllm_toy.verification.exchange import Depth, Request
from vllm_toy.verification.workload.bodies import (
    MAX_REQUESTS,
    OF_NO_BEARING,
    PROMPT_FIELDS,
    SAMPLING_FIELDS,
    Fields,
    media_parts,
    read_request,
    require_unicode,
    url_of,
)
from vllm_toy.verification.workload.builder import Step, WorkloadBuilder
from vllm_toy.verification.workload.text import from_body, text_reference

# Text, token ids, one of vLLM's prompt dictionaries, or what `read_request` takes.
Prompt = str | Sequence[int] | Mapping[str, object]
_MAX_TOKENS = 16
_MAX_ID = 40
_MAX_FILE_MEGABYTES = 256
_OF_PLAIN_PROMPTS = {"add_special_tokens", "mm_processor_kwargs"}


def users_steps(
    builder: WorkloadBuilder, prompts: Sequence[Prompt], images: Sequence[Image]
) -> Iterator[Step]:
    """Send the user's texts as one batch, and each request with images alone."""
    if len(prompts) > MAX_REQUESTS:
        raise InputError(f"there are {len(prompts):,} prompts, and verify takes {MAX_REQUESTS:,}")
    texts: list[Request] = []
    for number, prompt in enumerate(prompts, 1):
        for request in from_prompt(builder, f"prompt {number}", prompt):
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


def from_prompt(builder: WorkloadBuilder, name: str, prompt: Prompt) -> Iterator[Request | Skipped]:
    """Make a user's prompt a request, and say what of it the reference cannot follow."""
    if not isinstance(prompt, Mapping):
        prompt = {
            "prompt": prompt if isinstance(prompt, str) else _token_ids(builder, name, prompt)
        }
    fields, unused = read_request(prompt, name)
    if "custom_id" in fields:
        name += f" ({printable(fields['custom_id'])[:_MAX_ID]})"
    request = (
        _from_chat(builder, name, fields) if "messages" in fields else _plain(builder, name, fields)
    )
    if isinstance(request, Skipped):
        yield request
        return
    if unused := [x for x in unused if x not in OF_NO_BEARING]:
        what = f"{printable(', '.join(unused))} of {name}"
        yield Skipped(Reason.UNSUPPORTED, what, "a request has no such field")
    sampling = {x: fields[x] for x in SAMPLING_FIELDS if x in fields}
    if "messages" in fields or sampling.keys() - {"temperature"} or sampling.get("temperature"):
        sampling.setdefault("ignore_eos", False)  # As a server would answer it.
    if unusable := sorted(x for x in builder.limits.unusable_settings if sampling.get(x)):
        why = builder.limits.unusable_settings[unusable[0]]
        raise InputError(f"{name} sets {unusable[0]}, which verify cannot apply: {why}")
    if "structured_outputs" in sampling:
        why = "its grammar masks them, so only those of its prompt can be judged"
        yield Skipped(Reason.NO_LOGPROBS, f"the logprobs of the answer to {name!r}", why)
        request = request if request.scores_prompt else replace(request, depth=Depth.NONE)
    streams = request.body is not None and fields.get("stream", False)
    request = replace(request, sampling=sampling, streams=streams)
    try:
        yield replace(request, served=_served_tokens(builder, request, fields.get("response")))
    except NoReference as error:
        yield request
        yield Skipped(Reason.UNSUPPORTED, f"the served answer to {name!r}", str(error))


def _plain(builder: WorkloadBuilder, name: str, fields: Fields) -> Request | Skipped:
    """Make a request of text or token ids, perhaps with PIL images."""
    if "prompt_embeds" in fields:
        return Skipped(Reason.UNSUPPORTED, name, "the reference cannot be given prompt embeddings")
    if of_chats := sorted(fields.keys() & PROMPT_FIELDS.keys() - _OF_PLAIN_PROMPTS):
        raise InputError(f"{name} sets {', '.join(of_chats)}, and has no messages to apply that to")
    data = fields.get("multi_modal_data", {})
    if not isinstance(data, Mapping):
        raise InputError(f"the multi_modal_data of {name} is not a dictionary")
    given = data.get("image", [])
    images = list(given) if isinstance(given, list | tuple) else [given]
    if set(data) - {"image"} or not all(isinstance(image, Image) for image in images):
        why = "of decoded media the reference reads only PIL images; send files in messages"
        return Skipped(Reason.UNSUPPORTED, name, why)
    if "mm_processor_kwargs" in fields:
        why = "the reference knows only the engine's own mm_processor_kwargs, or those of a chat"
        return Skipped(Reason.UNSUPPORTED, name, why)
    content: Any = fields.get("prompt_token_ids", fields.get("prompt"))
    media = [Media.from_image(image) for image in images]
    adds_special_tokens = fields.get("add_special_tokens", True)
    is_text = isinstance(content, str)
    if is_text and media and not adds_special_tokens:
        raise InputError(f"{name} sets add_special_tokens beside images; send those in messages")
    prompt = (
        content if is_text and media else _token_ids(builder, name, content, adds_special_tokens)
    )
    request = _request(builder, name, prompt, media, fields["max_tokens"])
    has_settings = fields.keys() & {*SAMPLING_FIELDS, "response", "stream"}
    goes_as_ids = not has_settings and (builder.is_quick or not is_text)
    if media or goes_as_ids or builder.limits.text is None:
        return request
    body = {
        "prompt": content if is_text else list(prompt),
        "add_special_tokens": adds_special_tokens,
    }
    return replace(request, body=body, expected=(prompt,))


def _from_chat(builder: WorkloadBuilder, name: str, fields: Fields) -> Request:
    options = builder.limits.text
    if options is None:
        raise InputError(
            f"{name} is a chat, and the engine takes only token ids (it has --skip-tokenizer-init, "
            "or is a server that ignores return_token_ids)"
        )
    body = {x: fields[x] for x in PROMPT_FIELDS if x in fields}
    media = []
    for part in media_parts(body):
        media.append(_media_of(part, options.allowed_local_media_path, name))
        if not text_reference(builder).is_mistral:  # Whose parts have no such field.
            part["uuid"] = secrets.token_hex(16)  # Else a cache could stand in for the tower.
    _require_room(builder, name, media)
    try:
        request = from_body(builder, name, body, fields["max_tokens"] or _MAX_TOKENS)
    except NoReference as error:
        raise InputError(f"{name} cannot be used: {error}") from None
    if request is None or request.max_tokens < (fields["max_tokens"] or 1):
        raise _no_room(builder, f"{name} has a prompt", fields["max_tokens"])
    return request


def _media_of(part: Fields, folder: str, name: str) -> Media:
    """Read a part's picture, video or sound. A local file takes its place as a data URL."""
    url = url_of(part) or ""
    try:
        media = _local_file(url, folder) if url.startswith("file://") else Media.from_url(url)
    except InputError as error:
        raise InputError(f"{name} has a part that cannot be read: {error}") from None
    if media.modality != MEDIA_PARTS[part["type"]]:
        raise InputError(f"{name} has {media.mime_type} in a part of the type {part['type']}")
    if url.startswith("file://"):
        part[part["type"]]["url"] = media.url
    return media


def _local_file(url: str, folder: str) -> Media:
    try:
        path = Path(url2pathname(url.removeprefix("file://"))).resolve()
        if not folder or not path.is_relative_to(Path(folder).resolve()):
            raise InputError(f"to allow {path}, name its folder with --allowed-local-media-path")
        if not path.is_file() or path.stat().st_size > _MAX_FILE_MEGABYTES * 2**20:
            raise InputError(f"{path} is no file of at most {_MAX_FILE_MEGABYTES} MB")
        return Media(mimetypes.guess_type(path)[0] or "a file of no known type", path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{url[:200]}: {first_line(error)}") from None


def _served_tokens(builder: WorkloadBuilder, request: Request, response: Fields | None) -> Tokens:
    if response is None:
        return ()
    reference = TextReference(builder.checkpoint, builder.limits.text or TextOptions())
    message = response.get("message", {})
    if "token_ids" in response:
        tokens = tuple(response["token_ids"])
    elif any(map(message.get, ("tool_calls", "reasoning", "reasoning_content"))):
        if request.body is None or "messages" not in request.body:
            raise NoReference("it has tool calls or reasoning, and its request is no chat")
        tokens = reference.reply(request.body, message)
    else:
        prompt = request.prompt
        before = builder.encode(prompt) if isinstance(prompt, str) else prompt
        text = response.get("text") or "".join(part["text"] for part in parts_of(message))
        tokens = reference.continuation(before, text)
    if not tokens or not all(0 <= token < builder.vocab_size for token in tokens):
        raise NoReference("it is empty, or has tokens outside the vocabulary")
    return tokens


def from_image(builder: WorkloadBuilder, name: str, image: Image) -> Request:
    if not isinstance(image, Image):
        raise InputError(f"{name} is a {type(image).__name__}, not a PIL image")
    media = [Media.from_image(image)]
    _require_room(builder, name, media)
    return _request(builder, name, builder.question_about(media), media)


def _request(
    builder: WorkloadBuilder,
    name: str,
    prompt: Tokens | str,
    media: Sequence[Media],
    max_tokens: int | None = None,
) -> Request:
    _require_room(builder, name, media)
    request = builder.request(name, prompt, max_tokens or _MAX_TOKENS, media)
    if request is None or request.max_tokens < (max_tokens or 1):
        length = builder.length_of(prompt, media)
        raise _no_room(builder, f"{name} has {length:,} tokens,", max_tokens)
    return request


def _no_room(builder: WorkloadBuilder, subject: str, max_tokens: int | None) -> InputError:
    wanted = f"for its max_tokens of {max_tokens:,} " if max_tokens else ""
    limit = builder.limits.max_model_len
    return InputError(
        f"{subject} which leaves no room {wanted}under the engine's {limit:,} (--max-model-len)"
    )


def _require_room(builder: WorkloadBuilder, name: str, media: Sequence[Media]) -> None:
    for modality, count in Counter(item.modality for item in media).items():
        if modality not in builder.checkpoint.modalities:
            kind = "images" if modality == "image" else modality
            why = builder.checkpoint.why_no_processor or f"this model reads no {kind}"
            raise InputError(f"{name} cannot be used: {why}")
        if builder.limits.is_gentle:
            raise InputError(f"{name} cannot be used: a server gets media only with --stress")
        limit = builder.limits.max_media.get(modality, 0)
        if count > limit:
            raise InputError(
                f"{name} cannot be used: the engine takes {limit} {modality}s "
                "in a request (--limit-mm-per-prompt)"
            )


def _token_ids(
    builder: WorkloadBuilder, name: str, content: object, add_special_tokens: bool = True
) -> Tokens:
    if isinstance(content, str):
        require_unicode(content, name)
        reference = TextReference(builder.checkpoint, builder.limits.text or TextOptions())
        content = reference.encode(content, add_special_tokens)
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
