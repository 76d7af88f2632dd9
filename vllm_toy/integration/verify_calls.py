"""What `verify` may ask of an engine: the methods of each worker, and the requests to avoid.

Only strings and plain values travel, so nothing is pickled. Until it is asked, a worker only notes
whether its weights are still the checkpoint's.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from vllm_toy.errors import ToyError
from vllm_toy.integration.coverage import FATAL_WITH_DRAFTS, first_reason
from vllm_toy.integration.patching import wrap
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.worker import after_loading, describe_device, expose

if TYPE_CHECKING:
    from PIL.Image import Image

    from vllm_toy.integration.recording import Recorder


DESCRIBE = "vllm_toy_describe"
HAS_PATH = "vllm_toy_has_path"
START_RECORDING = "vllm_toy_start_recording"
TAKE_STEPS = "vllm_toy_take_steps"
TAKE_DRAWS = "vllm_toy_take_draws"
TAKE_MEDIA = "vllm_toy_take_media"
READ_RECORDING = "vllm_toy_read_recording"
STOP_RECORDING = "vllm_toy_stop_recording"
_HAS_NEW_WEIGHTS = "vllm_toy_has_new_weights"
# The methods for recording give a result or None, and why the recording is incomplete or None.
_Answer = tuple[Any, str | None]


@dataclass(frozen=True)
class WorkerDescription:
    """What only a worker knows of its device and its kernels."""

    device: str
    has_new_weights: bool
    rounds_logits: bool
    uses_tf32: bool
    quantization: str | None  # vLLM's name of the method.
    why_no_prompt_logprobs: str | None


def has_new_weights(worker: Worker) -> bool:
    return getattr(worker, _HAS_NEW_WEIGHTS, False)


def describe(worker: Worker) -> WorkerDescription:
    """Shadow mode also calls this before the worker has a model."""
    import torch
    from vllm.platforms import current_platform

    from vllm_toy.integration.attention import decoder_layers, design_of_decoder

    config = worker.vllm_config
    dtype = config.model_config.dtype
    layers = [x for x in decoder_layers(config).values() if hasattr(x, "attn_backend")]
    designs = [design_of_decoder(layer, dtype).spec for layer in layers]
    device = current_platform.device_type
    allows_tf32 = device == "cuda" and torch.get_float32_matmul_precision() != "highest"
    has_tf32_kernel = any(design.dtype == "tf32" for design in designs)
    # On Gaudi, this variable alone turns Intel Neural Compressor's float8 on.
    has_inc = device == "hpu" and "QUANT_CONFIG" in os.environ
    return WorkerDescription(
        device=describe_device(device),
        has_new_weights=has_new_weights(worker),
        rounds_logits=any(design.coarse_by_design for design in designs),
        uses_tf32=dtype == torch.float32 and (allows_tf32 or has_tf32_kernel),
        quantization="inc" if has_inc else config.model_config.quantization,
        why_no_prompt_logprobs=why_no_prompt_logprobs(worker, device),
    )


def _has_path(worker: Worker) -> bool:
    """Whether each of this worker's layers has one plain attention kernel."""
    from vllm_toy.integration.decoder_layers import find_decoder_layers, why_off_the_path

    layers = find_decoder_layers(worker.get_model(), worker.vllm_config)
    return not any(why_off_the_path(layers).values())


class _VerifyMethods:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._recording: Recorder | None = None

    def watch_weights(self) -> None:
        def update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            expose(self._worker, _HAS_NEW_WEIGHTS, True)
            return original(*args, **kwargs)

        for owner in (self._worker, self._worker.get_model()):
            for name in ("reload_weights", "update_weights", "load_weights"):
                if hasattr(owner, name):
                    wrap(owner, name, update)

    def start_recording(self, whole_up_to: int | None) -> _Answer:
        """Start to record, and give this worker's `Header` as JSON."""
        from vllm_toy.integration.recording import Recorder

        self.stop_recording()
        try:
            self._recording = Recorder(self._worker, whole_up_to)
        except Exception as error:  # It must not reach the engine, whose outputs can be judged.
            return None, recording_problem(error)
        return msgspec.json.encode(self._recording.header), None

    def take_steps(self, count: int) -> _Answer:
        return self._ask_recorder(lambda recorder: recorder.spool.take(count))

    def take_draws(self) -> _Answer:
        return self._ask_recorder(lambda recorder: recorder.take_draws())

    def take_media(self) -> _Answer:
        return self._ask_recorder(lambda recorder: recorder.take_media())

    def read_recording(self, place: Sequence[int], ranges: Sequence[tuple[int, int]]) -> _Answer:
        """Give these bytes of the spool, if this is the worker at `place`."""
        return self._ask_recorder(
            lambda x: x.spool.read(ranges) if x.header.place == tuple(place) else None
        )

    def stop_recording(self) -> _Answer:
        answer = self._ask_recorder(lambda recorder: recorder.stop())
        self._recording = None
        return answer

    def _ask_recorder(self, ask: Callable[["Recorder"], object]) -> _Answer:
        if self._recording is None:
            return None, None
        try:
            return ask(self._recording), self._recording.problem
        except Exception as error:
            return None, recording_problem(error)


def recording_problem(error: Exception, disk: str = "a worker's TMPDIR") -> str:
    """Why a recording failed, in words for the user."""
    if isinstance(error, ToyError):
        return str(error)
    if isinstance(error, OSError):
        return f"{disk} cannot hold the recording: {error.strerror or error}"
    return f"an error in vllm_toy, {type(error).__name__}: {error}"


def answer_verify(worker: Worker) -> None:
    """Give the worker the methods that `verify` calls through `collective_rpc`."""
    answers = _VerifyMethods(worker)
    after_loading(worker, answers.watch_weights)
    expose(worker, DESCRIBE, lambda: vars(describe(worker)))
    expose(worker, HAS_PATH, lambda: _has_path(worker))
    expose(worker, START_RECORDING, answers.start_recording)
    expose(worker, TAKE_STEPS, answers.take_steps)
    expose(worker, TAKE_DRAWS, answers.take_draws)
    expose(worker, TAKE_MEDIA, answers.take_media)
    expose(worker, READ_RECORDING, answers.read_recording)
    expose(worker, STOP_RECORDING, answers.stop_recording)


def why_no_prompt_logprobs(worker: Worker, device: str) -> str | None:
    """Why asking for prompt logprobs would kill the engine or give wrong ones, if so."""
    config = worker.vllm_config
    if config.cache_config.kv_sharing_fast_prefill:
        return "--kv-sharing-fast-prefill does not compute them"
    if device != "hpu":
        return None
    # In the first two, the runner indexes a batch axis that is gone. In the last, the adapter's
    # kernel gets a mask for the sampled rows alone.
    fatal = {
        "a multimodal model": config.model_config.is_multimodal_model,
        "merged prefill": getattr(worker.model_runner, "use_merged_prefill", False),
        "--enable-lora": config.lora_config is not None,
    }
    setting = first_reason(fatal)
    return setting and f"with {setting}, asking for them kills vllm-gaudi's engine"


def unusable_settings(config: Any) -> dict[str, str]:
    """The keywords of `SamplingParams` that this engine refuses or dies on, with the reasons."""
    from vllm import SamplingParams
    from vllm.platforms import current_platform

    unusable: dict[str, str] = {}
    if config.model_config.skip_tokenizer_init:
        why = "the engine has no tokenizer"
        unusable |= dict.fromkeys(("bad_words", "structured_outputs"), why)
    is_gaudi = current_platform.device_type == "hpu"
    if is_gaudi:  # It looks up a request's words by its slot, among the rows of a smaller batch.
        unusable["bad_words"] = "beside other requests, it kills vllm-gaudi's engine"
    if config.speculative_config is not None:
        if hasattr(SamplingParams, "_validate_spec_decode"):
            why = "this release of vLLM refuses it with speculative decoding"
            unusable |= dict.fromkeys(("min_p", "logit_bias"), why)
        if is_gaudi:
            why = "with drafts, it kills vllm-gaudi's engine"
            unusable |= dict.fromkeys(FATAL_WITH_DRAFTS, why)
    return unusable


def why_image_is_fatal(media_info: Any, image: "Image") -> str | None:
    """Why this image would kill the engine, if so. `media_info` is its `BaseProcessingInfo`.

    With transformers 5.16, Idefics 3 and SmolVLM count no tile in a picture that is not split, and
    the engine dies on its empty tensor.
    """
    if not any(x.__name__ == "Idefics3ProcessingInfo" for x in type(media_info).__mro__):
        return None
    num_tiles = media_info.get_num_patches(
        image_width=image.width,
        image_height=image.height,
        processor=media_info.get_hf_processor(),
        mm_kwargs={},
    )
    return None if num_tiles else "vLLM counts no tiles in a picture of it, which kills the engine"
