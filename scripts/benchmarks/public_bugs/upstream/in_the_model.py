"""Faults in a model, its attention or its cache, on the host platform.

Windows keep the sizes of the released models, since they decide how long a request has to be.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from scripts.benchmarks.public_bugs.case import Case, Method, Patch, Setup
from scripts.benchmarks.public_bugs.proofs import answers, picture, tokens
from scripts.benchmarks.public_bugs.upstream.support import (
    around,
    decoder,
    other_decoder,
    phimoe,
    runner_of,
)

Planted = AbstractContextManager[object]
Sound = Callable[..., Any]

_DEEPSEEK = Setup("deepseek_v3")
_MISTRAL = Setup(
    decoder(
        "mistral",
        sliding_window=4096,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
    )
)
_LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]
_ATTENTION = ["*.self_attn"]
_PAST_THE_WINDOW = r"window|longer than"


def _short(llm: Any) -> list[Any]:
    return answers(llm, [tokens(20)])


def _head_from_the_embedding(llm: Any) -> Planted:
    def logits(sound: Sound, model: Any, hidden: Tensor) -> Any:
        return model.logits_processor(model.model.embed_tokens, hidden)

    return around(type(runner_of(llm).get_model()), "compute_logits", logits)


def _partial_attention(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """`[L, H, S]` and `[S, rank]` give the output `[L, H, rank]` and its log-sum-exp `[L, H]`."""
    return scores.softmax(-1) @ values, scores.logsumexp(-1)


def _merging_mla(alter: Callable[[Tensor], Tensor]) -> Patch:
    """Prefill as a GPU does once a prompt has context: two partial results, which are then merged.

    `alter` changes the log-sum-exps of each, `[prefill tokens, H]`.
    """

    def forward(sound: Sound, layer: Any, q: Any, cache: Tensor, step: Any, *rest: Any) -> Any:
        output, _ = sound(layer, q, cache, step, *rest)
        starts, lengths = step.query_start_loc.tolist(), step.seq_lens.tolist()
        prefills = [
            (request, torch.arange(start, end))
            for request, (start, end) in enumerate(itertools.pairwise(starts))
            if end - start > 1
        ]
        if all(len(rows) == lengths[request] for request, rows in prefills):
            return output, None
        parts = []
        for request, rows in prefills:
            places, size = torch.arange(lengths[request]), cache.shape[1]
            keys = cache[step.block_table[request, places // size].long(), places % size].float()
            values = keys[:, : layer.kv_lora_rank]
            scores = torch.cat(q, -1)[rows].float() @ keys.T * layer.scale
            context = len(places) - len(rows)
            scores.masked_fill_((places > places[context:, None])[:, None], -torch.inf)
            old = _partial_attention(scores[..., :context], values[:context])
            parts.append((rows, *old, *_partial_attention(scores[..., context:], values[context:])))
        rows, old_output, old_sums, new_output, new_sums = map(torch.cat, zip(*parts, strict=True))
        shares = torch.stack([alter(old_sums), alter(new_sums)]).softmax(0)[..., None]
        output[rows] = (shares[0] * old_output + shares[1] * new_output).to(output.dtype)
        return output, None

    def plant(llm: Any) -> Planted:
        from vllm_toy.host.attention import LatentAttention

        return around(LatentAttention, "forward_mqa", forward)

    return plant


def _continued_beside_new(llm: Any) -> list[Any]:
    start = tokens(300)
    return answers(llm, [start]) + answers(llm, [start + tokens(20, 1), tokens(20, 2)])


def _text_embeddings_only(llm: Any) -> Planted:
    """The compiled graph was traced without embeddings, so it looks up the placeholders' ids."""
    runner = runner_of(llm)

    def prepare(sound: Sound, state: Any, scheduled: Any, batch: Any, *rest: Any) -> Tensor:
        embeddings: Tensor = sound(state, scheduled, batch, *rest)
        table = runner.get_model().get_language_model()
        return embeddings.copy_(table.embed_input_ids(batch.input_ids))

    return around(type(runner.model_state), "prepare_inputs_embeds", prepare)


def _about_a_picture(llm: Any) -> list[Any]:
    return answers(llm, [{"prompt": "[IMG]What?", "multi_modal_data": {"image": picture(84, 56)}}])


def _blocks_of_more_heads(llm: Any) -> Planted:
    """The cache has too many heads. Decode steps over blocks of that size, and writes do not."""
    from vllm_toy.host import paged

    def plan(
        sound: Sound,
        starts: Any,
        lengths: Any,
        table: Tensor,
        window: Any,
        cache: Tensor,
        *rest: Any,
    ) -> Any:
        factor = llm.model_config.hf_config.num_attention_heads // cache.shape[1]
        table = table[: len(lengths)]
        decodes = (torch.tensor(starts).diff() == 1) & (torch.tensor(lengths) > 1)
        table = torch.where(decodes[:, None], table * factor % len(cache), table)
        return sound(starts, lengths, table, window, cache, *rest)

    return around(paged, "plan", plan)


@contextlib.contextmanager
def _shared_experts_last(llm: Any) -> Iterator[None]:
    """They run on the buffer that the routed experts have written their output to."""
    from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

    def routed(sound: Sound, **arguments: Any) -> Tensor:
        output: Tensor = sound(**arguments)
        arguments["shared_experts"](output.clone(), SharedExpertsOrder.NO_OVERLAP)
        return output

    with contextlib.ExitStack() as stack:
        for module in runner_of(llm).get_model().modules():
            if hasattr(module, "_maybe_apply_shared_experts"):
                stack.enter_context(mock.patch.object(module, "_maybe_apply_shared_experts"))
                stack.enter_context(around(module.routed_experts, "forward_modular", routed))
        yield


def _rotate_the_whole_head(llm: None) -> Planted:
    """The width was halved after the table was built, and CUDA's kernel takes it from the table."""
    from vllm.model_executor.models import glm4

    def rope(sound: Sound, *args: Any, rope_parameters: dict[str, Any], **options: Any) -> Any:
        whole = rope_parameters | {"partial_rotary_factor": 1.0}
        return sound(*args, rope_parameters=whole, **options)

    return around(glm4, "get_rope", rope)


def _cap_decode_positions(llm: Any) -> Planted:
    def prepare(sound: Sound, runner: Any, batch: Any) -> Any:
        prepared = sound(runner, batch)
        last = batch.query_start_loc[1 : batch.num_reqs + 1].long() - 1
        decodes = last[batch.positions[last] >= runner.req_states.prefill_len[batch.idx_mapping]]
        window = llm.model_config.get_sliding_window()
        batch.positions[decodes] = batch.positions[decodes].clamp(max=window - 1)
        return prepared

    return around(type(runner_of(llm)), "prepare_attn", prepare)


def _decode_without_a_window(llm: Any) -> Planted:
    from vllm_toy.host import paged

    def plan(sound: Sound, starts: Any, lengths: Any, table: Any, window: Any, *rest: Any) -> Any:
        prefills = [
            x for x in sound(starts, lengths, table, window, *rest) if x.visible.shape[2] > 1
        ]
        unbounded = sound(starts, lengths, table, None, *rest)
        return prefills + [x for x in unbounded if x.visible.shape[2] == 1]

    return around(paged, "plan", plan)


def _slots_from_flat_indices(llm: Any) -> Planted:
    """A token's index in a `[requests, max_model_len]` table is taken for that of its slot."""
    length = llm.model_config.max_model_len

    def compute(
        sound: Sound,
        tables: Any,
        slots: Tensor,
        starts: Tensor,
        positions: Tensor,
        *args: Any,
        **options: Any,
    ) -> Tensor:
        mapping: Tensor = sound(tables, slots, starts, positions, *args, **options)
        [size] = tables.block_sizes
        rows = torch.repeat_interleave(starts[: len(slots) + 1].diff())
        indices = rows * length + positions[: len(rows)]
        width = -(-length // size)
        is_own = torch.arange(width) < tables.num_blocks[0, slots, None]
        blocks = (tables.block_tables[0][slots, :width] * is_own).flatten()
        mapping[0, : len(rows)] = blocks[indices // size] * size + indices % size
        return mapping

    return around(type(runner_of(llm).block_tables), "compute_slot_mappings", compute)


@contextlib.contextmanager
def _experts_not_loaded(llm: Any) -> Iterator[None]:
    """The loader got a name that it did not take for a weight's, and left new memory as it was."""
    with contextlib.ExitStack() as stack:
        for name, weight in runner_of(llm).get_model().named_parameters():
            if name.endswith(("w13_weight", "w2_weight")):
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = torch.zeros_like(weight)
        yield


def _window_for_the_whole_cache(llm: None) -> Planted:
    """A layer with no window of its own then takes this one."""
    from vllm.engine.arg_utils import EngineArgs

    def create(sound: Sound, *args: Any, **options: Any) -> Any:
        config = sound(*args, **options)
        config.cache_config.sliding_window = config.model_config.get_sliding_window()
        return config

    return around(EngineArgs, "create_engine_config", create)


def _window_everywhere(checkpoint: Any, window: int) -> Case:
    return Case(
        Method.UNDONE,
        blame=_ATTENTION,
        gap=_PAST_THE_WINDOW,
        proof=lambda llm: answers(llm, [tokens(window + 200)]),
        setup=Setup(checkpoint),
        fault=_window_for_the_whole_cache,
        planted_at_start=True,
    )


CASES = {
    "gemma3-head-tied": Case(
        Method.UNDONE,
        blame=["logits"],
        gap=r"logits",
        proof=_short,
        setup=Setup(decoder("gemma3", tie_word_embeddings=False)),
        fault=_head_from_the_embedding,
    ),
    "mla-lse-layout": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=r"chunked prefill",
        proof=_continued_beside_new,
        setup=_DEEPSEEK,
        fault=_merging_mla(lambda sums: sums.reshape(sums.shape[::-1]).T),
    ),
    "compiled-blank-images": Case(
        Method.IMITATED,
        blame=["*.embed_tokens", "*language_model.layers.0", "*projector"],
        gap=r"image|picture|tower",
        proof=_about_a_picture,
        setup=Setup(
            "llava", {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
        ),
        fault=_text_embeddings_only,
    ),
    "falcon-kv-heads": Case(
        Method.IMITATED,
        blame=["*.self_attention"],
        gap=r"decode",
        proof=_short,
        setup=Setup(
            other_decoder(
                "falcon", without="head_dim", new_decoder_architecture=True, num_kv_heads=2
            )
        ),
        fault=_blocks_of_more_heads,
    ),
    "shared-experts-input": Case(
        Method.IMITATED,
        blame=["model.layers.1.mlp*"],
        gap=r"shared experts",
        proof=_short,
        setup=_DEEPSEEK,
        fault=_shared_experts_last,
    ),
    "glm-rotary-halved": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=r"RoPE",
        proof=_short,
        setup=Setup(other_decoder("glm4")),  # vLLM has kept its own code only for this GLM.
        fault=_rotate_the_whole_head,
        planted_at_start=True,
    ),
    "positions-stop-at-window": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=_PAST_THE_WINDOW,
        proof=lambda llm: answers(llm, [tokens(4400)]),
        setup=_MISTRAL,
        fault=_cap_decode_positions,
    ),
    "decode-ignores-window": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=_PAST_THE_WINDOW,
        proof=lambda llm: answers(llm, [tokens(4400)], max_tokens=8),
        setup=_MISTRAL,
        fault=_decode_without_a_window,
    ),
    "ragged-model-length": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=r"batch",
        proof=lambda llm: answers(llm, [tokens(20), tokens(20, 1)]),
        setup=Setup("llama", {"max_model_len": 1199, "max_num_batched_tokens": 1200}),
        fault=_slots_from_flat_indices,
    ),
    "phimoe-expert-weights": Case(
        Method.IMITATED,
        blame=["*.mlp*", "*.block_sparse_moe*"],
        gap=r"experts",
        proof=_short,
        setup=Setup(phimoe),
        fault=_experts_not_loaded,
    ),
    "mla-empty-context": Case(
        Method.IMITATED,
        blame=_ATTENTION,
        gap=r"chunked prefill",
        proof=_continued_beside_new,
        setup=_DEEPSEEK,
        # FlashAttention 2 gives plus infinity for the log of an empty sum.
        fault=_merging_mla(lambda sums: sums.masked_fill(sums.isneginf(), torch.inf)),
    ),
    "window-on-full-layers": _window_everywhere(
        other_decoder(
            "vaultgemma",
            sliding_window=512,
            layer_types=["full_attention"] * 2,
            max_position_embeddings=1024,
            query_pre_attn_scalar=32,
            attn_logit_softcapping=None,
            final_logit_softcapping=None,
        ),
        window=512,
    ),
    "gemma3n-window-everywhere": _window_everywhere(
        other_decoder(
            "gemma3n_text",
            num_hidden_layers=4,
            num_kv_shared_layers=2,
            layer_types=_LOCAL_THEN_GLOBAL * 2,
            activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0],
            sliding_window=512,
            vocab_size_per_layer_input=320,
            hidden_size_per_layer_input=16,
            laurel_rank=16,
        ),
        window=512,
    ),
    "gemma3-layer-types": _window_everywhere(
        decoder(
            "gemma3",
            sliding_window=1024,
            layer_types=_LOCAL_THEN_GLOBAL,
            max_position_embeddings=4096,
        ),
        window=1024,
    ),
}
