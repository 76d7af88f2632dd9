"""The time that shadow mode may spend, kept in one account per activity."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from vllm_toy.settings import Budget

# "overhead" is what runs whether or not anything is checked, such as following the scheduler.
Account = Literal[
    "vision", "prefill", "decode", "history", "sweep", "model", "sampler", "spare", "overhead"
]

# With one account, frequent decode steps would leave nothing for a rare prefill or image.
_SHARES: dict[Account, float] = {
    "sweep": 0.325,
    "model": 0.31,
    "decode": 0.11,
    "prefill": 0.09,
    "vision": 0.11,
    "sampler": 0.1,
    "history": 0.05,
    "spare": 0.005,  # Copies tokens for the reference to judge when the server is idle.
}
# An account saves up no more than it earns in this much serving time.
_SAVING_SECONDS = 10.0
_SPARE_SECONDS = 3.0  # Of idle time that counts, at the whole budget's rate.
# A longer gap between steps is idle time.
_GAP_SECONDS = 0.1
_IDLE_SECONDS = 0.3
# The overhead is paid first, from at most this much of the earnings. Checks must never stop.
_MOST_FOR_OVERHEAD = 0.5
# If the model has every core, a thread of ours takes one and the GIL, and the model waits for both.
_THREAD_CONTENTION = 2.5


class TimeBudget:
    """Earns a share of serving time, and splits it between the accounts in use.

    If the model `has_every_core`, work in another thread costs more than its CPU time.
    """

    def __init__(
        self,
        share: Budget,
        accounts: Collection[Account] = tuple(_SHARES),
        has_every_core: bool = False,
    ) -> None:
        self.spent: defaultdict[Account, float] = defaultdict(float)  # Since the start.
        self._accounts = accounts
        self._thread_weight = _THREAD_CONTENTION if has_every_core else 1.0
        self._lock = threading.Lock()
        self._typical_check = dict.fromkeys(_SHARES, 0.005)
        self._last_served = time.monotonic()  # Infinite during a step.
        self._began = self._last_served
        self.set_share(share)

    def set_share(self, share: Budget) -> None:
        """Start over with this share. Savings and debts do not carry over."""
        total = 1.0 if share == "all" else share
        weight = total / sum(_SHARES[name] for name in self._accounts)
        with self._lock:
            self.share = share
            self.unlimited = share == "all"
            self.total = total
            self._rates = {x: weight * _SHARES[x] * (x in self._accounts) for x in _SHARES}
            self._limits = {name: rate * _SAVING_SECONDS for name, rate in self._rates.items()}
            self._limits["spare"] = total * _SPARE_SECONDS
            self._credit: dict[Account, float] = {**self._limits, "overhead": 0.0}
            # A short job is over before that is repaid, and has its tokens judged afterwards.
            self._credit["model"] *= -0.5

    def begin_serving(self) -> None:
        now = time.monotonic()
        pause = max(0.0, now - self._last_served)
        self._began = now - min(pause, _GAP_SECONDS)
        self._last_served = math.inf
        if pause > _IDLE_SECONDS:
            with self._lock:
                earned = self._credit["spare"] + self.total * pause
                self._credit["spare"] = min(earned, self._limits["spare"])

    def end_serving(self) -> None:
        self._last_served = time.monotonic()
        self.earn(self._last_served - self._began)

    def idle_seconds(self) -> float:
        """How long the server has had nothing to do. Work in that time costs it nothing."""
        idle = time.monotonic() - self._last_served
        return idle if idle > _IDLE_SECONDS else 0.0

    def earn(self, serving_seconds: float) -> None:
        with self._lock:
            owed = min(-self._credit["overhead"], self.total * _SAVING_SECONDS)
            repaid = min(owed, _MOST_FOR_OVERHEAD * self.total * serving_seconds)
            self._credit["overhead"] = repaid - owed
            seconds_left = serving_seconds - repaid / self.total
            for name, rate in self._rates.items():
                earned = self._credit[name] + rate * seconds_left
                self._credit[name] = min(earned, self._limits[name])

    def spend(self, account: Account, seconds: float) -> None:
        with self._lock:
            self._credit[account] -= seconds
            self.spent[account] += seconds

    def charge(self, account: Account, in_thread: float, in_process: float = 0.0) -> float:
        """Pay for CPU seconds that were used beside the model, and return their price.

        Nothing is paid if the server was idle meanwhile.
        """
        price = self._thread_weight * in_thread + in_process
        if self.idle_seconds() <= in_thread + in_process:
            self.spend(account, price)
        return price

    def allows(self, account: Account) -> bool:
        return self.unlimited or self._credit[account] > 0

    def is_overdrawn(self, account: Account, grace: float = 0.0) -> bool:
        return not self.unlimited and self._credit[account] < -self._limits[account] - grace

    def affordable_checks(self, account: Account) -> int:
        credit = max(0, self._credit[account])
        return math.ceil(credit / self._typical_check[account])

    def reserve(self, account: Account) -> float:
        """Pay for a check in advance, since its real cost is known only once it has run."""
        estimate = self._typical_check[account]
        self.spend(account, estimate)
        return estimate

    def settle(self, account: Account, estimate: float, seconds: float) -> None:
        """Replace a reserved estimate by the price of the check's CPU `seconds`."""
        price = self.charge(account, seconds)
        self.spend(account, -estimate)
        self._typical_check[account] += (price - self._typical_check[account]) / 8
