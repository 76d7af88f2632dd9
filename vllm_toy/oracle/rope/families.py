"""What a configuration says about RoPE only through its `model_type`."""

# A multimodal model's text configuration has the same name, with "_text" after it.
PAIRS_ADJACENT = frozenset(
    """
    codegen cohere cohere2 cohere2_moe deepseek_v2 ernie4_5 ernie4_5_moe glm glm4 glm4v glm_ocr
    gptj helium llama4
    """.split()  # noqa: SIM905
)
# Any other family is taken to pair halves too, but for these it is known.
PAIRS_HALVES = frozenset(
    """
    afmoe apertus arcee bamba bitnet cwm dots1 exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma
    gemma2 gemma3 glm4_moe gpt_neox gpt_oss granite granite_swa granitemoe granitemoehybrid
    granitemoeshared hunyuan_v1_dense hunyuan_v1_moe jais2 lfm2 lfm2_moe llama minimax_m2 ministral
    ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe persimmon phi phi3 phimoe qwen2
    qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl
    qwen3_vl_moe seed_oss smollm3 stablelm starcoder2 vaultgemma
    """.split()  # noqa: SIM905
)
# Their M-RoPE sections are interleaved, whether or not `mrope_interleaved` says so.
INTERLEAVES_SECTIONS = frozenset(
    """
    cosmos3_edge qwen3_5 qwen3_5_moe qwen3_omni_moe qwen3_vl qwen3_vl_moe qwen4_exp
    """.split()  # noqa: SIM905
)
# An image's tokens share one time, and text goes on after the longer side of their grid.
PLACES_IMAGES_AS_QWEN = frozenset(
    ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
)
# They turn the other way, or order their frequencies or axes in a way of their own.
OWN_FORMULA = frozenset(
    """
    cohere_compass deepseek_v4 ernie4_5_moe_vl ernie4_5_vl_moe hunyuan_vl hy_v4_vl nanochat neomme
    """.split()  # noqa: SIM905
)


def family_of(model_type: object) -> str:
    return str(model_type).removesuffix("_text")
