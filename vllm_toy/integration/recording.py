"""What `verify` records in a worker: the tensors of each module, or of each attention kernel.

An eager model shows every layer and part. A compiled one shows only its kernels. Of a long prompt
only a sample of the rows is kept, with the keys and values that those attend to. Of the sampler,
every token leaves its evidence, and no logits are kept.
"""

import contextlib
import functools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration import graphs
from vllm_toy.integration.attention import built_options, kv_head_copies
from vllm_toy.integration.capture import KernelCall, capture_for, room_in_graphs
from vllm_toy.integration.copies import fence
from vllm_toy.integration.decoder_layers import FoundLayer, find_decoder_layers, why_off_the_path
from vllm_toy.integration.draws import DrawTap, StepDraws, returns_tokens, why_draws_unseen
from vllm_toy.integration.media import scheduled_media
from vllm_toy.integration.patching import undone_by
from vllm_toy.integration.protocols import Worker
from vllm_toy.integration.requests import Requests, RequestState, Segment
from vllm_toy.integration.runners import runner_for
from vllm_toy.integration.taps import EngineLayout, ModuleTap, follow_logits, tap_kernel
from vllm_toy.integration.verify_calls import recording_problem
from vllm_toy.integration.worker import device_of, follow_steps
from vllm_toy.oracle.sampler.records import Evidence
from vllm_toy.reference import layout
from vllm_toy.reference.layout import AttentionTensor
from vllm_toy.trace.recording import (
    FLOAT8_QUERY,
    Draws,
    Header,
    Kernels,
    MediaItem,
    Place,
    RecordingIndex,
    Span,
    kernel_module,
)
from vllm_toy.trace.schema import to_line
from vllm_toy.trace.spool import Spool

_SAMPLED_STRETCHES = 32
_ALL_HEADS = slice(None)
_DRAWS_AT_ONCE = 1024


class _Placed(NamedTuple):
    """One request's tokens in the call under way."""

    span: Span
    offset: int  # Among the call's flattened tokens.
    sample: Sequence[Span] | None  # The parts of `span` to keep, unless that is all of it.

    @property
    def tokens(self) -> slice:
        return slice(self.offset, self.offset + self.span.length)

    def kept(self, rows: Tensor, first: int) -> Iterator[tuple[Span, Tensor]]:
        """Cut the spans to keep out of `[n, width]`, the call's tokens from `first` on."""
        origin = self.span.start - self.offset + first  # The position that `rows[0]` would have.
        for span in [self.span] if self.sample is None else self.sample:
            start = max(span.start, origin)
            stop = min(span.start + span.length, origin + len(rows))
            if start < stop:
                yield Span(span.request, start, stop - start), rows[start - origin : stop - origin]


class Recorder:
    """Records a model's calls until `stop`, which leaves the worker as it was."""

    def __init__(self, worker: Worker, whole_up_to: int | None) -> None:
        """Longer prompts than `whole_up_to` are sampled. With None, only the sampler is tapped."""
        self._requests = Requests(parity=False)
        runner = runner_for(worker.model_runner, self._requests)
        if runner is None:
            raise UnsupportedError(f"{type(worker.model_runner).__name__} is not a known runner")
        self._runner = runner
        self._device = device_of(worker)
        self._whole_up_to = whole_up_to
        config = worker.vllm_config
        model = worker.get_model()
        has_parts = whole_up_to is not None
        why_off = why_off_the_path(find_decoder_layers(model, config)) if has_parts else {}
        is_eager = has_parts and graphs.calls_every_module(config)
        self._layout = EngineLayout(model, config) if is_eager else None
        index = _index_of(worker, self._layout, _kernels_of(worker, why_off), whole_up_to)
        parallel = config.parallel_config
        self.header = Header(_place_of(worker), parallel.pipeline_parallel_size, index)
        self.problem: str | None = None  # Why the recording is incomplete, if it is.
        self._may_shard = parallel.use_sequence_parallel_moe
        self._step: dict[Segment, tuple[Span, Sequence[Span] | None]] = {}
        self._skipping = index.skipping
        self._has_skipped = False  # From the first such layer to the end of the step.
        self._turns: Counter[tuple[object, ...]] = Counter()
        self._encoder_layers: set[str] = set()
        self._real_rows: Tensor | None = None
        self._is_in_step = False
        self._draw_tap: DrawTap | None = None
        self._evidence: deque[Evidence] = deque()
        self._draws: Draws | None = None  # Not handed over yet. The first has no evidence.
        self._config = config
        self._media: deque[bytes] = deque()  # Not handed over yet, as lines of JSON.

        with contextlib.ExitStack() as undo:
            self.spool = undo.enter_context(contextlib.closing(Spool(self.header.place)))
            with undone_by(undo):
                runner.follow_calls(self._in_steps)
                self._requests.rejections.follow(worker, self.guard)
                if returns_tokens(worker):
                    self._tap_sampler(worker)
                begin = self._contained(self._begin_step)
                end = self._contained(self._end_step)
                # Rows of a step that broke off belong to no answer, so nothing reads them.
                follow_steps(worker, contextlib.nullcontext, begin, end, abandon=lambda: None)
            for layer in (layer for layer, why in why_off.items() if why is None):
                capture = capture_for(config)(layer.module, config.model_config.dtype)
                capture.install_until(undo, _KernelRecorder(self, layer.depth))
            if self._layout is not None:
                self._tap_modules(self._layout, undo)
            self._undo = undo.pop_all()

    def _tap_sampler(self, worker: Worker) -> None:
        config = worker.vllm_config
        self._draws = Draws(self.header.place.replica, why_unseen=why_draws_unseen(config))
        if self._draws.why_unseen is not None:
            return

        def keep(draws: StepDraws) -> None:
            self._evidence.extend(draws.evidence(config.model_config.logprobs_mode))

        self._draw_tap = DrawTap(worker, self._requests, self._runner)
        self._draw_tap.follow(self._in_steps, self._contained, keep)
        follow_logits(worker.model_runner, self._in_steps(self._draw_tap.on_logits))

    def take_draws(self) -> bytes | None:
        """Hand over the next evidence on the sampler, as a line of JSON. None if there is none."""
        count = min(len(self._evidence), _DRAWS_AT_ONCE)
        if count:
            evidence = [self._evidence.popleft() for _ in range(count)]
            self._draws = Draws(self.header.place.replica, evidence)
        draws, self._draws = self._draws, None
        return None if draws is None else to_line(draws)

    def take_media(self) -> bytes | None:
        """Hand over the next `RecordedMedia`, as a line of JSON. None if there is none."""
        return self._media.popleft() if self._media else None

    def _tap_modules(self, engine: EngineLayout, undo: contextlib.ExitStack) -> None:
        encoders = [stack for stack in engine.stacks if stack not in engine.decoders]
        self._encoder_layers = {path for stack in encoders for path in engine.layers(stack)}
        for tap in engine.all_taps():
            # Some models, such as Pixtral, call `forward` themselves.
            add_hooks = tap.connect(self, self.guard, ["forward", *tap.platform_methods()])
            add_hooks(undo)
            if tap.role == "part":
                write = functools.partial(self._write, tap.path, is_inner=True)
                tap_kernel(tap.module, write, self.guard, undo)

    def stop(self) -> None:
        """Remove the hooks, and drop whatever is left in the spool."""
        self._undo.close()

    def guard(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """Contain a hook, and run it only in steps with a request whose rows are recorded."""
        return self._contained(lambda *args, **kwargs: self._step and hook(*args, **kwargs))

    def _in_steps(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """Contain a hook, and skip it between steps, where an idle replica runs dummy batches."""
        return self._contained(lambda *args, **kwargs: self._is_in_step and hook(*args, **kwargs))

    def _contained(self, hook: Callable[..., Any]) -> Callable[..., None]:
        """Make the first error in a hook end the recording, and not the engine."""

        def contained(*args: Any, **kwargs: Any) -> None:
            if self.problem is not None:
                return
            try:
                hook(*args, **kwargs)
            except Exception as error:
                self.problem = recording_problem(error)

        return contained

    def _begin_step(self, scheduler_output: Any) -> None:
        self._end_step()
        self._requests.update(scheduler_output)
        self._runner.begin_step(scheduler_output)
        segments = self._requests.segments.values()
        self._is_in_step = bool(segments)
        if self.header.place.stage == self.header.place.rank == 0:  # The others get the same.
            media = scheduled_media(scheduler_output, self._config)
            self._media.extend(msgspec.json.encode(item) + b"\n" for item in media)
        if self._draw_tap is not None:
            self._draw_tap.begin_step(segments)
        if self._whole_up_to is not None:
            recorded = (segment for segment in segments if segment.request.is_recorded)
            self._step = {x: self._spans_of(x, self._whole_up_to) for x in recorded}
            self._note_media(scheduler_output.scheduled_encoder_inputs)

    def _note_media(self, to_encode: Mapping[str, Sequence[int]]) -> None:
        prefills = (x.request for x in self._step if x.phase == "prefill")
        media = {request.id: _media_of(request) for request in prefills if request.placeholders}
        encoded = [
            _media_of(self._requests[name])[index]
            for name, indices in to_encode.items()
            for index in indices
        ]
        self.spool.note_media(media, encoded)

    def _spans_of(self, segment: Segment, whole_up_to: int) -> tuple[Span, Sequence[Span] | None]:
        """Return the segment's true positions, and those to keep if they are not all."""
        request = segment.request
        start = segment.start
        if segment.overshoot is not None:
            fence(self._device)()
            start -= segment.overshoot.tokens()
        span = Span(request.id, start, segment.length)
        if request.prompt_length <= whole_up_to or request.placeholders:
            return span, None
        stop = start + segment.length
        runs = [*_sampled_runs(request.prompt_length), range(request.prompt_length, stop)]
        inside = (range(max(start, run.start), min(stop, run.stop)) for run in runs)
        return span, [Span(request.id, run.start, len(run)) for run in inside if run]

    def _end_step(self) -> None:
        self._runner.end_step()
        self.spool.end_step()
        self._turns.clear()
        self._step = {}
        self._is_in_step = False
        self._has_skipped = False

    def on_input(self, tap: ModuleTap, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_skipped |= tap.path in self._skipping
        inputs = tap.inputs(args, kwargs)
        if inputs and tap.path in self._encoder_layers:
            self._real_rows = _mask_of_rows(inputs["input"], (*args, *kwargs.values()))
        for slot, x in inputs.items():
            self._write(tap.path, slot, x)

    def on_output(self, tap: ModuleTap, kwargs: dict[str, Any], result: Any) -> None:
        for slot, x in tap.outputs(kwargs, result).items():
            self._write(tap.path, slot, x)

    def placed(self) -> Iterator[_Placed]:
        """Yield the requests in the call under way."""
        for segment, (span, sample) in self._step.items():
            placement = self._runner.placement(segment)
            if placement is not None:
                yield _Placed(span, placement.offset, sample)

    def placed_for_kernels(self) -> list[_Placed]:
        """Return the requests whose modules do not show all of their rows."""
        return [x for x in self.placed() if self._layout is None or x.sample is not None]

    def wait_for_copies(self) -> None:
        fence(self._device)()

    def _write(self, path: str, slot: str, x: Tensor, is_inner: bool = False) -> None:
        assert self._layout is not None
        rows = x.detach().to("cpu").reshape(-1, x.shape[-1])
        if self._layout.has_token_rows(path):
            self._write_token_rows(path, slot, rows, is_inner)
        else:
            self._write_encoder_rows(path, slot, rows)

    def _write_encoder_rows(self, path: str, slot: str, rows: Tensor) -> None:
        """Write rows that have no position. They are of all the media that the step encodes."""
        if self._real_rows is not None and len(self._real_rows) == len(rows):
            rows = rows[self._real_rows]
        if self._requests.images:
            self.spool.write([Span(next(iter(self._step)).request.id, 0, 0)], path, slot, rows)

    def _write_token_rows(self, path: str, slot: str, rows: Tensor, is_inner: bool) -> None:
        """Write each request's rows of the call under way, without the runner's padding."""
        if self._has_skipped and any(segment.length > 1 for segment in self._step):
            return  # Only in a step of single tokens are its rows where the runner put them.
        placed = list(self.placed())
        is_shard = bool(placed) and self._is_shard(len(rows))
        if not is_shard and any(each.tokens.stop > len(rows) for each in placed):
            return  # The model has dropped tokens, so no row is known to be any request's.
        first = self.header.place.rank * len(rows) if is_shard else 0
        wanted = [each for each in placed if not is_inner or each.sample is None]
        pieces = [piece for each in wanted for piece in each.kept(rows, first)]
        self.write_spans(path, slot, pieces, is_shard)

    def _is_shard(self, num_rows: int) -> bool:
        """Whether these are only one rank's share of the call's rows.

        With data and expert parallelism, some models split the tokens among the tensor-parallel
        ranks everywhere but in attention.
        """
        if not self._may_shard:
            return False
        total = self._runner.num_rows()
        return num_rows < total and num_rows == math.ceil(total / self.header.index.world_size)

    def write_spans(
        self, path: str, slot: str, pieces: Sequence[tuple[Span, Tensor]], is_shard: bool = False
    ) -> None:
        if pieces:
            spans, rows = map(list, zip(*pieces, strict=True))
            key = (path, slot, *spans)
            slot = layout.in_turn(slot, self._turns[key])
            self.spool.write(spans, path, slot, torch.cat(rows), is_shard)
            self._turns[key] += 1


class _KernelRecorder:
    """Records one attention kernel's Q, K, V and output, also from inside graphs."""

    def __init__(self, recorder: Recorder, depth: int) -> None:
        self.on_inputs = recorder.guard(self._copy_inputs)
        self.on_output = recorder.guard(self._write)
        self._recorder = recorder
        self._name = kernel_module(depth)
        self._copies: list[tuple[_Placed, dict[str, Tensor]]] = []

    def wants_call(self) -> bool:
        return bool(self._recorder.placed_for_kernels())

    def wanted_tokens(self) -> list[slice]:
        return [each.tokens for each in self._recorder.placed_for_kernels()]

    def _copy_inputs(self, call: KernelCall) -> None:
        self._copies = []
        for each in self._recorder.placed_for_kernels():
            if call.holds(each.tokens):
                slot = FLOAT8_QUERY if call.has_float8_query else AttentionTensor.QUERY.value
                copies = {slot: call.copy_query(each.tokens, _ALL_HEADS)}
                if (new := call.copy_new_kv(each.tokens, _ALL_HEADS)) is not None:
                    copies |= {AttentionTensor.KEY.value: new.key}
                    copies |= {AttentionTensor.VALUE.value: new.value}
                self._copies.append((each, copies))

    def _write(self, call: KernelCall) -> None:
        for each, copies in self._copies:
            copies[AttentionTensor.ATTENDED.value] = call.copy_output(each.tokens, _ALL_HEADS)
        self._recorder.wait_for_copies()
        by_slot: dict[str, list[tuple[Span, Tensor]]] = {}
        for each, copies in self._copies:
            for slot, x in copies.items():
                is_history = slot in (AttentionTensor.KEY, AttentionTensor.VALUE)
                rows = x.flatten(1)
                pieces = [(each.span, rows)] if is_history else list(each.kept(rows, each.offset))
                by_slot.setdefault(slot, []).extend(pieces)
        self._copies = []
        for slot, pieces in by_slot.items():
            self._recorder.write_spans(self._name, slot, pieces)


@functools.lru_cache(maxsize=64)
def _sampled_runs(length: int) -> list[range]:
    """The positions to keep of a long prompt, in runs that ascend and do not overlap.

    Kernels, chunks and windows change their ways at powers of two and their multiples, so those
    are straddled. As many again lie anywhere, and the prompt's end has logits.
    """
    stride = 2 ** ((length - 1) // _SAMPLED_STRETCHES).bit_length()
    edges = [*(2**power for power in range(stride.bit_length())), *range(0, length, stride)]
    generator = random.Random(length)
    anywhere = [start + generator.randrange(stride) for start in range(0, length, stride)]
    positions = {edge + step for edge in edges for step in (-1, 0, 1)}
    positions |= {start + step for start in anywhere for step in (0, 1)}
    positions |= set(range(length - 8, length))
    runs: list[range] = []
    for position in sorted(x for x in positions if 0 <= x < length):
        start = runs.pop().start if runs and runs[-1].stop == position else position
        runs.append(range(start, position + 1))
    return runs


def _media_of(request: RequestState) -> list[MediaItem]:
    return [
        MediaItem(
            request.id,
            item.identifier,
            place.modality,
            stop=place.offset + place.length,
            num_tokens=sum(map(len, place.runs())),
        )
        for item, place in zip(request.images, request.placeholders, strict=True)
    ]


def _place_of(worker: Worker) -> Place:
    parallel = worker.vllm_config.parallel_config
    stage, rank = divmod(worker.rank, parallel.tensor_parallel_size)
    # Without experts, each replica is told that its `data_parallel_rank` is 0.
    return Place(parallel.data_parallel_index, stage % parallel.pipeline_parallel_size, rank)


def _index_of(
    worker: Worker, engine: EngineLayout | None, kernels: Kernels, whole_up_to: int | None
) -> RecordingIndex:
    index = RecordingIndex(
        rank=_place_of(worker).rank,
        decoder="",
        stacks={},
        world_size=worker.vllm_config.parallel_config.tensor_parallel_size,
        is_eager=engine is not None,
        kernels=kernels,
        whole_up_to=whole_up_to,
    )
    if engine is not None:
        index.decoder = engine.decoder
        index.stacks = {stack: len(engine.layers(stack)) for stack in engine.stacks}
        index.norms = {path for path, x in worker.get_model().named_modules() if layout.is_norm(x)}
        index.skipping = engine.layers_that_skip_tokens()
    return index


def _kernels_of(worker: Worker, why_off: dict[FoundLayer, str | None]) -> Kernels:
    config = worker.vllm_config
    layers = {layer.depth: layer.module for layer, why in why_off.items() if why is None}
    return Kernels(
        scales={depth: built_options(x, config.model_config).scale for depth, x in layers.items()},
        head_sizes={depth: (x.head_size, x.head_size_v) for depth, x in layers.items()},
        kv_copies=kv_head_copies(config),
        why_incomplete=next(filter(None, why_off.values()), None),
        why_unseen=_why_unseen(worker) if graphs.hides_attention(config) else None,
    )


def _why_unseen(worker: Worker) -> str:
    room = room_in_graphs(worker)
    if room:
        return f"a graph keeps at most {room:,} tokens of a call"
    return graphs.why_not_in_graphs(worker.vllm_config, keeps_all=False) or (
        "graphs hide them, unless vllm_toy.enable(capture=True) comes before LLM(...)"
    )


def _mask_of_rows(hidden: Tensor, arguments: Iterable[object]) -> Tensor | None:
    """The mask of real rows, `[rows]`, if the layer's arguments hold one.

    An encoder that pads its inputs, as our towers do on an HPU, gives one to its layers.
    """
    for argument in arguments:
        x = getattr(argument, "is_real", argument)  # Windows carry theirs.
        if isinstance(x, Tensor) and x.dtype == torch.bool and x.numel() == hidden.shape[-2]:
            return x.flatten().cpu()
    return None
