"""The tap around the sampler: the logits that it got, and the tokens that the scheduler gets back.

`verify` and shadow mode share it. Nothing is read from the sampler or its metadata. Settings,
prompts and grammar masks are the scheduler's, and a request's history is what the runner has handed
to the scheduler so far. That happens once the device has finished, so the tap never waits for it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from vllm_toy.integration.copies import fence, to_host
from vllm_toy.integration.coverage import first_reason, is_scheduled_ahead
from vllm_toy.integration.patching import undone_by, wrap
from vllm_toy.integration.protocols import Guard, Worker
from vllm_toy.integration.requests import Requests, Segment
from vllm_toy.integration.runners import Runner
from vllm_toy.integration.worker import device_of
from vllm_toy.oracle.sampler.evidence import evidence_of
from vllm_toy.oracle.sampler.records import Evidence, Phase, SamplerSettings

_NO_LOGITS = "the step's logits did not have a row for each token"
_NO_HISTORY = "the scheduler did not keep every token that the runner gave their request"


def returns_tokens(worker: Worker) -> bool:
    """Whether the scheduler gets its tokens from this worker: the first of the last stage."""
    config = worker.vllm_config
    parallel = config.parallel_config
    stage, rank = divmod(worker.rank, parallel.tensor_parallel_size)
    is_last_stage = (stage + 1) % parallel.pipeline_parallel_size == 0
    return config.model_config.runner_type == "generate" and is_last_stage and rank == 0


def why_draws_unseen(config: Any) -> str | None:
    """Why no token of this engine's sampler can be judged, if so."""
    model = config.model_config
    parallel = config.parallel_config
    drafts = config.speculative_config
    method = getattr(drafts, "rejection_sample_method", "standard")
    reasons = {
        "a diffusion model does not draw one token after another": (
            getattr(model, "is_diffusion", False)
        ),
        "custom logits processors may change any token": (
            model.logits_processors or entry_points(group="vllm.logits_processors")
        ),
        "a watermark changes which tokens are drawn": getattr(config, "watermark_config", None),
        "batch-sharded sampling leaves no rank with every request's logits": (
            getattr(parallel, "enable_batch_sharded_sampling", False)
        ),
        "prefill context parallelism reorders the requests": (
            getattr(parallel, "prefill_context_parallel_size", 1) > 1
        ),
        "adaptive verification chooses on the device which drafts get logits": (
            getattr(drafts, "enable_adaptive_verification", False)
        ),
        # Block verification keeps the distribution of whole answers, and not that of each step.
        f"the rejection method {method!r} does not keep each token's distribution": (
            method != "standard"
        ),
    }
    return first_reason(reasons)


@dataclass
class _RequestDraws:
    """What one step sampled for one request. It has a row for each draft, and one more."""

    segment: Segment
    logits: Tensor | None = None  # [rows, vocabulary], on the host
    grammar: Tensor | None = None  # [rows, vocabulary / 32], a bit for each allowed token
    drafts: Tensor | None = None  # [rows - 1], unless they were drawn at random
    output: Sequence[int] = ()  # All that the request has generated. Later steps only append.
    new: range = range(0)  # This step's tokens in `output`.
    skipped: str | None = None

    def phase(self, row: int) -> Phase:
        if row < self.segment.num_drafts:
            return Phase.DRAFTED
        return Phase.BONUS if row else Phase.PLAIN


@dataclass
class StepDraws:
    """The tokens that one step gave to the chosen requests, with all that they were drawn from."""

    requests: list[_RequestDraws]
    segments: Mapping[str, Segment]  # The whole batch.
    masked_token_ids: Sequence[int]  # The engine never samples these.
    wait_for_copies: Callable[[], None]
    is_sample: bool  # As `DrawTap.begin_step` was told.

    @property
    def nbytes(self) -> int:
        return sum(each.logits.nbytes for each in self.requests if each.logits is not None)

    @property
    def request_labels(self) -> list[str]:
        return [each.segment.request.label for each in self.requests]

    def evidence(self, logprobs_mode: str | None = None) -> Iterator[Evidence]:
        """Judge each token. With the engine's `logprobs_mode`, also say what an answer shows."""
        self.wait_for_copies()
        drawn: list[tuple[int | None, int]] = []  # Each random token so far, after its seed.
        for each in self.requests:
            settings = each.segment.request.sampling
            assert settings is not None
            others = (x.request for x in self.segments.values() if x is not each.segment)
            neighbours = [request.sampling for request in others if request.sampling]
            peers = [token for seed, token in drawn if seed is None or seed != settings.seed]
            settings = replace(settings, masked_token_ids=self.masked_token_ids)
            if logprobs_mode is None:
                settings = replace(settings, logprobs=None)
            else:
                settings = replace(settings, logprobs_mode=logprobs_mode)
            yield from self._of_request(each, settings, peers, neighbours)
            if not settings.is_greedy:
                drawn += [(settings.seed, each.output[index]) for index in each.new]

    def _of_request(
        self,
        draws: _RequestDraws,
        settings: SamplerSettings,
        peers: Sequence[int],
        neighbours: Sequence[SamplerSettings],
    ) -> Iterator[Evidence]:
        request = draws.segment.request
        if draws.skipped or draws.logits is None:
            why = draws.skipped or _NO_LOGITS
            yield from (Evidence(request.label, index, skipped=why) for index in draws.new)
            return
        drafts = [] if draws.drafts is None else draws.drafts.tolist()
        for row, index in enumerate(draws.new):
            yield evidence_of(
                draws.logits[row],
                settings,
                draws.output[index],
                request=request.label,
                prompt=request.prompt,
                output=draws.output[:index],
                grammar=None if draws.grammar is None else draws.grammar[row],
                phase=draws.phase(row),
                draft=drafts[row] if row < len(drafts) and drafts[row] >= 0 else None,
                peers=peers,
                neighbours=neighbours,
            )


class DrawTap:
    """Keeps every request's history, and copies what the chosen requests' tokens are drawn from.

    It belongs in the worker that `returns_tokens`. Give `on_logits` to `taps.follow_logits`.
    """

    def __init__(self, worker: Worker, requests: Requests, runner: Runner) -> None:
        config = worker.vllm_config
        drafts = config.speculative_config
        self._model_runner = worker.model_runner
        self._device = device_of(worker)
        self._requests = requests
        self._runner = runner
        self._masked_token_ids = getattr(config.model_config, "masked_token_ids", None) or ()
        self._has_fixed_drafts = getattr(drafts, "draft_sample_method", "greedy") == "greedy"
        # A scheduler that runs ahead counts the drafts of the steps in flight as accepted.
        self._max_overshoot = 0
        if is_scheduled_ahead(config):
            self._max_overshoot = drafts.num_speculative_tokens * config.max_concurrent_batches
        self._chosen: dict[str, _RequestDraws] = {}
        self._is_sample = False

    def follow(self, guard: Guard, contain: Guard, on_draws: Callable[[StepDraws], None]) -> None:
        """From now on, give `on_draws` the tokens of each step in which requests were chosen.

        With async scheduling that happens after the step, in vLLM's thread for outputs. So it runs
        inside `contain`, which must not ask whether a step is under way.
        """
        copy_masks = guard(self._copy_masks)
        await_tokens = guard(functools.partial(self._await_tokens, contain, on_draws))

        def sample_tokens(original: Callable[..., Any], grammar_output: Any) -> Any:
            if grammar_output is not None:
                copy_masks(grammar_output)
            output = original(grammar_output)
            await_tokens(output)
            return output

        wrap(self._model_runner, "sample_tokens", sample_tokens, "grammar_output")

    def begin_step(self, chosen: Iterable[Segment], is_sample: bool = False) -> None:
        """Choose the requests to judge, before anything is known of their tokens."""
        self._is_sample = is_sample
        self._chosen = {
            segment.request.id: _RequestDraws(segment, skipped=segment.request.why_no_draws)
            for segment in chosen
            if segment.may_sample
        }

    def on_logits(self, logits: Tensor) -> None:
        """Copy the chosen requests' rows of `[rows, vocabulary]`, from their call of the model."""
        waiting = [x for x in self._chosen.values() if x.logits is None and not x.skipped]
        if not waiting:
            return
        logits = logits.flatten(0, -2)
        rows_by_request = self._runner.logits_rows(len(logits))
        for each in waiting:
            segment = each.segment
            rows = rows_by_request.get(segment.request.id)
            placement = self._runner.placement(segment)
            if placement is None:
                continue
            if rows is None:
                each.skipped = _NO_LOGITS
                continue
            each.logits = to_host(logits[rows.start : rows.stop])
            if segment.num_drafts and self._has_fixed_drafts:
                end = placement.offset + segment.length
                each.drafts = self._runner.copy_token_ids(slice(end - segment.num_drafts, end))

    def _copy_masks(self, grammar_output: Any) -> None:
        """Copy the chosen requests' masks, since the scheduler fills the same array every step."""
        names = grammar_output.structured_output_request_ids
        masks = grammar_output.grammar_bitmask
        if self._chosen.keys().isdisjoint(names):
            return
        counts = [self._requests.segments[name].num_drafts + 1 for name in names]
        # In vLLM 0.26 a request has a mask for each of its rows. In 0.36 all have equally many.
        strides = counts if sum(counts) == len(masks) else [len(masks) // len(names)] * len(names)
        starts = itertools.accumulate(strides, initial=0)
        for name, start, count in zip(names, starts, counts, strict=False):
            if name in self._chosen:
                self._chosen[name].grammar = torch.tensor(masks[start : start + count])

    def _await_tokens(
        self, contain: Guard, on_draws: Callable[[StepDraws], None], output: Any
    ) -> None:
        chosen, self._chosen = self._chosen, {}
        segments = self._requests.segments
        # A request that is resumed meanwhile gets a new list, with what the scheduler kept.
        outputs = {name: segment.request.output for name, segment in segments.items()}
        wait_for_copies = fence(self._device) if chosen else lambda: None
        draws = StepDraws([], segments, self._masked_token_ids, wait_for_copies, self._is_sample)

        def receive(result: Any) -> None:
            draws.requests = self._add_tokens(_tokens_by_request(result), outputs, chosen)
            if draws.requests:
                on_draws(draws)

        if hasattr(output, "get_output"):
            _after_get_output(output, contain(receive))
        elif output is not None:
            receive(output)

    def _add_tokens(
        self,
        sampled: Iterable[tuple[str, list[int]]],
        outputs: Mapping[str, list[int]],
        chosen: Mapping[str, _RequestDraws],
    ) -> list[_RequestDraws]:
        """Extend the histories. Return the chosen requests that got tokens, in order."""
        found = []
        for name, tokens in sampled:
            if not tokens or name not in outputs:  # The sample of a prompt's chunk is discarded.
                continue
            output = outputs[name]
            output += tokens
            if name in chosen:
                draws = chosen[name]
                draws.output = output
                draws.new = range(len(output) - len(tokens), len(output))
                draws.skipped = draws.skipped or self._why_misplaced(draws)
                found.append(draws)
        return found

    def _why_misplaced(self, draws: _RequestDraws) -> str | None:
        """Why the tokens cannot be those that follow our history, if so."""
        segment = draws.segment
        if len(draws.new) > segment.num_drafts + 1:
            return _NO_LOGITS
        scheduled = segment.end - segment.num_drafts - segment.request.prompt_length
        return None if 0 <= scheduled - draws.new.start <= self._max_overshoot else _NO_HISTORY


def _tokens_by_request(result: Any) -> Iterable[tuple[str, list[int]]]:
    """Read a `ModelRunnerOutput` as the scheduler does."""
    tokens = result.sampled_token_ids
    rows = getattr(result, "req_id_to_index", None)  # vLLM 0.36 goes by the order of `req_ids`.
    if rows is None or not tokens:
        return zip(result.req_ids, tokens, strict=False)
    return ((name, tokens[row]) for name, row in rows.items() if row < len(tokens))


def _after_get_output(output: Any, receive: Callable[[Any], None]) -> None:
    """Give `receive` the result of an `AsyncModelRunnerOutput`, once vLLM has waited for it."""
    undo = contextlib.ExitStack()

    def get_output(original: Callable[[], Any]) -> Any:
        undo.close()  # Or a reference cycle would keep the output's tensors on the device.
        result = original()
        receive(result)
        return result

    with undone_by(undo):
        wrap(output, "get_output", get_output)
