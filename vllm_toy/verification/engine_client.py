"""Asks an engine that this process has started."""

import contextlib
import copy
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_toy.errors import EngineLost, RequestRefused
from vllm_toy.integration.frontends import Frontend, RequestOutput
from vllm_toy.integration.media import can_resample, load
from vllm_toy.integration.requests import UNRECORDED_ARGUMENT
from vllm_toy.integration.verify_calls import (
    WorkerDescription,
    unusable_settings,
    why_image_is_fatal,
)
from vllm_toy.reference.decoding import as_displayed
from vllm_toy.reference.source import first_line
from vllm_toy.results.skipped import Skipped
from vllm_toy.verification.exchange import (
    NUM_LOGPROBS,
    Answer,
    Depth,
    Limits,
    Request,
    Watchdog,
    Wave,
    unanswered,
)
from vllm_toy.verification.traits import Trait
from vllm_toy.verification.workload.builder import WorkloadBuilder, not_taken
from vllm_toy.verification.workload.plan import Workload

# Of the request that each data-parallel rank gets, in tokens.
_SHORTEST_BESIDE = 33
_DECODED_BESIDE = 12
_STEPS_BEFORE_INTERRUPTING = 3


def limits_of(frontend: Frontend, description: WorkerDescription) -> Limits:
    config = frontend.config
    scheduler = config.scheduler_config
    media = frontend.media_info
    max_media = {} if media is None else dict(media.allowed_mm_limits)
    chunk_sizes = (scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold)
    grammars = config.structured_outputs_config
    grammars_wait = grammars.reasoning_parser and not grammars.enable_in_reasoning
    return Limits(
        max_model_len=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        max_num_batched_tokens=min(size for size in chunk_sizes if size),
        has_chunked_prefill=scheduler.enable_chunked_prefill,
        max_num_seqs=scheduler.max_num_seqs,
        has_prefix_cache=config.cache_config.enable_prefix_caching,
        max_media=max_media,
        why_no_prompt_logprobs=description.why_no_prompt_logprobs,
        edges=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
        text=frontend.text_options,
        unusable_settings=unusable_settings(config),
        why_grammars_wait="the reasoning parser delays them" if grammars_wait else None,
        can_interrupt=True,
        resamples_sound=bool(max_media.get("audio")) and can_resample(),
        num_drafts=getattr(config.speculative_config, "num_speculative_tokens", None) or 0,
        has_raw_logprobs=config.model_config.logprobs_mode.startswith("raw"),
        has_connector=getattr(config.kv_transfer_config, "kv_connector", None) is not None,
        takes_embeddings=config.model_config.enable_prompt_embeds,
    )


class EngineClient:
    def __init__(self, frontend: Frontend, embed: Callable[[Tensor], Tensor] | None = None) -> None:
        """`embed` maps `[n]` ids to `[n, hidden]`, for requests that are sent as embeddings."""
        self._frontend = frontend
        self._embed = embed
        allowed = frontend.config.model_config.max_logprobs
        self._num_logprobs = NUM_LOGPROBS if allowed == -1 else min(allowed, NUM_LOGPROBS)
        self._turns = itertools.cycle(range(frontend.num_replicas))
        self._replicas: dict[str, int] = {}  # By salt.
        self._asked: set[int] = set()

    @property
    def idle_replicas(self) -> int:
        """The data-parallel ranks that got no request."""
        return self._frontend.num_replicas - len(self._asked)

    def for_replicas(self, workload: Workload, builder: WorkloadBuilder) -> Workload:
        """Add a request for each data-parallel rank, and put the rank into every request's name.

        The new ones run at once and differ in length, since ranks that share experts exchange rows.
        """
        if self._frontend.num_replicas == 1:
            return workload
        together = []
        for replica in range(self._frontend.num_replicas):
            length = min(_SHORTEST_BESIDE + 3 * (replica % 8), builder.limits.max_model_len // 2)
            tokens = builder.tokens(length, seed=f"replica {replica}")
            request = builder.request("beside the other ranks", tokens, _DECODED_BESIDE)
            if request is not None:
                self._replicas[request.salt] = replica
                together.append(request)
        waves = [
            tuple(
                replace(request, name=f"{request.name}, on data-parallel rank {replica}")
                for request, replica in self._replicas_of(wave).items()
            )
            for wave in (together, *workload.waves)
            if wave
        ]
        return replace(workload, waves=tuple(waves))

    def _replicas_of(self, wave: Wave) -> dict[Request, int]:
        """Waves take turns, but one that shares a prefix goes where that prefix is cached."""
        known = self._replicas.get(wave[0].salt)
        turn = next(self._turns) if known is None else known
        return {request: self._replicas.setdefault(request.salt, turn) for request in wave}

    def ask(self, wave: Wave, watchdog: Watchdog) -> Iterator[Answer | Skipped]:
        replicas = self._replicas_of(wave)
        late = [request for request in wave if request.joins_late]
        due = [request for request in wave if not request.joins_late]
        running: dict[str, Request] = {}  # By the scheduler's id.
        received: dict[Request, list[RequestOutput]] = {request: [] for request in wave}
        traits = {trait for request in wave for trait in request.traits}
        try:
            if Trait.CONNECTOR in traits and not self._frontend.empty_prefix_cache(
                watchdog.allow()
            ):
                yield not_taken(Trait.CONNECTOR, "the engine's own cache could not be emptied")
                return
            for step in itertools.count():
                if not due and not running:
                    break
                if due:
                    yield from self._send_together(due, replicas, running, watchdog)
                if step == _STEPS_BEFORE_INTERRUPTING and Trait.PREEMPTION in traits:
                    self._interrupt(running, watchdog)
                outputs = self._frontend.step(watchdog.allow(running.values())) if running else []
                for output in outputs:
                    # The scheduler's id is the output's, with or without a suffix.
                    [ours] = [x for x in running if x.partition("-")[0] == output.request_id]
                    request = running[ours]
                    if request.streams or output.finished:
                        received[request].append(output)
                    if output.finished:
                        yield _answer(running.pop(ours), received[request])
                has_room = any(output.finished for output in outputs) or not running
                due, late = (late, []) if has_room else ([], late)
        except BaseException:
            with contextlib.suppress(EngineLost):
                self._frontend.abort(list(running))
            raise

    def _send_together(
        self,
        requests: Sequence[Request],
        replicas: Mapping[Request, int],
        running: dict[str, Request],
        watchdog: Watchdog,
    ) -> list[Skipped]:
        """Add these to `running`, in time for one step, and return the refusals."""
        refusals = []
        is_one_step = len(requests) > 1 and len({replicas[x] for x in requests}) == 1
        with self._frontend.paused(watchdog.allow()) if is_one_step else contextlib.nullcontext():
            for request in requests:
                watchdog.allow([request])
                try:
                    running[self._send(request, replicas[request])] = request
                except RequestRefused as refusal:
                    refusals.append(unanswered(request, refusal))
        return refusals

    def _interrupt(self, running: dict[str, Request], watchdog: Watchdog) -> None:
        """Cancel the requests that are there for that, and preempt the others."""
        cancelled = [x for x, request in running.items() if Trait.CANCELLED in request.traits]
        seconds = watchdog.allow(running.values())
        self._frontend.abort(cancelled)
        for request_id in cancelled:
            del running[request_id]
        with self._frontend.paused(seconds):
            self._frontend.preempt_all(seconds)

    def _embedded_prompt(self, request: Request) -> dict[str, object]:
        assert self._embed is not None
        ids = torch.tensor(request.prompt)
        is_id = torch.ones_like(ids, dtype=torch.bool)
        is_id[request.embedded] = False
        rows = self._embed(ids).to(self._frontend.config.model_config.dtype)
        prompt: dict[str, object] = {"cache_salt": request.salt}
        if is_id.any():
            prompt["prompt_token_ids"] = (ids * is_id).tolist()
            prompt["prompt_is_token_ids"] = is_id.tolist()
        return prompt | {"prompt_embeds": rows * ~is_id[:, None]}

    def _send(self, request: Request, replica: int) -> str:
        for image in (x.open_image() for x in request.media if x.modality == "image"):
            why = why_image_is_fatal(self._frontend.media_info, as_displayed(image))
            if why is not None:
                raise RequestRefused(f"it was not sent: {why}")
        request_id = self._add(request, self._parameters(request), replica)
        self._asked.add(replica)
        return request_id

    def _add(self, request: Request, params: SamplingParams, replica: int) -> str:
        body = request.body
        if request.embedded:
            prompt = self._embedded_prompt(request)
        elif body is None:
            prompt = self._plain_prompt(request)
        elif not request.is_offline:
            salted = {**body, "cache_salt": request.salt, "max_tokens": request.max_tokens}
            prompt = self._frontend.render(salted)
        elif "messages" in body:
            return self._frontend.add_chat(body["messages"], params)
        else:
            prompt = {"prompt": body["prompt"], "cache_salt": request.salt}
        return self._frontend.add(prompt, params, replica)

    def _plain_prompt(self, request: Request) -> dict[str, object]:
        prompt: dict[str, object] = {"cache_salt": request.salt}
        if isinstance(request.prompt, str):
            prompt["prompt"] = request.prompt
        else:
            prompt["prompt_token_ids"] = list(request.prompt)
        if not request.media:
            return prompt
        config, info = self._frontend.config, self._frontend.media_info
        data: dict[str, list[object]] = {}
        for item in request.media:
            data.setdefault(item.modality, []).append(
                load(config, info, item, request.media_options)
            )
        prompt["multi_modal_data"] = data
        if request.processor_options:
            prompt["mm_processor_kwargs"] = dict(request.processor_options)
        if Trait.MEDIA_CACHES not in request.traits:  # Under a new name, the tower has to run.
            prompt["multi_modal_uuids"] = {
                modality: [secrets.token_hex(16) for _ in items] for modality, items in data.items()
            }
        return prompt

    def _parameters(self, request: Request) -> SamplingParams:
        keywords: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
        keywords["detokenize"] = request.body is not None or bool(request.sampling.get("stop"))
        if request.streams:
            keywords["output_kind"] = RequestOutputKind.DELTA
        if request.depth == Depth.NONE:
            keywords["extra_args"] = {UNRECORDED_ARGUMENT: True}
        else:
            keywords["logprobs"] = self._num_logprobs
            keywords["prompt_logprobs"] = self._num_logprobs if request.scores_prompt else None
        keywords |= copy.deepcopy(dict(request.sampling))
        if keywords.get("logprobs"):
            keywords["logprobs"] = min(keywords["logprobs"], self._num_logprobs)
        if keywords.get("n", 1) > 1:
            keywords["output_kind"] = RequestOutputKind.FINAL_ONLY  # All come in one output.
        try:
            if bias := keywords.get("logit_bias"):  # JSON's keys are strings.
                keywords["logit_bias"] = {int(token): x for token, x in bias.items()}
            if grammar := keywords.get("structured_outputs"):
                keywords["structured_outputs"] = StructuredOutputsParams(**grammar)
            return SamplingParams(max_tokens=request.max_tokens, **keywords)
        except Exception as error:  # Not every release's errors are a `ValueError`.
            raise RequestRefused(f"vLLM refused its settings: {first_line(error)}") from error


def _answer(request: Request, outputs: Sequence[RequestOutput]) -> Answer:
    """Join a request's outputs. Only one that streams has more than one."""
    output = outputs[0]
    completions = [x.outputs[0] for x in outputs]
    prompt = tuple(map(int, request.prompt if request.embedded else output.prompt_token_ids))
    # vLLM files logprobs under the token that they predict; the first token has none.
    rows = dict(enumerate(output.prompt_logprobs or (), -1))
    rows |= dict(enumerate((row for x in completions for row in x.logprobs or ()), len(prompt) - 1))
    logprobs = {
        position: {token: entry.logprob for token, entry in row.items()}
        for position, row in rows.items()
        if row
    }
    return Answer(
        request,
        prompt,
        tuple(token for x in completions for token in x.token_ids),
        logprobs,
        num_cached=output.num_cached_tokens or 0,
        request_id=output.request_id,
        pieces=None if request.body is None else tuple(x.text for x in completions),
        token_texts={
            position: {y: x.decoded_token for y, x in row.items() if x.decoded_token is not None}
            for position, row in rows.items()
            if row and request.body is not None
        },
        finish_reason=completions[-1].finish_reason,
        ranks=tuple(
            row[token].rank if token in row else 0
            for x in completions
            for token, row in zip(x.token_ids, x.logprobs or (), strict=False)
        ),
        siblings=tuple(tuple(x.token_ids) for x in output.outputs[1:]),
    )
