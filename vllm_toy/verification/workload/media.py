"""The built-in requests with pictures, video and sound.

They go through the engine's chat path as files, or as a plain prompt if there is no template. What
they show is the same in every run.
"""

import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from PIL.Image import Image, frombytes

from vllm_toy.errors import UnsupportedError
from vllm_toy.oracle.media import RESIZED, compare, is_signal
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.source import NoReference
from vllm_toy.results.skipped import Skipped
from vllm_toy.verification.exchange import LARGEST_STEP, Depth, Request
from vllm_toy.verification.traits import MODALITY_TRAITS, Trait
from vllm_toy.verification.workload.builder import (
    QUESTION,
    Step,
    WorkloadBuilder,
    not_taken,
    with_trait,
)
from vllm_toy.verification.workload.generated_media import (
    HALF_TURN,
    fading,
    orientation_tag,
    picture,
    picture_file,
    rotated_jpeg,
    sound,
    sound_file,
    video_file,
)
from vllm_toy.verification.workload.lengths import unscored
from vllm_toy.verification.workload.scheduling import filler_requests
from vllm_toy.verification.workload.text import from_body, why_no_chats

# Widths and heights. Thin pictures are cheap for a model that cuts the long side into tiles.
THIN_SIZES = ((232, 56), (42, 174), (200, 44))
ORDINARY_SIZES = ((230, 170), (150, 190), (330, 250))
_MOST_PIXEL_VALUES = 8_000_000  # Of three pictures: Gemma 3's, or ten of SmolVLM's tiles.
_MANY = 17
_LONGEST_JUDGED = 2500  # Tokens. Media that take more together are judged one by one.
_FRAME = (90, 62)
_RATE = 16000  # Nearly every model's.
_MAX_TOKENS = 6
_CHUNK_EDGE = "media across a chunk's edge"
_LARGER = "larger pictures and longer video or sound"
# By the name of each request: its media, and further fields of its body.
_LookAlikes = dict[str, tuple[list[Media], dict[str, Any]]]


def media_steps(builder: WorkloadBuilder) -> Iterator[Step]:
    modalities = [x for x in MODALITY_TRAITS if x in builder.checkpoint.modalities]
    limits = builder.limits
    if limits.is_gentle:
        yield from (not_taken(MODALITY_TRAITS[x], builder.why_small or "") for x in modalities)
        return
    for modality in (x for x in modalities if not limits.max_media.get(x)):
        yield not_taken(MODALITY_TRAITS[modality], "none can be sent to this engine")
    sendable = [x for x in modalities if limits.max_media.get(x)]
    if builder.why_small is not None:
        yield from _few_steps(builder, sendable, builder.why_small)
        return
    others: list[Media] = []  # One or two of each modality, for the requests that mix them.
    for modality in sendable:
        try:
            yield from _STEPS[modality](builder, others)
        except (NoReference, UnsupportedError) as error:  # Such as a library that is missing.
            yield not_taken(f"the requests with {MODALITY_TRAITS[modality]}", str(error))
    if others:
        yield from _beside_text(builder, others)
        yield _across_a_chunks_edge(builder, others[0])
        yield not_taken(_LARGER, "the built-in ones are small; --image and --prompts add yours")


def _few_steps(builder: WorkloadBuilder, modalities: Sequence[str], why: str) -> Iterator[Step]:
    """Send two thin pictures in one plain prompt."""
    yield from (not_taken(MODALITY_TRAITS[x], why) for x in modalities if x != "image")
    if "image" not in modalities:
        return
    yield not_taken("ordinary pictures, files and the caches of media", why)
    if builder.limits.is_server:
        yield not_taken(Trait.IMAGES, why)
        return
    max_images = builder.limits.max_media["image"]
    if max_images == 1:
        yield not_taken("unequal images in one request", _allows(max_images))
    images = [Media.from_image(picture(*size)) for size in THIN_SIZES[: min(2, max_images)]]
    prompt = builder.question_about(images)
    request = builder.request("images", prompt, 8, images)
    if request is None:
        yield builder.too_long(Trait.IMAGES, builder.length_of(prompt, images))
    else:
        yield [request]


def _allows(count: int) -> str:
    return f"the model or --limit-mm-per-prompt allows {count}"


def _picture_steps(builder: WorkloadBuilder, others: list[Media]) -> Iterator[Step]:
    ordinary, thin = _three_pictures(ORDINARY_SIZES), _three_pictures(THIN_SIZES)
    cost = _num_values(builder, ordinary)
    is_costly = cost > _MOST_PIXEL_VALUES and _num_values(builder, thin) < cost
    yield from _together(builder, "pictures", thin if is_costly else ordinary)
    yield from _many_pictures(builder)
    yield from _picture_caches(builder)
    # Then one ordinary picture gets a single pass of the reference, and not one for each part.
    second = ORDINARY_SIZES[2] if is_costly else THIN_SIZES[1]
    others.append(picture_file(picture(*THIN_SIZES[0], seed=1), "JPEG"))
    others.append(picture_file(picture(*second, seed=1).convert("L")))


def _many_pictures(builder: WorkloadBuilder) -> Iterator[Step]:
    """Fill several of the groups in which an engine may run its tower, if that is cheap."""
    count = min(_MANY, builder.limits.max_media["image"])
    most = min(count, len(THIN_SIZES))
    if count > most:
        pictures = [picture_file(picture(*THIN_SIZES[0], seed=10 + x)) for x in range(count)]
        if count * _num_values(builder, pictures[:1]) <= _MOST_PIXEL_VALUES:
            step = _ask(builder, f"{count} pictures in one request", pictures, Depth.OUTPUTS)
            if isinstance(step, list) and step[0].depth != Depth.NONE:
                most = count
                yield step
    if builder.limits.max_media["image"] > most:
        yield not_taken(f"over {most} pictures in one request", "--prompts can send them")


def _three_pictures(sizes: Sequence[tuple[int, int]]) -> list[Media]:
    rotated, transparent, plain = sizes
    return [
        rotated_jpeg(*rotated),
        picture_file(fading(picture(*transparent))),
        picture_file(picture(*plain)),
    ]


def _tensors(builder: WorkloadBuilder, item: Media, **options: Any) -> dict[str, Any]:
    reader = builder.checkpoint.media_reader
    assert reader is not None
    return reader.inputs(builder.question_about([item]), [item], options)


def _num_values(builder: WorkloadBuilder, media: Sequence[Media]) -> int:
    return sum(
        x.numel() for item in media for x in _tensors(builder, item).values() if is_signal(x)
    )


def _picture_caches(builder: WorkloadBuilder) -> Iterator[Step]:
    """Send one picture twice, and then others that a cache could take for it."""
    width, height = THIN_SIZES[0]
    image = fading(picture(width, height, seed=2))
    first = _new(picture_file(image))
    # Only the last rows differ, and the files start alike.
    image.paste(picture(width, height // 4, seed=3), (0, height - height // 4))
    alike = _new(picture_file(image))
    look_alikes: _LookAlikes = {"a picture that ends otherwise": ([alike], {})}
    if builder.limits.is_server:
        why = "a server takes no PIL images, and may refuse a request's own options"
        yield not_taken("look-alikes that differ in palette, shape, tags or options", why)
    else:
        background = {"media_io_kwargs": {"image": {"rgba_background_color": [30, 90, 200]}}}
        look_alikes["the picture on another background"] = ([first], background)
        if (options := _other_options(builder, first)) is not None:
            fields = {"mm_processor_kwargs": options}
            look_alikes["the picture with other processor options"] = ([first], fields)
    if builder.limits.max_media["image"] >= 3:
        new = _new(picture_file(picture(*THIN_SIZES[2], seed=2)))
        look_alikes["a cached picture between two copies of a new one"] = ([new, first, new], {})
    yield from _cache_steps(builder, "picture", first, look_alikes)
    if not builder.limits.is_server:
        images: _LookAlikes = {
            name: ([Media.from_image(x)], {}) for name, x in _same_bytes().items()
        }
        yield from _look_alikes(builder, images, secrets.token_hex(16))


def _other_options(builder: WorkloadBuilder, item: Media) -> dict[str, Any] | None:
    """Find options that change this picture's tensors, and that no tower could be killed by."""
    usual = _tensors(builder, item)
    candidates: list[dict[str, Any]] = [{"resample": 0}]
    if "image_grid_thw" in usual:
        candidates.insert(0, {"size": {"shortest_edge": 56**2, "longest_edge": 84**2}})
    for options in candidates:
        try:
            if not compare(_tensors(builder, item, **options), usual, RESIZED).matches:
                return options
        except NoReference:
            continue
    return None


def _same_bytes() -> dict[str, Image]:
    """PIL images that look different, though `tobytes` gives the same for all."""
    width, height = THIN_SIZES[0]
    first = picture(width, height, seed=4).quantize(64)
    palette = first.getpalette() or []
    recoloured, tagged = first.copy(), first.copy()
    recoloured.putpalette(palette[::-1])
    tagged.info["exif"] = orientation_tag(HALF_TURN)
    reshaped = frombytes("P", (height, width), first.tobytes())
    reshaped.putpalette(palette)
    return {
        "a PIL image": first,
        "its bytes with another palette": recoloured,
        "its bytes with an EXIF tag": tagged,
        "its bytes in another shape": reshaped,
    }


def _video_steps(builder: WorkloadBuilder, others: list[Media]) -> Iterator[Step]:
    slow = video_file(*_FRAME, num_frames=7, fps=0.5)
    yield _ask(builder, "a video at half a frame a second", [slow], Depth.PARTS)
    # It has more frames than any loader keeps, so they are sampled.
    fast = video_file(*_FRAME[::-1], num_frames=45, fps=12.5)
    short = video_file(*_FRAME, num_frames=5, fps=3)
    yield from _together(builder, "videos", [fast, short], Depth.OUTPUTS)
    first, alike = (video_file(*_FRAME, num_frames=4, fps=fps) for fps in (1, 2))
    look_alikes: _LookAlikes = {"the video's frames at another rate": ([alike], {})}
    if not builder.limits.is_server:
        fewer = {"media_io_kwargs": {"video": {"fps": 1, "min_frames": 2}}}
        look_alikes["a video with fewer of its frames"] = ([alike], fewer)
    yield from _cache_steps(builder, "video", first, look_alikes)
    others.append(short)


def _sound_steps(builder: WorkloadBuilder, others: list[Media]) -> Iterator[Step]:
    clips = [sound_file(_RATE, sound(length)) for length in (9_700, 23_300)]
    yield from _together(builder, "sounds", clips)
    samples = sound(8_000)
    ending = samples.copy()
    ending[-2_000:] = sound(2_000)
    look_alikes: _LookAlikes = {"a sound that ends otherwise": ([sound_file(_RATE, ending)], {})}
    if builder.limits.resamples_sound:
        stereo = sound_file(44_100, sound(30_000), sound(30_000, seed=1))
        yield _ask(builder, "stereo sound at 44.1 kHz", [stereo], Depth.OUTPUTS)
        look_alikes["the sound's samples at another rate"] = ([sound_file(22_050, samples)], {})
    else:
        yield not_taken("the resampling of sound", "vLLM needs pip install 'vllm[audio]' for it")
    yield from _cache_steps(builder, "sound", sound_file(_RATE, samples), look_alikes)
    others += (sound_file(_RATE, sound(length)) for length in (17_000, 6_100))


_STEPS = {"image": _picture_steps, "video": _video_steps, "audio": _sound_steps}


def _together(
    builder: WorkloadBuilder, noun: str, media: Sequence[Media], depth: Depth = Depth.PARTS
) -> Iterator[Step]:
    """Send these in one request if the engine takes that, and else each alone."""
    name = f"{len(media)} {noun} in one request"
    limit = builder.limits.max_media[media[0].modality]
    step = (
        _ask(builder, name, media, depth)
        if len(media) <= limit
        else not_taken(name, _allows(limit))
    )
    yield step
    if isinstance(step, Skipped) or step[0].depth != depth:
        for number, item in enumerate(media, 1):
            yield _ask(builder, f"{number} of {len(media)} {noun}", [item], depth)


def _cache_steps(
    builder: WorkloadBuilder,
    noun: str,
    first: Media,
    look_alikes: _LookAlikes,
) -> Iterator[Step]:
    """All share a salt, so that the prefix cache is free to make mistakes too."""
    salt = secrets.token_hex(16)
    for name in (f"a {noun} to cache", f"the {noun} again"):
        yield _ask(builder, name, [first], Depth.OUTPUTS, salt)
    yield from _look_alikes(builder, look_alikes, salt)


def _look_alikes(builder: WorkloadBuilder, by_name: _LookAlikes, salt: str) -> Iterator[Step]:
    """Their tensors and keys show a wrong hit. Under `--url`, only their logprobs can."""
    depth = Depth.OUTPUTS if builder.limits.is_server else Depth.NONE
    for name, (media, fields) in by_name.items():
        yield _ask(builder, name, media, depth, salt, **fields)


def _beside_text(builder: WorkloadBuilder, media: Sequence[Media]) -> Iterator[Step]:
    """Have one step encode the media of several requests, and one request mix modalities."""
    one_of_each = list({item.modality: item for item in reversed(media)}.values())
    if len(one_of_each) > 1:
        yield _ask(builder, "mixed media in one request", one_of_each, Depth.OUTPUTS)
    if builder.limits.max_num_seqs == 1:
        return
    steps = [
        _ask(builder, f"media beside text, {number} of {len(media)}", [item], Depth.OUTPUTS)
        for number, item in enumerate(media, 1)
    ]
    yield from (step for step in steps if isinstance(step, Skipped))
    wave = [request for step in steps if isinstance(step, list) for request in step]
    text = builder.text("text beside media", 21, _MAX_TOKENS + 2)
    if wave and text is not None:
        yield [wave[0], unscored(text), *wave[1:]]


def _across_a_chunks_edge(builder: WorkloadBuilder, item: Media) -> Step:
    """Fill a step with text, so that it ends in the middle of this item's placeholders."""
    limits = builder.limits
    step_size = limits.max_num_batched_tokens
    if not limits.has_chunked_prefill:
        return not_taken(_CHUNK_EDGE, "the engine does not split the placeholders of an item")
    if step_size is None or limits.is_server:
        return not_taken(_CHUNK_EDGE, "nothing makes a server start requests in one step")
    step = _ask(builder, _CHUNK_EDGE, [item], Depth.OUTPUTS)
    if isinstance(step, Skipped):
        return step
    [request] = step
    tokens = _tokens_of(builder, request)
    placeholder = builder.checkpoint.placeholder_ids.get(item.modality)
    places = [place for place, token in enumerate(tokens) if token == placeholder]
    num_tokens = -places[len(places) // 2] % step_size if places else step_size
    count = math.ceil(num_tokens / (limits.max_model_len - 2))
    if not places or num_tokens > LARGEST_STEP or count >= limits.max_num_seqs:
        why = f"a step holds {step_size:,} tokens; --max-num-batched-tokens 256 would reach it"
        return not_taken(_CHUNK_EDGE, why)
    before = [
        replace(x, name=f"{x.name} before media")
        for x in filler_requests(builder, count, num_tokens)
    ]
    return [*before, with_trait(request, Trait.CHUNKING)]


def _tokens_of(builder: WorkloadBuilder, request: Request) -> Sequence[int]:
    if request.expected:
        return request.expected[0]
    reader = builder.checkpoint.media_reader
    assert reader is not None
    options = (request.processor_options, request.media_options)
    return reader.inputs(request.prompt, request.media, *options)["input_ids"][0].tolist()


def _new(item: Media) -> Media:
    """The same picture in a file that no cache has seen. Decoders ignore what follows its end."""
    return replace(item, data=item.data + secrets.token_bytes(16))


def _ask(
    builder: WorkloadBuilder,
    name: str,
    media: Sequence[Media],
    depth: Depth,
    salt: str | None = None,
    **fields: Any,
) -> Step:
    """Make a request that asks about these media. `fields` are those of an OpenAI body.

    Only with a `salt` may its media come from the engine's caches. Otherwise the towers must run.
    """
    why_no_chat = why_no_chats(builder)
    if why_no_chat is None and not any(item.is_decoded for item in media):
        parts = [_part(item, is_new=salt is None) for item in media]
        content = [*parts, {"type": "text", "text": QUESTION}]
        body = {"messages": [{"role": "user", "content": content}], **fields}
        request = from_body(builder, name, body, _MAX_TOKENS)
    elif builder.limits.is_server:
        return not_taken(
            MODALITY_TRAITS[media[0].modality], f"a server takes it in a chat; {why_no_chat}"
        )
    else:
        request = builder.request(name, builder.question_about(media), _MAX_TOKENS, media)
    if request is None:
        return builder.too_long(name, builder.limits.max_model_len)
    request = replace(
        request,
        processor_options=fields.get("mm_processor_kwargs", {}),
        media_options=fields.get("media_io_kwargs", {}),
    )
    if len(_tokens_of(builder, request)) > _LONGEST_JUDGED and len(media) > 1:
        depth = Depth.NONE
    if builder.limits.is_server:
        request = replace(request, is_optional=True)
    if depth == Depth.NONE:
        request = replace(request, max_tokens=1)
    if depth != Depth.PARTS:
        request = unscored(request, depth)
    if salt is not None:
        request = with_trait(replace(request, salt=salt), Trait.MEDIA_CACHES)
    return [request]


def _part(item: Media, is_new: bool) -> dict[str, Any]:
    """A part of a message. Mistral's have no uuid, so a picture is made new by its file."""
    kind = f"{item.modality}_url"
    if item.modality == "image":
        return {"type": kind, kind: {"url": (_new(item) if is_new else item).url}}
    name = {"uuid": secrets.token_hex(16)} if is_new else {}
    return {"type": kind, kind: {"url": item.url}, **name}
