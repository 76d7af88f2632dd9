"""Faults that need vLLM's GPU runner: its graphs, drafts, async scheduling and connectors.

The CUDA bed interprets its kernels, so these engines are short: at most 256 tokens for a request.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from scripts.benchmarks.public_bugs.case import Bed, Case, Method, Setup
from scripts.benchmarks.public_bugs.proofs import answers, picture, summary, tokens
from scripts.benchmarks.public_bugs.upstream.support import (
    around,
    core_of,
    decoder,
    other_decoder,
    runner_of,
)
from tests.support.vision_checkpoints import PLACEHOLDERS

Planted = AbstractContextManager[object]
Sound = Callable[..., Any]

_SHORT = {"max_model_len": 256}
_GRAPHS = _SHORT | {"enforce_eager": False}
_DRAFTS = _SHORT | {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    }
}
_CONNECTOR = _SHORT | {
    "async_scheduling": False,  # The report has the fault with and without.
    "kv_transfer_config": {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"shared_storage_path": "{scratch}"},
    },
}
# Both kinds of RoPE are Triton kernels, which the warm-up would run on a whole step.
_SMALL_PICTURES = {
    "max_num_batched_tokens": 64,
    "limit_mm_per_prompt": {"video": 0},
    "mm_processor_kwargs": {"max_pixels": 112 * 112},
    "skip_mm_profiling": True,
}
# Graphs need Triton's attention, whose time grows with each layer and head.
_THIN = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_ATTENTION = ["*.self_attn"]
_FEW_TOKENS = [70, 71]  # An answer that is made of these has drafts at every step.
_LONGEST_FOR_TRTLLM = 131072


def _keep_stale_padding(llm: Any) -> Planted:
    def compute(
        sound: Sound, tables: Any, slots: Tensor, starts: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        before = tables.slot_mappings.clone()
        mapping: Tensor = sound(tables, slots, starts, *args, **options)
        padding = slice(int(starts[len(slots)]), mapping.shape[1])
        mapping[:, padding] = before[:, padding]
        return mapping

    return around(type(runner_of(llm).block_tables), "compute_slot_mappings", compute)


def _drafts_at_plain_positions(llm: Any) -> Planted:
    from vllm.v1.worker.gpu.mm.rope import RopeState

    def prepare(
        sound: Sound, state: Any, slots: Tensor, starts: Tensor, prompts: Tensor, plain: Tensor
    ) -> None:
        sound(state, slots, starts, prompts, plain)
        for slot, start, end in zip(slots, starts, starts[1:], strict=False):
            if end - start > 1 and plain[start] >= prompts[slot]:
                state.positions[:, start:end] = plain[start:end]

    return around(RopeState, "prepare_positions", prepare)


def _drafts_about_a_picture(llm: Any) -> list[Any]:
    media = {"image": picture(112, 84)}
    prompt = {"prompt": f"{PLACEHOLDERS['qwen2_5_vl']}What?", "multi_modal_data": media}
    return answers(llm, [prompt], max_tokens=8, allowed_token_ids=_FEW_TOKENS)


def _chunked_attention_claims_graphs(llm: None) -> Planted:
    from vllm.model_executor.layers.attention import chunked_local_attention

    def create(sound: Sound, *args: Any) -> Any:
        backend = sound(*args)
        builder = backend.get_builder_cls()
        if "get_cudagraph_support" in vars(builder):
            del builder.get_cudagraph_support  # It now inherits the answer.
        return backend

    return around(chunked_local_attention, "create_chunked_local_attention_backend", create)


def _offsets_without_discarded_tokens(llm: Any) -> Planted:
    """An unfinished prefill has a row of logprobs, and is not counted in the others' offsets.

    The runner of the time kept each request's place in the batch, and gave a free one to the next.
    """
    places: list[str] = []

    def update(sound: Sound, scheduler: Any, step: Any, output: Any, *rest: Any) -> Any:
        new = iter([name for name in output.req_ids if name not in places])
        kept = [name if name in output.req_ids else next(new, None) for name in places]
        places[:] = [name for name in (*kept, *new) if name is not None]
        lists = output.logprobs
        if step.scheduled_spec_decode_tokens and lists is not None:
            starts = lists.cu_num_generated_tokens or range(len(places))
            rows: list[int] = []
            offsets = [0] * len(places)
            counted = 0
            for index in map(output.req_ids.index, places):
                count = len(output.sampled_token_ids[index])
                rows += range(starts[index], starts[index] + max(1, count))
                offsets[index] = counted
                counted += count
            output.logprobs = type(lists)(*(x[rows] for x in lists[:3]), [*offsets, counted])
        return sound(scheduler, step, output, *rest)

    return around(type(core_of(llm).scheduler), "update_from_output", update)


def _chunks_in_a_freed_place(llm: Any) -> list[Any]:
    from vllm import SamplingParams

    shapes = [(5, 2), (5, 12), (5, 12), (5, 12), (150, 1)]  # A prompt's length, and its answer's.
    prompts = [{"prompt_token_ids": tokens(x, seed)} for seed, (x, _) in enumerate(shapes)]
    parameters = [
        SamplingParams(temperature=0, max_tokens=x, logprobs=1, allowed_token_ids=_FEW_TOKENS)
        for _, x in shapes
    ]
    return [summary(x.outputs[0]) for x in llm.generate(prompts, parameters, use_tqdm=False)]


def _penalties_without_the_answer(llm: Any) -> Planted:
    from vllm.v1.worker.gpu.sample import penalties

    def apply(sound: Sound, *args: Any) -> None:
        *others, counts = args
        sound(*others, torch.zeros_like(counts))

    return around(penalties, "apply_penalties", apply)


@contextlib.contextmanager
def _reject_loads(llm: Any) -> Iterator[None]:
    """Make every load fail, as the report's connector does. A sound engine then recomputes."""
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    rejected: set[int] = set()

    def load(connector: Any, *args: Any, **options: Any) -> None:
        for request in connector._get_connector_metadata().requests:
            if not request.is_store:
                rejected.update((request.slot_mapping // connector._block_size).tolist())

    def take(connector: Any) -> set[int]:
        blocks = set(rejected)
        rejected.clear()
        return blocks

    with mock.patch.multiple(
        ExampleConnector, start_load_kv=load, get_block_ids_with_load_errors=take
    ):
        yield


@contextlib.contextmanager
def _rewind_after_rejected_loads(llm: Any) -> Iterator[None]:
    """The scheduler rewinds the request in place of preempting it. The runner does not follow."""

    def handle(sound: Sound, scheduler: Any, blocks: set[int]) -> Any:
        def rewind(request: Any, *args: Any, **options: Any) -> None:
            [own] = scheduler.kv_cache_manager.get_block_ids(request.request_id)
            first = next(index for index, block in enumerate(own) if block in blocks)
            request.num_computed_tokens = first * scheduler.block_size
            scheduler.running.append(request)

        with mock.patch.object(scheduler, "_preempt_request", rewind):
            return sound(scheduler, blocks)

    with _reject_loads(llm), around(type(core_of(llm).scheduler), "_handle_invalid_blocks", handle):
        yield


def _reload(llm: Any) -> list[Any]:
    """Send a prompt twice, and leave the connector's store empty for the next run."""
    settings = llm.llm_engine.vllm_config.kv_transfer_config.kv_connector_extra_config
    answers(llm, [tokens(70)], max_tokens=1)
    llm.reset_prefix_cache()
    reloaded = answers(llm, [tokens(70)])
    for entry in Path(settings["shared_storage_path"]).iterdir():
        shutil.rmtree(entry)
    return reloaded


def _capture_another_kernel(llm: None) -> Planted:
    """Graphs are captured at the model's length. Past a limit, that picks another kernel, whose
    buffers no step fills."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    def forward(
        sound: Sound,
        impl: Any,
        layer: Any,
        q: Any,
        k: Any,
        v: Any,
        cache: Any,
        step: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        if step is not None and step.max_seq_len > _LONGEST_FOR_TRTLLM:
            step = dataclasses.replace(step, seq_lens=torch.ones_like(step.seq_lens))
        return sound(impl, layer, q, k, v, cache, step, *args, **options)

    return around(TritonAttentionImpl, "forward", forward)


CASES = {
    "stale-padding-slots": Case(
        Method.UNDONE,
        blame=_ATTENTION,
        gap=r"padding|graphs",
        proof=lambda llm: answers(llm, [tokens(6, seed) for seed in range(3)]),
        setup=Setup(decoder("llama", **_THIN), _GRAPHS, Bed.CUDA),
        fault=_keep_stale_padding,
    ),
    "mrope-under-speculation": Case(
        Method.IMITATED,
        blame=["*language_model*.self_attn"],
        gap=r"speculation|drafts",
        proof=_drafts_about_a_picture,
        setup=Setup("qwen2_5_vl", _DRAFTS | _SMALL_PICTURES, Bed.CUDA),
        fault=_drafts_at_plain_positions,
    ),
    "chunked-attention-in-graphs": Case(
        Method.UNDONE,
        blame=_ATTENTION,
        gap=r"graphs",
        proof=lambda llm: answers(llm, [tokens(20)]),
        setup=Setup(
            other_decoder(
                "llama4_text",
                **_THIN,
                no_rope_layers=[1],
                interleave_moe_layer_step=4,  # No layer has experts, which the fault does not need.
                intermediate_size_mlp=192,
            ),
            _GRAPHS,
            Bed.CUDA,
        ),
        fault=_chunked_attention_claims_graphs,
        planted_at_start=True,
        tolerance=0.1,
    ),
    "logprobs-after-a-chunk": Case(
        Method.IMITATED,
        blame=["sampler", "logits"],
        gap=r"speculation|drafts|chunked prefill",
        proof=_chunks_in_a_freed_place,
        setup=Setup(
            "llama", _DRAFTS | {"max_num_batched_tokens": 64, "async_scheduling": False}, Bed.CUDA
        ),
        fault=_offsets_without_discarded_tokens,
    ),
    "async-penalties": Case(
        Method.IMITATED,
        blame=["sampler"],
        gap=r"penalt|the sampler",
        proof=lambda llm: answers(
            llm, [tokens(6)], max_tokens=6, allowed_token_ids=[*range(70, 76)], frequency_penalty=2
        ),
        setup=Setup("llama", _SHORT, Bed.CUDA),
        fault=_penalties_without_the_answer,
    ),
    "recompute-after-failed-load": Case(
        Method.UNDONE,
        blame=["*.embed_tokens", "*.self_attn"],
        gap=r"connector",
        proof=_reload,
        setup=Setup("llama", _CONNECTOR, Bed.CUDA),
        fault=_rewind_after_rejected_loads,
        fix=_reject_loads,
    ),
    "graphs-past-128k": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=r"graphs",
        proof=lambda llm: answers(llm, [tokens(20)]),
        # The one long engine. Its length is its trigger.
        setup=Setup(
            decoder("llama", max_position_embeddings=_LONGEST_FOR_TRTLLM + 1024, **_THIN),
            {"enforce_eager": False, "max_num_batched_tokens": 256},
            Bed.CUDA,
        ),
        fault=_capture_another_kernel,
        planted_at_start=True,
    ),
}
