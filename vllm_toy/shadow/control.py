"""What the operator, and single requests, ask of a running worker."""

import collections
import time
import weakref
from pathlib import Path

from vllm_toy.errors import InputError
from vllm_toy.integration.requests import Requests, RequestState
from vllm_toy.log import logger
from vllm_toy.settings import Budget, Settings
from vllm_toy.text import printable
from vllm_toy.trace.control import Control, read_control
from vllm_toy.trace.schema import Ask, Status

_RATE_SECONDS = 60.0


class Controls:
    """The settings in force, which the operator can change through the trace's control file.

    `poll` runs on the status thread. A step reads what is in force as it begins.
    """

    def __init__(self, settings: Settings, status: Status, started: float) -> None:
        assert settings.shadow is not None
        self._root = Path(settings.shadow)
        self._settings = settings
        self._status = status
        self._control = Control(time=started)
        self._complaint = ""

    def pauses(self) -> bool:
        return self._control.paused

    @property
    def budget(self) -> Budget:
        budget = self._control.budget
        return self._settings.shadow_budget if budget is None else budget

    @property
    def requests(self) -> int:
        requests = self._control.requests
        return self._settings.shadow_requests if requests is None else requests

    def poll(self) -> None:
        if self._settings.shadow_parity:  # Every machine must keep the same rows.
            return
        try:
            control = read_control(self._root)
        except InputError as error:
            if str(error) != self._complaint:
                logger.warning("Shadow mode keeps its settings: %s", printable(str(error)))
            self._complaint = str(error)
            return
        if control is None or control.time <= self._control.time:
            return
        self._control = control
        self._status.paused = int(control.paused)
        self._status.control = control.time
        logger.info(
            "Shadow mode is now %s, with a budget of %s and %d requests a minute.",
            "paused" if control.paused else "running",
            self.budget,
            self.requests,
        )


class CheckRequests:
    """Admits requests that ask to be checked in full, up to the allowed rate.

    `status` is None on all ranks but one, so that each request is counted once.
    """

    def __init__(self, controls: Controls, status: Status | None) -> None:
        self._controls = controls
        self._status = status
        self._accepted_at: collections.deque[float] = collections.deque()
        self._accepted: weakref.WeakSet[RequestState] = weakref.WeakSet()

    def __contains__(self, request: RequestState) -> bool:
        return request.asks_for_check and request in self._accepted

    def admit(self, requests: Requests) -> dict[RequestState, Ask]:
        """Answer the step's new requests. Return those that were refused, and why."""
        refused: dict[RequestState, Ask] = {}
        for name in requests.ended:  # A new request counts as ended, since its id may be in use.
            segment = requests.segments.get(name)
            if segment is None or not segment.request.asks_for_check:
                continue
            answer = self._answer()
            if answer == Ask.ACCEPTED:
                self._accepted.add(segment.request)
            else:
                refused[segment.request] = answer
            if self._status is not None:
                self._status.asked[answer.value] = self._status.asked.get(answer, 0) + 1
        return refused

    def _answer(self) -> Ask:
        now = time.monotonic()
        while self._accepted_at and now - self._accepted_at[0] >= _RATE_SECONDS:
            self._accepted_at.popleft()
        if not self._controls.requests:
            return Ask.NOT_ALLOWED
        if self._controls.pauses():
            return Ask.PAUSED
        if len(self._accepted_at) >= self._controls.requests:
            return Ask.OVER_RATE
        self._accepted_at.append(now)
        return Ask.ACCEPTED
