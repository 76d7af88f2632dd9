"""The cases of the ports' bugs: an engine, a fault, a proof and the part to blame."""

from pathlib import Path

from scripts.benchmarks.public_bugs.case import Bed, Case, Method, Setup
from scripts.benchmarks.public_bugs.ports import faults, proofs
from scripts.benchmarks.public_bugs.ports.gaudi_fixes import on_corrected_code
from scripts.benchmarks.public_bugs.upstream.support import decoder
from tests.verify import boundary_models


def _gemma4_shared(folder: Path) -> None:
    boundary_models.write(folder, "gemma4_shared")


def _gemma4_unequal_heads(folder: Path) -> None:
    boundary_models.write(
        folder, "gemma4_experts", attention_k_eq_v=True, num_global_key_value_heads=1
    )


# Under async scheduling, vllm-gaudi's penalties are wrong, and so no twin would be sound.
_SYNC = {"async_scheduling": False}
_CONTIGUOUS = {"VLLM_CONTIGUOUS_PA": "true"}
_GAUDI = Setup("llama", _SYNC, Bed.GAUDI)
_GAUDI_CONTIGUOUS = Setup(
    decoder("llama", max_position_embeddings=4096),
    _SYNC | {"max_num_batched_tokens": 2048},
    Bed.GAUDI,
    _CONTIGUOUS,
)
_GAUDI_QWEN2_5_VL = Setup("qwen2_5_vl", _SYNC, Bed.GAUDI, {"VLLM_PROMPT_BS_BUCKET_MAX": "4"})

_SHORT = {"max_model_len": 256}  # Triton's interpreter is slow.
_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
_DRAFTS = Setup("llama", _SHORT | {"speculative_config": _NGRAM}, Bed.CUDA)
_STORE = {
    "kv_connector": "ExampleConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"shared_storage_path": "{scratch}"},
}

_TWO_RANKS = {"tensor_parallel_size": 2}
_FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_DISABLE_COMPILE_CACHE": "1"}
# Dynamo's trace decides the fault, so Inductor's time is saved.
_TRACED = {"enforce_eager": False, "compilation_config": {"mode": 3, "backend": "eager"}}
# The report's width, which decides whose state the padding hits.
_LINEAR = Setup("qwen3_next", {"max_num_seqs": 8})

_ATTENTION = ("*.layers.*.self_attn",)
_LINEAR_ATTENTION = ("*.linear_attn",)
_EXPERTS = ("*.layers.*.mlp", "*.layers.*.mlp.*")
_TOWER_ATTENTION = ("*visual.blocks.*.attn",)
# A wrong token or picture in the model's input shows where the first layer takes it.
_INPUT = ("*embed_tokens", "model.layers.0", "*language_model.layers.0")
_PICTURES = "picture|image"

_CASES = {
    "gaudi-1636": Case(
        Method.IMITATED,
        _TOWER_ATTENTION,
        _PICTURES,
        proofs.pictures("qwen2_5_vl", 1),
        Setup("qwen2_5_vl"),
        faults.tower_rope_uninitialised,
    ),
    "gaudi-1546": Case(
        Method.UNDONE,
        _ATTENTION,
        "chunked prefill",
        proofs.prompts(2100),
        _GAUDI_CONTIGUOUS,
        faults.context_fetched_by_slice,
    ),
    "gaudi-1431": Case(
        Method.IMITATED,
        _LINEAR_ATTENTION,
        "batch",
        proofs.prompts(5, 6, 7, 8, 9),
        _LINEAR,
        faults.padding_overwrites_convolution_state,
    ),
    "gaudi-1451": Case(
        Method.IMITATED,
        _EXPERTS,
        "expert|parallel",
        proofs.prompts(8),
        Setup("qwen3_moe", _TWO_RANKS, environment=_FORKED),
        faults.experts_reduced_twice,
    ),
    "gaudi-1437": Case(
        Method.UNDONE,
        _ATTENTION,
        _PICTURES,
        proofs.pictures("qwen3_vl", 1),
        Setup("qwen3_vl", _SYNC, Bed.GAUDI),
        faults.mrope_in_sections,
    ),
    "gaudi-1377": Case(
        Method.IMITATED,
        ("detokenizer",),
        "detokeni[sz]er",
        proofs.prompts(8, max_tokens=32),
        fault=faults.bytes_decoded_as_sentencepiece,
    ),
    "gaudi-1229": Case(
        Method.UNDONE,
        _ATTENTION,
        "decode",
        proofs.prompts(8),
        _GAUDI,
        faults.first_element_for_cache,
    ),
    "gaudi-1200": Case(
        Method.UNDONE,
        ("sampler",),
        "grammar|structured",
        proofs.beside_a_grammar,
        _GAUDI,
        faults.grammar_masks_other_rows,
    ),
    "gaudi-1126": Case(
        Method.UNDONE,
        (*_INPUT, "preprocessing"),
        _PICTURES,
        proofs.pictures("qwen2_5_vl", 1, 1),
        _GAUDI_QWEN2_5_VL,
        faults.pictures_placed_without_padding,
    ),
    "gaudi-831": Case(
        Method.UNDONE,
        _TOWER_ATTENTION,
        _PICTURES,
        proofs.pictures("qwen2_5_vl", 1),
        _GAUDI_QWEN2_5_VL,
        faults.tower_mask_unused,
    ),
    # vllm-gaudi 0.26 has other faults with drafts, so it could not give a sound twin.
    "gaudi-664": Case(
        Method.IMITATED,
        ("sampler",),
        "draft|speculat",
        proofs.joining_three_decodes,
        _DRAFTS,
        faults.padding_token_goes_to_a_prefill,
    ),
    "gaudi-524": Case(
        Method.IMITATED,
        _INPUT,
        "preempt",
        proofs.preempted,
        fault=faults.resumed_with_doubled_tokens,
    ),
    "gaudi-411": Case(
        Method.IMITATED,
        _ATTENTION,
        "connector",
        proofs.reloaded,
        Setup("llama", _SHORT | {"kv_transfer_config": _STORE}, Bed.CUDA),
        faults.connector_copies_slots_for_blocks,
    ),
    "gaudi-393": Case(
        Method.IMITATED,
        _ATTENTION,
        "chunked prefill",
        proofs.split_prompt,
        fault=faults.context_one_slot_too_long,
    ),
    "fork-1865": Case(
        Method.IMITATED,
        ("*multi_modal_projector",),
        rf"\b(\d+|two|three|four|many|more) ({_PICTURES})s",
        proofs.pictures("gemma3_vision", 16),
        Setup("gemma3_vision"),
        faults.projector_output_overwritten,
    ),
    "fork-1635": Case(
        Method.IMITATED,
        ("*language_model.layers.*.self_attn",),
        _PICTURES,
        proofs.pictures("gemma3_vision", 2),
        Setup("gemma3_vision"),
        faults.pictures_see_later_pictures,
    ),
    "fork-503": Case(
        Method.IMITATED,
        ("*.self_attention",),
        "decode",
        proofs.prompts(40, temperature=1, max_tokens=16),
        Setup("bloom"),
        faults.decode_without_alibi,
    ),
    "ascend-11918": Case(
        Method.IMITATED,
        _ATTENTION,
        "draft|speculat",
        proofs.repetitive,
        _DRAFTS,
        faults.slots_assume_accepted_drafts,
    ),
    "ascend-11391": Case(
        Method.IMITATED,
        _EXPERTS,
        "chunked prefill|step",
        proofs.prompts(1024, 1024),
        Setup("qwen3_moe"),
        faults.router_overflows,
    ),
    "ascend-10557": Case(
        Method.IMITATED,
        _EXPERTS,
        "compil",
        proofs.prompts(8),
        Setup("qwen3_moe", _TWO_RANKS | _TRACED, environment=_FORKED),
        faults.compiled_experts_not_reduced,
        planted_at_start=True,
    ),
    "tpu-3406": Case(
        Method.IMITATED,
        _ATTENTION,
        "shar",
        proofs.prompts(8),
        Setup(_gemma4_shared),
        faults.shared_layers_write,
    ),
    "tpu-3036": Case(
        Method.IMITATED,
        _EXPERTS,
        "chunked prefill|step",
        proofs.prompts(1100),
        Setup("qwen3_moe"),
        faults.experts_sum_unwritten,
    ),
    "tpu-2408": Case(
        Method.IMITATED,
        _LINEAR_ATTENTION,
        "recurrent|linear attention",
        proofs.one_after_another,
        _LINEAR,
        faults.recurrent_state_not_cleared,
    ),
    "metal-629": Case(
        Method.IMITATED,
        ("sampler",),
        "sampler|temperature",
        proofs.prompts(*[4] * 16, temperature=0.7, top_k=1, max_tokens=40),
        fault=faults.draws_of_zero,
    ),
    "metal-348": Case(
        Method.IMITATED,
        ("sampler",),
        "allowed|bad words|masks",
        proofs.prompts(8, allowed_token_ids=[100]),
        fault=faults.token_masks_ignored,
    ),
    "metal-292": Case(
        Method.IMITATED,
        _ATTENTION,
        "head",
        proofs.prompts(8),
        Setup(_gemma4_unequal_heads),
        faults.one_kv_head_read_as_two,
    ),
}
CASES = {name: on_corrected_code(case) for name, case in _CASES.items()}
