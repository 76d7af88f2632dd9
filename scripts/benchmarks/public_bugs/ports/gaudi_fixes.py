"""Corrections of vllm-gaudi 0.26's own wrong results, without which no twin on its bed is sound.

A case and its twin both get them. `docs/platforms.md` lists what they correct.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from scripts.benchmarks.public_bugs.case import Bed, Case
from scripts.benchmarks.public_bugs.upstream.support import around


def _prepare_sampling(sound: Any, runner: Any, _: bool, names: list[str], *args: Any) -> Any:
    """Give each row its own request's settings, in the logits processors too."""
    from vllm.v1.sample.logits_processor import BatchUpdate, build_logitsprocs

    names = sorted(names, key=runner.input_batch.req_id_to_index.get)
    requests = [
        runner.requests[name]
        for name, _ in runner._generate_req_id_output_token_ids_lst(names, *args)
    ]
    added = [
        (row, x.sampling_params, x.prompt_token_ids, x.output_token_ids)
        for row, x in enumerate(requests)
    ]
    processors = build_logitsprocs(runner.vllm_config, runner.device, False, False)
    for processor in processors.all:
        processor.update_state(BatchUpdate(len(added), removed=[], added=added, moved=[]))
    return dataclasses.replace(sound(runner, True, names, *args), logitsprocs=processors)


def _update_states(sound: Any, runner: Any, step: Any) -> Any:
    """Take a resumed request out of the batch first, as if it had sat out a step."""
    resumed = step.scheduled_cached_reqs.resumed_req_ids
    step = copy.copy(step)
    step.num_scheduled_tokens = {
        name: count for name, count in step.num_scheduled_tokens.items() if name not in resumed
    }
    return sound(runner, step)


def _hash_pixels(sound: Any, item: Any) -> Any:
    """Key a picture by what was decoded, and not by its file."""
    from vllm.multimodal.media import MediaWithBytes

    is_picture = isinstance(item, MediaWithBytes) and hasattr(item.media, "getexif")
    return sound(item.media if is_picture else item)


@contextlib.contextmanager
def corrected(llm: Any) -> Iterator[None]:
    from vllm.multimodal.hasher import MultiModalHasher
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    with (
        around(HPUModelRunner, "_prepare_sampling", _prepare_sampling),
        around(HPUModelRunner, "_update_states", _update_states),
        around(MultiModalHasher, "serialize_item", _hash_pixels),
    ):
        yield


def on_corrected_code(case: Case) -> Case:
    """Give a case on the Gaudi bed, and its twin, the corrections."""
    if case.setup.bed != Bed.GAUDI:
        return case

    @contextlib.contextmanager
    def fault(llm: Any) -> Iterator[None]:
        with corrected(llm), case.fault(llm):
            yield

    return dataclasses.replace(case, fault=fault, fix=corrected)
