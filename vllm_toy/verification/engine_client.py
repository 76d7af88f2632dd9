"""Asks an engine that this process has started."""

import contextlib
from collections.abc import Iterator

from vllm import SamplingParams

from vllm_toy.errors import EngineLost, RequestRefused
from vllm_toy.integration.frontends import Frontend, RequestOutput
from vllm_toy.integration.verify_calls import WorkerDescription, why_image_is_fatal
from vllm_toy.reference.images import as_displayed
from vllm_toy.results.skipped import Skipped
from vllm_toy.verification.exchange import (
    NUM_LOGPROBS,
    Answer,
    Limits,
    Request,
    Watchdog,
    Wave,
    unanswered,
)


def limits_of(frontend: Frontend, description: WorkerDescription) -> Limits:
    config = frontend.config
    scheduler = config.scheduler_config
    media = frontend.media_info
    chunk_sizes = (scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold)
    return Limits(
        max_model_len=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        max_num_batched_tokens=min(size for size in chunk_sizes if size),
        has_chunked_prefill=scheduler.enable_chunked_prefill,
        max_num_seqs=scheduler.max_num_seqs,
        has_prefix_cache=config.cache_config.enable_prefix_caching,
        max_images=0 if media is None else media.allowed_mm_limits.get("image", 0),
        why_no_prompt_logprobs=description.why_no_prompt_logprobs,
        edges=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
    )


class EngineClient:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        allowed = frontend.config.model_config.max_logprobs
        self._num_logprobs = NUM_LOGPROBS if allowed == -1 else min(allowed, NUM_LOGPROBS)
        self._replicas: dict[str, int] = {}  # By a wave's first salt.

    @property
    def idle_replicas(self) -> int:
        """The data-parallel ranks that got no request."""
        return self._frontend.num_replicas - len(set(self._replicas.values()))

    def ask(self, wave: Wave, watchdog: Watchdog) -> Iterator[Answer | Skipped]:
        # Waves take turns, but one that shares a prefix goes where that prefix is cached.
        turn = len(self._replicas) % self._frontend.num_replicas
        replica = self._replicas.setdefault(wave[0].salt, turn)
        late = [request for request in wave if request.joins_late]
        due = [request for request in wave if not request.joins_late]
        running: dict[str, Request] = {}  # By the scheduler's id.
        try:
            while due or running:
                for request in due:
                    watchdog.allow([request])
                    try:
                        running[self._send(request, replica)] = request
                    except RequestRefused as refusal:
                        yield unanswered(request, refusal)
                outputs = self._frontend.step(watchdog.allow(running.values())) if running else []
                for output in outputs:
                    # The scheduler's id is the output's, with or without a suffix.
                    [ours] = [x for x in running if x.partition("-")[0] == output.request_id]
                    yield _answer(running.pop(ours), output)
                due, late = (late, []) if outputs or not running else ([], late)
        except BaseException:
            with contextlib.suppress(EngineLost):
                self._frontend.abort(list(running))
            raise

    def _send(self, request: Request, replica: int) -> str:
        for image in request.images:
            why = why_image_is_fatal(self._frontend.media_info, as_displayed(image))
            if why is not None:
                raise RequestRefused(f"it was not sent: {why}")
        parameters = SamplingParams(
            temperature=0,
            max_tokens=request.max_tokens,
            ignore_eos=True,
            detokenize=False,
            logprobs=self._num_logprobs,
            prompt_logprobs=self._num_logprobs if request.scores_prompt else None,
        )
        return self._frontend.add(_prompt(request), parameters, replica)


def _prompt(request: Request) -> dict[str, object]:
    prompt: dict[str, object] = {"cache_salt": request.salt}
    if isinstance(request.prompt, str):
        prompt["prompt"] = request.prompt
    else:
        prompt["prompt_token_ids"] = list(request.prompt)
    if request.images:
        prompt["multi_modal_data"] = {"image": list(request.images)}
        # Under a name that it has seen, the engine would reuse the tower's output.
        names = [f"{request.salt}-{index}" for index in range(len(request.images))]
        prompt["multi_modal_uuids"] = {"image": names}
    return prompt


def _answer(request: Request, output: RequestOutput) -> Answer:
    [completion] = output.outputs
    prompt = tuple(output.prompt_token_ids)
    # vLLM files logprobs under the token that they predict; the first token has none.
    rows = dict(enumerate(output.prompt_logprobs or (), -1))
    rows |= dict(enumerate(completion.logprobs or (), len(prompt) - 1))
    logprobs = {
        position: {token: entry.logprob for token, entry in row.items()}
        for position, row in rows.items()
        if row
    }
    return Answer(
        request,
        prompt,
        tuple(completion.token_ids),
        logprobs,
        num_cached=output.num_cached_tokens or 0,
        request_id=output.request_id,
    )
