"""Turns an engine's answers into what the reference is fed, in groups that fit in memory."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import NoReference, first_line
from vllm_toy.verification.exchange import (
    MAX_SCORED,
    MINUS_INFINITY,
    NUM_LOGPROBS,
    TOKENS_IN_A_GROUP,
    Answer,
)

_PROBED_TOKENS = 192
_LONGEST_PROBE = 512


def batch_of(number: int, answer: Answer, checkpoint: Checkpoint) -> Batch:
    inputs = {"input_ids": torch.tensor([answer.fed])}
    if answer.request.media:
        answer = _before_image_token(answer, checkpoint)
        inputs = _image_inputs(answer, checkpoint) | {"input_ids": torch.tensor([answer.fed])}
    return Batch.of_request(number, inputs, len(answer.prompt), _logprobs(answer))


def in_groups(batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    for batch in batches:
        if group and sum(len(x.token_ids) for x in (*group, batch)) > TOKENS_IN_A_GROUP:
            yield group
            group = []
        group.append(batch)
    if group:
        yield group


def probes_among(batches: Sequence[Batch]) -> set[int]:
    """Choose the requests that get a noisy run, from which all take their typical noise.

    They are of middling length. One has pictures, if any does, since only those reach a tower.
    """
    by_length = sorted(batches, key=lambda batch: len(batch.token_ids))
    short = [x for x in by_length if len(x.token_ids) <= _LONGEST_PROBE] or by_length[:1]
    probes = [x for x in by_length if x.inputs.keys() - {"input_ids"}][:1]
    middle = len(short) // 2
    num_tokens = 0
    for batch in [*short[middle:], *reversed(short[:middle])]:
        if num_tokens < _PROBED_TOKENS:
            probes.append(batch)
            num_tokens += len(batch.token_ids)
    return {batch.number for batch in probes}


def _before_image_token(answer: Answer, checkpoint: Checkpoint) -> Answer:
    """Cut an answer at a generated placeholder, which transformers would take for an image."""
    placeholder = getattr(checkpoint.config, "image_token_id", None)
    if placeholder not in answer.generated:
        return answer
    generated = answer.generated[: answer.generated.index(placeholder) + 1]
    length = len(answer.prompt) + len(generated) - 1
    logprobs = {position: x for position, x in answer.logprobs.items() if position < length}
    return Answer(answer.request, answer.prompt, generated, logprobs, answer.num_cached)


def _image_inputs(answer: Answer, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Process the pictures themselves, so that the engine's preprocessing is checked too."""
    reader, request = checkpoint.image_reader, answer.request
    if reader is None:
        raise NoReference("it has no vision tower in transformers")
    try:
        inputs = reader.inputs(request.prompt, request.media, request.processor_options)
    except Exception as error:  # Each processor has its own errors.
        raise NoReference(f"transformers cannot process the images: {first_line(error)}") from None
    token_ids = inputs.pop("input_ids")
    placeholder = getattr(checkpoint.config, "image_token_id", -1)
    is_image = torch.tensor([answer.fed]) == placeholder
    if is_image.sum() != (token_ids == placeholder).sum():
        raise NoReference(
            f"the engine made {int(is_image.sum())} tokens of the images, and transformers "
            f"makes {int((token_ids == placeholder).sum())}"
        )
    is_generated = torch.arange(len(answer.fed))[None] >= len(answer.prompt)
    for name, types in inputs.items():
        if name.endswith("token_type_ids"):
            # They mark the images' tokens, or else, as in PaliGemma, what follows the prompt.
            inputs[name] = (is_image if types.any() else is_generated).to(types.dtype)
    return inputs


def _logprobs(answer: Answer) -> Logprobs:
    positions = sorted(answer.logprobs)
    if len(positions) > MAX_SCORED:
        half = MAX_SCORED // 2
        earlier = positions[:-half]
        positions = earlier[:: math.ceil(len(earlier) / half)] + positions[-half:]
    rows = [_likeliest(answer.logprobs[position]) for position in positions]
    width = min(NUM_LOGPROBS, *map(len, rows))
    return Logprobs(
        positions=torch.tensor(positions),
        ids=torch.tensor([list(row)[:width] for row in rows]),
        logprobs=torch.tensor([list(row.values())[:width] for row in rows]),
    )


def _likeliest(logprobs: dict[int, float]) -> dict[int, float]:
    """Sort the best first. A value that is not a number stays, to be found."""
    ranked = sorted(logprobs.items(), key=lambda entry: entry[1], reverse=True)
    return {token: value if value > MINUS_INFINITY else math.nan for token, value in ranked}
