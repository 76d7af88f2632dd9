"""The time that shadow mode may spend, kept in one account per activity."""

import math
import threading
from typing import Literal

from vllm_toy.settings import Budget

Account = Literal["vision", "prefill", "decode", "history"]

# With one account, frequent decode steps would leave nothing for a rare prefill or image.
_SHARES: dict[Account, float] = {"vision": 0.25, "prefill": 0.25, "decode": 0.35, "history": 0.15}
# An account saves up no more than it earns in this much serving time.
_SAVING_SECONDS = 10.0


class TimeBudget:
    def __init__(self, share: Budget) -> None:
        self.unlimited = share == "all"
        total = 1.0 if share == "all" else share
        self._rates = {name: part * total for name, part in _SHARES.items()}
        self._credit = {name: rate * _SAVING_SECONDS for name, rate in self._rates.items()}
        self._typical_check = dict.fromkeys(_SHARES, 0.005)
        self._lock = threading.Lock()

    def earn(self, serving_seconds: float) -> None:
        with self._lock:
            for name, rate in self._rates.items():
                earned = self._credit[name] + rate * serving_seconds
                self._credit[name] = min(earned, rate * _SAVING_SECONDS)

    def spend(self, account: Account, seconds: float) -> None:
        with self._lock:
            self._credit[account] -= seconds

    def allows(self, account: Account) -> bool:
        return self.unlimited or self._credit[account] > 0

    def is_overdrawn(self, account: Account) -> bool:
        limit = self._rates[account] * _SAVING_SECONDS
        return not self.unlimited and self._credit[account] < -limit

    def affordable_checks(self, account: Account) -> int:
        credit = max(0, self._credit[account])
        return math.ceil(credit / self._typical_check[account])

    def reserve(self, account: Account) -> float:
        """Pay for a check in advance, since its real cost is known only once it has run."""
        estimate = self._typical_check[account]
        self.spend(account, estimate)
        return estimate

    def settle(self, account: Account, estimate: float, seconds: float) -> None:
        self.spend(account, seconds - estimate)
        self._typical_check[account] += (seconds - self._typical_check[account]) / 8
