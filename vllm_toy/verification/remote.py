"""`--url`: the outputs of a running server. It needs no vLLM."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_toy.errors import InputError
from vllm_toy.integration.coverage import (
    FATAL_WITH_DRAFTS,
    is_causal,
    modalities_of,
    quantised_cache,
    unchecked_modality,
)
from vllm_toy.oracle.finding import Verdict
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.media_files import MODALITIES
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.quantisation import linear_format
from vllm_toy.reference.source import Formats, NoReference, Source
from vllm_toy.reference.text import TextOptions
from vllm_toy.reference.without_model import CheckpointWithoutModel
from vllm_toy.results.report import Report, nothing_answered, nothing_checked
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.around import after_preprocessing, with_parts_around
from vllm_toy.verification.exchange import (
    NUM_LOGPROBS,
    Answer,
    Exchange,
    Limits,
    Progress,
    Watchdog,
    ask_all,
)
from vllm_toy.verification.judging import Judging
from vllm_toy.verification.machine import all_cores
from vllm_toy.verification.self_comparison import with_self_comparison
from vllm_toy.verification.server_client import MAX_CONNECTIONS, ModelCard, Server, ServerClient
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import WorkloadBuilder
from vllm_toy.verification.workload.plan import build_workload
from vllm_toy.verification.workload.twins import with_longer_answers, with_twins
from vllm_toy.verification.workload.users import Prompt

DTYPES = {
    **{name: name for name in ("bfloat16", "float16", "float32")},
    "half": "float16",
    "float": "float32",
}
_FLOAT8_CACHES = {
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_inc": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_ASSUMED_MAX_MODEL_LEN = 1024
_USUAL_MAX_MEDIA = 999  # vLLM's default for --limit-mm-per-prompt.
_LEAST_OF_BFLOAT16 = 1 / 3  # The share of its noise that bfloat16 is sure to give.
_NOT_ASKED = "asking for them can kill a server, so it takes --prompt-logprobs"
_SMALL_FAULTS = "A small fault can hide in logprobs. Without --url, each part is checked too."


@dataclass(frozen=True)
class ServerFlags:
    """The flags of a server that bear on the reference and the workload."""

    served_model_name: str | None = None
    dtype: str = "auto"
    kv_cache_dtype: str | None = None
    quantization: str | None = None
    revision: str | None = None
    hf_overrides: dict[str, object] = field(default_factory=dict)
    trust_remote_code: bool = False
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    masked_token_ids: Sequence[int] = ()
    mm_processor_kwargs: dict[str, object] = field(default_factory=dict)
    media_io_kwargs: dict[str, dict[str, object]] = field(default_factory=dict)
    limit_mm_per_prompt: dict[str, int] = field(default_factory=dict)
    text: TextOptions = field(default_factory=TextOptions)


@dataclass(frozen=True)
class ServerJob:
    url: str
    model: str
    flags: ServerFlags
    prompts: Sequence[Prompt]  # Besides the built-in ones.
    asks_prompt_logprobs: bool
    timeout: float
    reference_device: str = "cpu"
    stress: bool = False  # Whether it may get wide batches, long prompts and media.
    quick: bool = False
    why_no_reference: str | None = None  # If the server is only to be compared with itself.


def verify_server(job: ServerJob, progress: Progress) -> Report:
    """Judge the outputs of the server at `job.url`."""
    with contextlib.closing(Server(job.url, job.timeout)) as server:
        card = _card(server.models(), job.model, job.flags.served_model_name)
        try:
            return _verify(server, card, job, progress)
        except NoReference as error:
            return nothing_checked(job.model, server.address, job.flags.dtype, str(error))


def _verify(server: Server, card: ModelCard, job: ServerJob, progress: Progress) -> Report:
    model = job.model
    flags = job.flags
    why_no_reference = job.why_no_reference
    if card.parent is not None:
        why_no_reference = f"{card.id} is a LoRA adapter, whose weights the reference lacks"
    max_model_len = card.max_model_len or flags.max_model_len
    source = Source(
        model,
        flags.revision,
        flags.hf_overrides,
        flags.trust_remote_code,
        max_model_len,
        processor_options=flags.mm_processor_kwargs,
        media_options=flags.media_io_kwargs,
    )
    cache = server.cache_settings()
    try:
        if why_no_reference is not None:
            raise NoReference(why_no_reference)
        checkpoint = Checkpoint(source)
        formats = _formats(checkpoint, flags, cache)
    except NoReference as error:
        why_no_reference = str(error)
        checkpoint = CheckpointWithoutModel(source)
        kv_cache = quantised_cache(_cache_dtype(flags, cache))
        formats = Formats(_dtype(checkpoint, flags.dtype), kv_cache)
    limits = _limits(max_model_len or _ASSUMED_MAX_MODEL_LEN, flags, cache)
    limits = replace(limits, is_gentle=not job.stress, unusable_settings=_unusable(server, job))
    client = ServerClient(
        server,
        card.id,
        probe=WorkloadBuilder(checkpoint, limits).tokens(3, "probe"),
        is_gentle=limits.is_gentle,
    )
    why_not = client.why_no_prompt_logprobs() if job.asks_prompt_logprobs else _NOT_ASKED
    text = flags.text if client.returns_token_ids else None
    limits = replace(limits, why_no_prompt_logprobs=why_not, text=text)
    workload = build_workload(checkpoint, limits, job.prompts, also_built_in=True, quick=job.quick)

    if why_no_reference is not None:
        workload = with_longer_answers(workload, limits)
    watchdog = Watchdog(job.timeout)
    replies = ask_all(client, workload, watchdog, progress, "Asking the server")
    if not replies.answers:
        return nothing_answered(model, server.address, formats.dtype).with_skipped(replies.gaps)

    def judge(answers: Sequence[Answer], formats: Formats) -> Report:
        try:
            with all_cores():
                reference = ReferenceModel(Checkpoint(source), formats, device=job.reference_device)
                judging = Judging(reference, server.address, answers, progress)
                return judging.outputs_only("only the logprobs can be seen from outside")
        except NoReference as error:
            return nothing_checked(model, server.address, formats.dtype, str(error))

    if why_no_reference is None:
        found = after_preprocessing(
            Exchange(checkpoint, replies.answers),
            lambda right: _in_either_dtype(functools.partial(judge, right), formats),
            unjudged=Report(model, server.address, formats.dtype),
        )
    else:
        found = nothing_checked(model, server.address, formats.dtype, why_no_reference)
    text_config = checkpoint.config.get_text_config()
    if found.why_no_reference is not None and is_causal(text_config):
        builder = WorkloadBuilder(checkpoint, limits)
        replies = with_twins(replies, client, builder, watchdog, progress)
        found = with_self_comparison(found, replies.answers, text_config, formats.kv_cache)
    has_served = any(answer.request.served for answer in replies.answers)
    exact = None
    if has_served and found.why_no_reference is None:
        exact = ReferenceModel(checkpoint, formats, device=job.reference_device)
    found = with_parts_around(found, Exchange(checkpoint, replies.answers, reference=exact))

    notes = [*found.notes, *_assumptions(card, model, flags, formats, cache)]
    if found.why_no_reference is None:
        notes.append(_SMALL_FAULTS)
    gaps = [*replies.gaps, *workload.left_out, *_gaps(client, replies.answers, checkpoint)]
    return replace(found, notes=tuple(notes)).with_skipped(gaps)


def _in_either_dtype(judge: Callable[[Formats], Report], formats: Formats) -> Report:
    """Judge the answers, and again as bfloat16 if float32 fails: vllm-gaudi always uses that."""
    found = judge(formats)
    if formats.dtype != "float32" or found.outputs.verdict != Verdict.BUG or found.outputs.causes:
        return found
    narrow = replace(formats, dtype="bfloat16", rounds_logits=True)
    coarse = judge(narrow)
    ratios = [ratio for request in coarse.requests for ratio in request.ratios]
    if coarse.outputs.verdict != Verdict.ROUNDING or statistics.median(ratios) < _LEAST_OF_BFLOAT16:
        return found
    why = "The error is beyond float32's and of bfloat16's size. Gaudi serves float32 as bfloat16."
    outputs = replace(
        coarse.outputs,
        verdict=Verdict.PRECISION_LOSS,
        causes=("coarser_dtype",),
        evidence=(why, *coarse.outputs.evidence),
    )
    return replace(coarse, dtype=formats.dtype, outputs=outputs)


def _card(cards: Sequence[ModelCard], model: str, name: str | None) -> ModelCard:
    bases = [card for card in cards if card.parent is None]
    matches = [card for card in cards if card.id == (name or model)]
    if name is None and not matches:
        matches = [card for card in bases if card.root == model]
        if not matches and len({card.root or card.id for card in bases}) == 1:
            matches = bases
    if not matches:
        served = ", ".join(card.id for card in cards) or "none"
        raise InputError(
            f"the server has no model {name or model}; choose with --served-model-name "
            f"among its models: {served}"
        )
    return matches[0]


def _dtype(checkpoint: Checkpoint, stated: str) -> str:
    if stated != "auto":
        return DTYPES[stated]
    stored = checkpoint.config.dtype or checkpoint.config.get_text_config().dtype
    # vLLM narrows float32 to 16 bits. The coarser of the two can give no false alarm.
    return "float16" if str(stored).endswith(".float16") else "bfloat16"


def _cache_dtype(flags: ServerFlags, cache: Mapping[str, str]) -> str:
    return flags.kv_cache_dtype or cache.get("cache_dtype", "auto")


def _formats(checkpoint: Checkpoint, flags: ServerFlags, cache: Mapping[str, str]) -> Formats:
    cache_dtype = _cache_dtype(flags, cache)
    if cache_dtype not in ("auto", *DTYPES, *_FLOAT8_CACHES):
        raise NoReference(f"its KV cache is {cache_dtype}, whose rounding we cannot imitate")
    declared = checkpoint.quantisation
    kv_cache = _FLOAT8_CACHES.get(cache_dtype)
    if declared is not None and cache_dtype == "auto":
        kv_cache = declared.kv_cache
    dtype = _dtype(checkpoint, flags.dtype)
    return Formats(
        dtype=dtype,
        kv_cache=kv_cache,
        linear=linear_format(declared, flags.quantization),
        rounds_logits=dtype != "float32",  # Some platforms do, and this one is unknown.
        masked_token_ids=tuple(flags.masked_token_ids),
    )


def _limits(max_model_len: int, flags: ServerFlags, cache: Mapping[str, str]) -> Limits:
    told = cache.get("block_size", "")
    told_size = int(told) if told.isdecimal() else None
    return Limits(
        max_model_len=max_model_len,
        block_size=flags.block_size or told_size or Limits.block_size,
        max_num_batched_tokens=flags.max_num_batched_tokens,
        max_num_seqs=MAX_CONNECTIONS,
        has_prefix_cache=cache.get("enable_prefix_caching") != "False",
        max_media=dict.fromkeys(MODALITIES, _USUAL_MAX_MEDIA) | flags.limit_mm_per_prompt,
        is_server=True,
    )


def _unusable(server: Server, job: ServerJob) -> dict[str, str]:
    """A server does not tell its platform, so none gets the settings that can kill Gaudi's."""
    unusable = dict.fromkeys(("allowed_token_ids", "bad_words"), "it can kill vllm-gaudi's server")
    if not job.stress and server.has_drafts():
        why = "with drafts it kills vllm-gaudi's server, so it takes --stress"
        return dict.fromkeys(FATAL_WITH_DRAFTS, why) | unusable
    return unusable


def _assumptions(
    card: ModelCard, model: str, flags: ServerFlags, formats: Formats, cache: Mapping[str, str]
) -> Iterator[str]:
    if model not in (card.id, card.root):
        yield f"The server's model is {card.root or card.id}, which is taken to be {model}."
    if flags.dtype == "auto":
        yield (
            f"A server does not tell its dtype. By the checkpoint, it is taken to be "
            f"{formats.dtype} (--dtype)."
        )
    if "cache_dtype" not in cache and flags.kv_cache_dtype is None:
        yield "The server's KV cache is taken to be unquantised (--kv-cache-dtype)."
    if card.max_model_len is None and flags.max_model_len is None:
        yield f"The server is taken to accept {_ASSUMED_MAX_MODEL_LEN:,} tokens (--max-model-len)."


def _gaps(
    client: ServerClient, answers: Sequence[Answer], checkpoint: Checkpoint
) -> Iterator[Skipped]:
    if client.num_logprobs < NUM_LOGPROBS:
        what = f"logprobs beyond the top {client.num_logprobs}"
        yield Skipped(Reason.NO_LOGPROBS, what, "the server gives no more; see its --max-logprobs")
    if any(Trait.CACHED_PREFIX in x.request.traits and not x.num_cached for x in answers):
        if client.tells_cache_hits:
            yield Skipped(
                Reason.PATH_NOT_TAKEN, Trait.CACHED_PREFIX, "the server did not use its cache"
            )
        else:
            why = "the server says so only under --enable-prompt-tokens-details"
            yield Skipped(Reason.UNSUPPORTED, "whether the shared prefix came from the cache", why)
    unread = [x for x in modalities_of(checkpoint.config) if x not in checkpoint.modalities]
    features = map(unchecked_modality, unread)
    yield from (Skipped(Reason.UNSUPPORTED, *feature) for feature in features)
    yield Skipped(
        Reason.UNSUPPORTED,
        "adapters, connectors and speculation",
        "a server does not tell which it has on",
    )
