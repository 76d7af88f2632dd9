"""Where a checkpoint is, and how a device was told to run it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    model: str  # A hub name or a folder.
    revision: str | None = None
    overrides: dict[str, object] = field(default_factory=dict)  # Of the configuration, nested.
    trust_remote_code: bool = False
    max_model_len: int | None = None  # vLLM picks LongRoPE's factors by it, once.
    processor_options: dict[str, object] = field(default_factory=dict)
    download_dir: str | None = None
    config_path: str | None = None  # If the configuration does not lie with the weights.
    tokenizer: str | None = None  # Likewise.
    tokenizer_revision: str | None = None
    code_revision: str | None = None
    has_mistral_images: bool = False  # The engine takes its pixels from mistral_common.


@dataclass(frozen=True)
class Formats:
    """The number formats that the device declares, as torch names them."""

    dtype: str
    kv_cache: str | None = None  # If it is float8.
    linear: str | None = None  # If linear layers quantise their operands to float8.
    rounds_logits: bool = False  # Its attention keeps logits in bfloat16, by design.
    uses_tf32: bool = False  # It multiplies float32 in TF32, by design.
    masked_token_ids: tuple[int, ...] = ()  # It sets their logits to minus infinity, by design.
