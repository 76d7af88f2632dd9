"""Turns an engine's answers into what the reference is fed, in groups that fit in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Batch, Logprobs
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import NoReference
from vllm_toy.verification.exchange import (
    MAX_SCORED,
    MINUS_INFINITY,
    NUM_LOGPROBS,
    TOKENS_IN_A_GROUP,
    Answer,
)

_PROBED_TOKENS = 192
_LONGEST_PROBE = 512
_PLURALS = {"image": "images", "video": "videos", "audio": "sounds"}


def batch_of(number: int, answer: Answer, checkpoint: Checkpoint) -> Batch:
    inputs = {"input_ids": torch.tensor([answer.fed])}
    if answer.request.media:
        answer = _before_placeholder(answer, checkpoint)
        inputs = {**_media_inputs(answer, checkpoint), **answer.media_inputs}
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


def with_equal_tokens(batches: Sequence[Batch]) -> list[list[Batch]]:
    """Gather the texts that one run of the reference can judge: the longest, and its starts."""
    twins: dict[object, list[Batch]] = {}
    for batch in sorted(batches, key=lambda x: -len(x.token_ids)):
        ids = batch.token_ids
        assert isinstance(batch.outputs, Logprobs)
        key: object = batch.number
        if batch.inputs.keys() == {"input_ids"}:
            key = (tuple(ids[: batch.prompt_length].tolist()), batch.outputs.ids.shape[1])
        if key in twins and not twins[key][0].token_ids[: len(ids)].equal(ids):
            key = (key, tuple(ids.tolist()))
        twins.setdefault(key, []).append(batch)
    return sorted(twins.values(), key=lambda each: each[0].number)


def probes_among(batches: Sequence[Batch]) -> set[int]:
    """Choose the requests that get a noisy run, from which all take their typical noise.

    They are of middling length. Each kind of media has one too, since only those reach a tower.
    """
    by_length = sorted(batches, key=lambda batch: len(batch.token_ids))
    short = [x for x in by_length if len(x.token_ids) <= _LONGEST_PROBE] or by_length[:1]
    shortest = {name: x for x in reversed(by_length) for name in x.inputs if name != "input_ids"}
    probes = list(shortest.values())
    middle = len(short) // 2
    num_tokens = 0
    for batch in [*short[middle:], *reversed(short[:middle])]:
        if num_tokens < _PROBED_TOKENS:
            probes.append(batch)
            num_tokens += len(batch.token_ids)
    return {batch.number for batch in probes}


def _before_placeholder(answer: Answer, checkpoint: Checkpoint) -> Answer:
    """Cut an answer at a generated placeholder, which transformers would take for a tower's."""
    placeholders = checkpoint.placeholder_ids.values()
    index = next((i for i, token in enumerate(answer.generated) if token in placeholders), None)
    if index is None:
        return answer
    length = len(answer.prompt) + index
    logprobs = {position: x for position, x in answer.logprobs.items() if position < length}
    return replace(answer, generated=answer.generated[: index + 1], logprobs=logprobs)


def _media_inputs(answer: Answer, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Process the files themselves, so that nothing of the engine's enters the reference."""
    reader, request = checkpoint.media_reader, answer.request
    if reader is None:
        raise NoReference("it has no tower in transformers")
    inputs = reader.inputs(
        request.prompt, request.media, request.processor_options, request.media_options
    )
    token_ids = inputs["input_ids"]
    fed = inputs["input_ids"] = torch.tensor([answer.fed])
    placeholders = checkpoint.placeholder_ids
    for modality, token in placeholders.items():
        made, expected = int((fed == token).sum()), int((token_ids == token).sum())
        if made != expected:
            raise NoReference(
                f"the engine made {made} tokens of the {_PLURALS[modality]}, and transformers "
                f"makes {expected}"
            )
    for name, types in inputs.items():
        if not name.endswith("token_type_ids"):
            continue
        # They mark each modality's tokens, or else, as in PaliGemma, what follows the prompt.
        inputs[name] = torch.zeros_like(fed, dtype=types.dtype)
        if not types.any():
            inputs[name][:, len(answer.prompt) :] = 1
        for token in placeholders.values():
            inputs[name][fed == token] = types[token_ids == token]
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
