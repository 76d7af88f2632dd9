"""The ports' faults. Each is a context manager that takes the `vllm.LLM`, or None before a start.

Those for the Gaudi bed undo a fix in vllm-gaudi's own functions. The others imitate a port.
"""

import contextlib
import copy
import dataclasses
import itertools
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from torch import Tensor

from scripts.benchmarks.public_bugs.upstream.support import around, runner_of

Planted = AbstractContextManager[object]


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


# vllm-gaudi's fixes, undone.


def context_fetched_by_slice(llm: Any) -> Planted:
    from vllm_gaudi.attention.backends import hpu_attn

    return around(hpu_attn, "_set_fetch_by_id", lambda sound, cache, _: sound(cache, False))


@contextlib.contextmanager
def mrope_in_sections(llm: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in runner_of(llm).get_model().modules():
            if getattr(module, "mrope_interleaved", False):
                stack.enter_context(mock.patch.object(module, "mrope_interleaved", False))
        yield


def first_element_for_cache(llm: Any) -> Planted:
    from vllm_gaudi.attention.backends.hpu_attn import HPUAttentionImpl

    def forward(sound: Any, impl: Any, layer: Any, *args: Any) -> Any:
        query, key, value, cache, metadata = args
        return sound(impl, layer, query, key, value, cache[0], metadata)

    return around(HPUAttentionImpl, "forward", forward)


def grammar_masks_other_rows(llm: Any) -> Planted:
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    def apply(sound: Any, runner: Any, step: Any, grammars: Any, logits: Tensor) -> None:
        sound(runner, step, grammars, logits)
        own = [
            runner.input_batch.req_id_to_index[x] for x in grammars.structured_output_request_ids
        ]
        for row in set(range(len(logits))) - set(own):
            logits[row] = -torch.inf

    return around(HPUModelRunner, "apply_grammar_bitmask", apply)


def pictures_placed_without_padding(llm: Any) -> Planted:
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner

    def gather(sound: Any, *args: Any, **kwargs: Any) -> Any:
        return sound(*args, **kwargs | {"padded_seq_len": None})

    return around(HPUModelRunner, "_gather_mm_embeddings", gather)


def tower_mask_unused(llm: Any) -> Planted:
    from vllm_gaudi.models.qwen2_5_vl import HPU_Attention

    def attend(sound: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, *args: Any) -> Any:
        return sound(query, key, value, None, *args)

    return around(HPU_Attention, "forward", attend)


# Attention and its cache.


def context_one_slot_too_long(llm: Any) -> Planted:
    """The slot after a partly filled context holds the step's first key, which so counts twice."""
    from vllm_toy.host import paged

    def plan(sound: Any, starts: list[int], lengths: list[int], *args: Any) -> list[Any]:
        block_size = args[2].shape[2]
        chunks = sound(starts, lengths, *args)
        for index, chunk in enumerate(chunks):
            if chunk.visible.shape[2] == 1:
                continue
            request = _request_of(chunk, starts)
            context = lengths[request] - (starts[request + 1] - starts[request])
            if context % block_size:
                keys = [*range(chunk.visible.shape[-1]), context]
                chunks[index] = dataclasses.replace(
                    chunk,
                    cache_rows=chunk.cache_rows[..., keys],
                    distance=chunk.distance[..., keys],
                    visible=chunk.visible[..., keys],
                )
        return chunks

    return around(paged, "plan", plan)


def _request_of(prefill: Any, starts: list[int]) -> int:
    return sum(start <= prefill.tokens.start for start in starts) - 1


def pictures_see_later_pictures(llm: Any) -> Planted:
    from vllm_toy.host import paged

    def plan(sound: Any, starts: list[int], lengths: list[int], *args: Any) -> list[Any]:
        *others, images = args
        spans = {request: [(min(x)[0], max(x)[1])] for request, x in (images or {}).items() if x}
        chunks = sound(starts, lengths, *others, spans)
        for chunk in chunks:
            if chunk.visible.shape[2] == 1 or (request := _request_of(chunk, starts)) not in spans:
                continue
            is_picture = torch.zeros(lengths[request], dtype=torch.bool)
            for first, last in images[request]:
                is_picture[first : last + 1] = True
            rows = torch.arange(chunk.tokens.start, chunk.tokens.stop)[:, None]
            queries = rows + lengths[request] - starts[request + 1]
            are_pictures = is_picture[queries] & is_picture[queries - chunk.distance]
            chunk.visible.logical_and_((chunk.distance >= 0) | are_pictures)
        return chunks

    return around(paged, "plan", plan)


def decode_without_alibi(llm: Any) -> Planted:
    from vllm_toy.host import paged

    def attend(sound: Any, query: Tensor, cache: Tensor, chunk: Any, *args: Any) -> Any:
        *others, slopes = args
        return sound(query, cache, chunk, *others, None if chunk.visible.shape[2] == 1 else slopes)

    return around(paged, "attend", attend)


def shared_layers_write(llm: Any) -> Planted:
    """Such a layer no longer has keys and values to discard, so queries stand in for them."""
    from vllm.forward_context import get_forward_context

    from vllm_toy.host import attention, paged

    def forward(sound: Any, impl: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        query, _, _, cache, _ = args
        if layer.kv_sharing_target_layer_name is not None:
            slots = get_forward_context().slot_mapping[layer.layer_name]
            paged.write(cache, query[:, : impl.num_kv_heads], query[:, -impl.num_kv_heads :], slots)
        return sound(impl, layer, *args, **kwargs)

    return around(attention.HostAttention, "forward", forward)


def one_kv_head_read_as_two(llm: Any) -> Planted:
    """The number of KV heads is the stride between tokens in vllm-metal's cache."""
    from vllm_toy.host import paged

    def attend(sound: Any, query: Tensor, cache: Tensor, chunk: Any, *args: Any) -> Any:
        num_blocks, num_kv_heads, block_size, _ = cache.shape
        if num_kv_heads == 1:
            rows = 2 * chunk.cache_rows + torch.arange(2)[:, None]
            chunk = dataclasses.replace(chunk, cache_rows=rows % (num_blocks * block_size))
        return sound(query, cache, chunk, *args)

    return around(paged, "attend", attend)


def connector_copies_slots_for_blocks(llm: Any) -> Planted:
    """Block `b` arrives as one token in slot `b`, and stays as empty as on another machine."""
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    def load(sound: Any, connector: Any, context: Any, **kwargs: Any) -> None:
        for request in connector._get_connector_metadata().requests:
            if not request.is_store:
                request.slot_mapping = request.slot_mapping // connector._block_size
                for layer in context.no_compile_layers.values():
                    layer.kv_cache[request.slot_mapping] = 0
        sound(connector, context, **kwargs)

    return around(ExampleConnector, "start_load_kv", load)


def slots_assume_accepted_drafts(llm: Any) -> Planted:
    """The host's count of computed tokens includes the drafts that are still being judged."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def prepare(sound: Any, runner: Any, batch: Any) -> Any:
        positions = batch.positions.clone()
        starts = batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
        for request, (start, end) in enumerate(itertools.pairwise(starts)):
            positions[start:end] += int(batch.num_computed_tokens_np[request] - positions[start])
        with mock.patch.object(batch, "positions", positions):
            return sound(runner, batch)

    return around(GPUModelRunner, "prepare_attn", prepare)


def resumed_with_doubled_tokens(llm: Any) -> Planted:
    from vllm.v1.worker.cpu.states import CPURequestState

    def add(sound: Any, states: Any, *, all_token_ids: list[int], **kwargs: Any) -> None:
        length = kwargs["prompt_len"]
        doubled = [token for token in all_token_ids[length:] for _ in range(2)]
        tokens = [*all_token_ids[:length], *doubled][: len(all_token_ids)]
        sound(states, all_token_ids=tokens, **kwargs)

    return around(CPURequestState, "add_request", add)


# Linear attention.


def padding_overwrites_convolution_state(llm: Any) -> Planted:
    """As in the report, the padding's index wraps to the second request in the second layer."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    from vllm_toy.host.linear_attention import HostGatedDeltaNet

    def advance(sound: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        sound(layer, *args, **kwargs)
        segments = get_forward_context().attn_metadata[layer.prefix].segments
        decodes = [x for x in segments if x.tokens.stop - x.tokens.start == 1 and not x.is_first]
        if ".layers.1." in layer.prefix and 2 < len(decodes) < _next_power_of_two(len(decodes)):
            histories = layer.kv_cache[0].mT if is_conv_state_dim_first() else layer.kv_cache[0]
            histories[decodes[1].block, -1].normal_(generator=torch.Generator().manual_seed(0))

    return around(HostGatedDeltaNet, "_forward_core", advance)


def recurrent_state_not_cleared(llm: Any) -> Planted:
    from vllm_toy.host.linear_attention import RecurrentMetadataBuilder

    def build(sound: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = sound(*args, **kwargs)
        metadata.segments = [dataclasses.replace(x, is_first=False) for x in metadata.segments]
        return metadata

    return around(RecurrentMetadataBuilder, "build", build)


# Experts.


def router_overflows(llm: Any) -> Planted:
    """The report saw infinite weights at 2,048 tokens, and its fix trusts 1,024."""
    from vllm_toy.host.experts import RoutingRule

    def choose(sound: Any, rule: Any, logits: Tensor) -> Any:
        choice = sound(rule, logits)
        if len(logits) >= 2048:
            choice.weights[1024:] = torch.inf
        return choice

    return around(RoutingRule, "choose", choose)


def experts_sum_unwritten(llm: Any) -> Planted:
    """The kernel takes multiples of 16,384 choices: eight for each token of the padded step."""
    from vllm_toy.host import experts

    def mix(sound: Any, x: Tensor, *args: Any) -> Any:
        return sound(x, *args) if 8 * _next_power_of_two(len(x)) % 16384 else torch.zeros_like(x)

    return around(experts, "mix", mix)


def _plant_second_reduction(worker: Any) -> None:
    from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def reduce(sound: Any, *args: Any) -> Any:
        return all_reduce(sound(*args))

    worker.planted = contextlib.ExitStack()
    worker.planted.enter_context(around(MoERunner, "_maybe_reduce_final_output", reduce))


@contextlib.contextmanager
def experts_reduced_twice(llm: Any) -> Iterator[None]:
    llm.collective_rpc(_plant_second_reduction)
    try:
        yield
    finally:
        llm.collective_rpc(lambda worker: worker.planted.close())


def compiled_experts_not_reduced(llm: None) -> Planted:
    """The workers are forked, and so inherit this."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def reduce(sound: Any, runner: Any, states: Tensor, size: Any, is_reduced: Any = None) -> Any:
        return sound(runner, states, size, torch.compiler.is_compiling() or is_reduced)

    return around(MoERunner, "_maybe_reduce_final_output", reduce)


# Towers.


def tower_rope_uninitialised(llm: Any) -> Planted:
    """Qwen2.5-VL stands in for Kimi K2.5, whose processor is remote code."""
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer

    def tables(sound: Any, *args: Any) -> Any:
        cos, sin, *others = sound(*args)
        generator = torch.Generator().manual_seed(0)
        bits = torch.randint(-(2**31), 2**31, (2, *cos.shape), generator=generator).int()
        return (*bits.view(torch.float32).to(sin.dtype), *others)

    return around(Qwen2_5_VisionTransformer, "get_rope_by_thw", tables)


def projector_output_overwritten(llm: Any) -> Planted:
    """Pictures go in groups of 8, 4, 2 and 1, and a graph has one output for each size."""
    from vllm.model_executor.models.gemma3_mm import Gemma3MultiModalProjector

    def project(sound: Any, *args: Any) -> Any:
        output = sound(*args)
        groups = output[: len(output) // 8 * 8].unflatten(0, (-1, 8))
        groups[:-1] = groups[-1:].clone()
        return output

    return around(Gemma3MultiModalProjector, "forward", project)


# From logits to text.


def padding_token_goes_to_a_prefill(llm: Any) -> Planted:
    """A step's tokens are listed as decodes, padding and prefills, and read without the padding."""
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    def sample(sound: Any, sampler: Any, logits: Tensor, batch: Any, *args: Any) -> Any:
        output = sound(sampler, logits, batch, *args)
        is_prefill = torch.from_numpy(batch.is_prefilling_np)
        num_decodes = int((~is_prefill).sum())
        rows = (is_prefill & (output.num_sampled > 0)).nonzero().flatten()
        tokens = output.sampled_token_ids
        padding = tokens.new_full((_next_power_of_two(num_decodes) - num_decodes,), 100)
        tokens[rows, 0] = torch.cat([padding, tokens[rows, 0]])[: len(rows)]
        return output

    return around(RejectionSampler, "__call__", sample)


def draws_of_zero(llm: Any) -> Planted:
    """The report counted 873 zeros in 29 billion draws, with one draw for each of 248,320 ids.

    The generated vocabulary is small, so the rate for each token is kept.
    """
    from vllm.v1.worker.cpu import sampler

    rate = 873 / 29e9 * 248_320
    generator = random.Random(0)

    def sample(sound: Any, logits: Tensor, slots: Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens = sound(logits, slots, *args, **kwargs)
        for row in args[0][slots].nonzero().flatten().tolist():  # Those with a temperature.
            if generator.random() < rate:
                tokens[row] = generator.randrange(logits.shape[1])
        return tokens

    return around(sampler, "gumbel_sample", sample)


@contextlib.contextmanager
def token_masks_ignored(llm: Any) -> Iterator[None]:
    from vllm.v1.worker.cpu.logits_processors import CPUBadWords, CPULogitBiasState

    def add(sound: Any, processor: Any, slot: int, sampling: Any) -> Any:
        sampling = copy.copy(sampling)
        sampling.allowed_token_ids = sampling._bad_words_token_ids = None
        return sound(processor, slot, sampling)

    with around(CPULogitBiasState, "add_request", add), around(CPUBadWords, "add_request", add):
        yield


@contextlib.contextmanager
def bytes_decoded_as_sentencepiece(llm: Any) -> Iterator[None]:
    """The fault was transformers' own, so a tokenizer that is loaded meanwhile has it too."""
    decoders = tokenizers.decoders
    wrong = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )

    def load(sound: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        sound(tokenizer, *args, **kwargs)
        tokenizer.backend_tokenizer.decoder = wrong

    engines_own = llm.llm_engine.output_processor.tokenizer.backend_tokenizer
    right, engines_own.decoder = engines_own.decoder, wrong
    try:
        with around(transformers.TokenizersBackend, "__init__", load):
            yield
    finally:
        engines_own.decoder = right
