"""Sends requests and calls to an engine, and notices if it dies or stalls.

vLLM's own clients wait for ever in both cases.
"""

import abc
import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from vllm_toy.errors import EngineLost, RequestRefused
from vllm_toy.integration.patching import require
from vllm_toy.integration.rendering import chat_options_of, render, with_engine_options
from vllm_toy.reference.text import TextOptions

RequestOutput = Any  # vLLM's.

_POLL_SECONDS = 0.002
_RESETS = 20
_SECONDS_BETWEEN_RESETS = 0.1


class Frontend(abc.ABC):
    """Drives an engine. Every `seconds` is how long it may be silent before `EngineLost`."""

    def __init__(self, engine: Any, chat_options: TextOptions) -> None:
        self._engine = engine
        self.config = engine.vllm_config
        processor = engine.renderer.mm_processor
        self.media_info = None if processor is None else processor.info
        self.text_options = with_engine_options(chat_options, self.config.model_config)

    @property
    def num_replicas(self) -> int:
        """How many data-parallel ranks a request can be sent to."""
        return 1

    def has_unfinished_requests(self) -> bool:
        return self._engine.output_processor.has_unfinished_requests()

    def render(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Make a prompt for `add` of an OpenAI request body, as vLLM's server would."""
        assert self.text_options is not None
        with _as_refused():
            return render(self._engine, self.text_options, body)

    def add_chat(self, messages: list[dict[str, Any]], params: Any) -> str:
        """As `add`, through `LLM.chat`. Only an engine whose `text_options` say so has that."""
        raise NotImplementedError

    @abc.abstractmethod
    def call(self, method: str, *args: object, seconds: float) -> list[Any]:
        """Call a method of every worker, in every replica. They always answer in one order."""

    @abc.abstractmethod
    def add(self, prompt: dict[str, object], params: Any, replica: int) -> str:
        """Add a request, and return the id that its output will have, perhaps with a suffix."""

    @abc.abstractmethod
    def step(self, seconds: float) -> list[RequestOutput]:
        """Wait for the next tokens, and return the outputs that came. Some may be unfinished."""

    @abc.abstractmethod
    def abort(self, request_ids: Sequence[str]) -> None: ...

    @contextlib.contextmanager
    def paused(self, seconds: float) -> Iterator[None]:
        """Keep the scheduler from starting a step, so that all it is told arrives at once."""
        self._control("sleep", 0, "keep", seconds=seconds)
        try:
            yield
        except EngineLost:
            raise
        except BaseException:
            self._control("wake_up", ["scheduling"], seconds=seconds)
            raise
        self._control("wake_up", ["scheduling"], seconds=seconds)

    def preempt_all(self, seconds: float) -> bool:
        """Preempt every running request. Return whether that also emptied the prefix cache."""
        try:
            self._control("reset_prefix_cache", True, seconds=seconds)
        except EngineLost as error:
            if "Failed to reset KV cache" not in str(error.__cause__):
                raise
            return False
        return True

    def empty_prefix_cache(self, seconds: float) -> bool:
        """Empty an idle engine's own cache. Its last step or a connector may still hold blocks."""
        for _ in range(_RESETS):
            if self.preempt_all(seconds):
                return True
            self._let_it_settle()
        return False

    def _let_it_settle(self) -> None:
        time.sleep(_SECONDS_BETWEEN_RESETS)

    @abc.abstractmethod
    def _control(self, method: str, *args: object, seconds: float) -> None:
        """Call a method of the engine's core, in every replica."""

    def _wait(
        self,
        is_ready: Callable[[], bool],
        seconds: float,
        sleep: Callable[[float], object],
        start: float | None = None,
    ) -> None:
        deadline = (start or time.monotonic()) + seconds
        while not is_ready():
            if self._engine.engine_core.resources.engine_dead:
                raise EngineLost("the engine died")
            if time.monotonic() > deadline:
                raise EngineLost.after(seconds)
            sleep(_POLL_SECONDS)


class OfflineFrontend(Frontend):
    """Drives a `vllm.LLM`. An engine in this very process cannot be interrupted if it stalls."""

    def __init__(self, llm: Any, chat_options: TextOptions | None = None) -> None:
        options = chat_options or chat_options_of(llm)
        super().__init__(llm.llm_engine, replace(options, is_offline=True))
        self._llm = llm
        # None if the engine runs in this process.
        self._outputs = getattr(self._engine.engine_core, "outputs_queue", None)

    def call(self, method: str, *args: object, seconds: float) -> list[Any]:
        return self._within(seconds, lambda: self._llm.collective_rpc(method, args=args))

    def _control(self, method: str, *args: object, seconds: float) -> None:
        with _as_lost() if self._outputs is None else contextlib.nullcontext():
            self._within(seconds, lambda: getattr(self._engine.engine_core, method)(*args))

    def _let_it_settle(self) -> None:
        if self._outputs is None:  # Such an engine steps only when it is told to.
            with _as_lost():
                self._engine.step()
        super()._let_it_settle()

    def _within(self, seconds: float, call: Callable[[], Any]) -> Any:
        if self._outputs is None:
            return call()
        result: futures.Future[Any] = futures.Future()

        def ask() -> None:
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        self._wait(result.done, seconds, lambda timeout: futures.wait([result], timeout))
        with _as_lost():
            return result.result()

    def add(self, prompt: dict[str, object], params: Any, replica: int) -> str:
        with _as_refused():
            if "type" in prompt:  # It is rendered, which `enqueue` would do again.
                return self._engine.add_request(
                    str(next(self._llm.request_counter)), prompt, params
                )
            [request_id] = self._llm.enqueue([prompt], params, use_tqdm=False)
        return request_id

    def add_chat(self, messages: list[dict[str, Any]], params: Any) -> str:
        options = self.text_options
        assert options is not None
        with _as_refused():
            [request_id] = self._llm.enqueue_chat(
                messages,
                params,
                use_tqdm=False,
                chat_template=options.chat_template,
                chat_template_content_format=options.chat_template_content_format,
                chat_template_kwargs=dict(options.default_chat_template_kwargs),
            )
        return request_id

    def step(self, seconds: float) -> list[RequestOutput]:
        # An engine also steps, and sends statistics, while it schedules nothing.
        start = time.monotonic()
        num_tokens = self._num_generated()
        while True:
            if self._outputs is not None:
                self._wait(self._outputs.qsize, seconds, time.sleep, start)
            with _as_lost():
                outputs = self._engine.step()
            if outputs or self._num_generated() != num_tokens:
                return outputs
            if time.monotonic() - start > seconds:
                raise EngineLost.after(seconds)

    def _num_generated(self) -> int:
        states = self._engine.output_processor.request_states.values()
        return sum(state.detokenizer.num_output_tokens() for state in states)

    def abort(self, request_ids: Sequence[str]) -> None:
        with _as_lost():
            self._engine.abort_request(list(request_ids), internal=True)


class DataParallelFrontend(Frontend):
    """Starts vLLM's `AsyncLLM`, since `LLM` refuses to drive several data-parallel ranks."""

    def __init__(self, engine_args: Any, chat_options: TextOptions) -> None:
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        async def start() -> Any:
            return AsyncLLM.from_engine_args(engine_args, usage_context=UsageContext.LLM_CLASS)

        self._loop = asyncio.new_event_loop()
        super().__init__(self._loop.run_until_complete(start()), chat_options)
        require(self._engine.engine_core, "_call_utility_async", "core_engines")
        self._numbers = itertools.count()
        self._streams: dict[str, Any] = {}  # vLLM's `RequestOutputCollector`s, by request id.

    @property
    def num_replicas(self) -> int:
        return self.config.parallel_config.data_parallel_size

    def call(self, method: str, *args: object, seconds: float) -> list[Any]:
        return self._within(seconds, self._call_replicas(method, args))

    def _control(self, method: str, *args: object, seconds: float) -> None:
        self._within(seconds, getattr(self._engine.engine_core, f"{method}_async")(*args))

    def _within(self, seconds: float, call: Coroutine[Any, Any, Any]) -> Any:
        task = self._loop.create_task(call)
        self._wait(task.done, seconds, lambda x: self._run(asyncio.wait([task], timeout=x)))
        with _as_lost():
            return task.result()

    async def _call_replicas(self, method: str, args: tuple[object, ...]) -> list[Any]:
        """As `AsyncLLM.collective_rpc`, which keeps only the first replica's answers."""
        core = self._engine.engine_core
        ask = functools.partial(
            core._call_utility_async, "collective_rpc", method, None, args, None
        )
        by_replica = await asyncio.gather(*(ask(engine=engine) for engine in core.core_engines))
        return [answer for answers in by_replica for answer in answers]

    def add(self, prompt: dict[str, object], params: Any, replica: int) -> str:
        request_id = str(next(self._numbers))
        with _as_refused():
            self._streams[request_id] = self._run(
                self._engine.add_request(request_id, prompt, params, data_parallel_rank=replica)
            )
        return request_id

    def step(self, seconds: float) -> list[RequestOutput]:
        streams = self._streams
        self._wait(lambda: any(x.ready.is_set() for x in streams.values()), seconds, self._run_for)
        with _as_lost():
            outputs = list(filter(None, (stream.get_nowait() for stream in streams.values())))
        for output in outputs:
            if output.finished:
                del streams[output.request_id]
        return outputs

    def abort(self, request_ids: Sequence[str]) -> None:
        with _as_lost():
            self._run(self._engine.abort(request_ids))
        for request_id in request_ids:
            self._streams.pop(request_id, None)

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self._loop.run_until_complete(coroutine)

    def _run_for(self, seconds: float) -> None:
        self._run(asyncio.sleep(seconds))


def _is_death(error: Exception) -> bool:
    from vllm.v1.engine.exceptions import EngineDeadError

    return isinstance(error, EngineDeadError)


def _in_a_line(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's code raises anything.
        why = "the engine died" if _is_death(error) else f"the engine raised {_in_a_line(error)}"
        raise EngineLost(why) from error


@contextlib.contextmanager
def _as_refused() -> Iterator[None]:
    try:
        yield
    except RequestRefused:
        raise
    except Exception as error:  # Each processor has its own errors.
        if _is_death(error):
            raise EngineLost("the engine died") from error
        raise RequestRefused(f"vLLM refused it with {_in_a_line(error)}") from error
