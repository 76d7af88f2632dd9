"""Methods that tests add to vLLM's workers, and call through `collective_rpc`."""

import contextlib
import functools
import gc
import threading
import time
from collections import Counter
from unittest import mock

from tests.support import faults, gaudi
from vllm_toy.ops import cpu


class Stopwatch:
    def __init__(self):
        self._left_out = 0.0
        self._stopped_at = None

    def monotonic(self):
        return (self._stopped_at or time.monotonic()) - self._left_out

    def stop(self):
        self._stopped_at = time.monotonic()

    def go_on(self):
        self._left_out += time.monotonic() - self._stopped_at
        self._stopped_at = None


class Probe:
    def init_worker_extension(self):
        self.op_calls, self.planted = Counter(), contextlib.ExitStack()
        for name in ("rotate", "attend"):
            setattr(cpu, name, functools.partial(self._count_op, name, getattr(cpu, name)))

    def _count_op(self, name, op, *args):
        self.op_calls[name] += 1
        return op(*args)

    def vision_op_calls(self):
        return dict(self.op_calls)

    def plant(self, fault, module, rank="all"):
        if rank in ("all", str(self.rank)):
            self.planted.enter_context(
                getattr(faults, fault)(self.get_model().get_submodule(module))
            )

    def break_the_checker(self):
        self.planted.enter_context(
            mock.patch("vllm_toy.oracle.op.Case.judge", side_effect=ZeroDivisionError("planted"))
        )

    def break_the_taps(self):
        self.planted.enter_context(
            mock.patch(
                "vllm_toy.integration.capture.in_python.to_host", side_effect=MemoryError("planted")
            )
        )

    def write_counters_only_when_flushed(self):
        self.planted.enter_context(mock.patch("vllm_toy.shadow.checker._STATUS_SECONDS", 10**9))

    def stop_the_budgets_clock(self):
        from vllm_toy.shadow import budget

        if budget.time is time:
            budget.time = Stopwatch()
        budget.time.stop()

    def restart_the_budgets_clock(self):
        from vllm_toy.shadow import budget

        budget.time.go_on()

    def forgive_the_budgets_debts(self, phase):
        """Forget what the start cost, and owe `phase` of the last pass over the whole model."""
        session = self.vllm_toy_session
        sender = session.model_check.sender
        while not (sender.is_free or sender.has_ended):
            time.sleep(0.05)
        credit = session._context.budget._credit
        credit.update(prefill=0.0, vision=0.0, model=-float(phase) * sender._last_cost)

    def wait_for_checks(self):
        """Unlike a flush, it leaves the counters unwritten."""
        self.vllm_toy_session.checker._drain(None)

    def use_the_hpu_back_end(self):
        from vllm_toy.models.layers import PixtralBlock

        self.hpu_calls = self.planted.enter_context(gaudi.standin()).calls
        self.planted.enter_context(
            mock.patch.object(PixtralBlock, "forward", gaudi.guard()(PixtralBlock.forward))
        )

    def hpu_call_count(self):
        return len(self.hpu_calls)

    def unplant(self):
        self.planted.close()

    def shadow_traces(self):
        """Whatever shadow mode has left on the model or in the process."""
        modules = dict(self.get_model().named_modules())
        hooked = [name for name, m in modules.items() if m._forward_hooks or m._forward_pre_hooks]
        wrapped = [
            name for name, m in modules.items() if hasattr(m, "impl") and "forward" in vars(m.impl)
        ]
        return [*hooked, *wrapped, *(t.name for t in threading.enumerate() if "vllm_toy" in t.name)]

    def shadow_holdings(self):
        from vllm_toy.shadow.decoder.history import KVHistory

        self.vllm_toy_flush()
        gc.collect()
        histories = [x for x in gc.get_objects() if type(x) is KVHistory]
        return {"requests": len(self.vllm_toy_session.requests), "histories": len(histories)}
