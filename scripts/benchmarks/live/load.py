"""An engine in this process, which always has 32 requests to serve."""

import contextlib
import itertools
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from tests.support.checkpoints import SMOLLM
from tests.support.engines import offline
from tests.support.inputs import PROMPTS

REQUESTS = 32


class Load:
    def __init__(self, llm: Any, trace: str) -> None:
        self.trace = trace
        self.worker = llm.collective_rpc(lambda worker: worker)[0]
        self.session = self.worker.vllm_toy_session
        self.status = self.session.checker.status
        self.tokens = 0
        self.chance = random.Random(0)
        self._engine = llm.llm_engine
        self._numbers = itertools.count()

    def _add_request(self) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        number = next(self._numbers)
        params = SamplingParams(
            max_tokens=self.chance.randint(32, 96),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(str(number), f"{number}. {self.chance.choice(PROMPTS)}", params)

    def step(self) -> None:
        while self._engine.get_num_unfinished_requests() < REQUESTS:
            self._add_request()
        self.tokens += sum(len(x.outputs[0].token_ids) for x in self._engine.step())

    def serve_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.step()

    def tokens_until(self, condition: Callable[[], bool], limit: int) -> int | None:
        start = self.tokens
        while not condition():
            if self.tokens - start > limit:
                return None
            self.step()
        return self.tokens - start


@contextlib.contextmanager
def saturated(budget: float, is_compiled: bool, dtype: str) -> Iterator[Load]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as trace:
        toy = {"replace": False, "shadow": trace, "shadow_budget": budget}
        options = {
            "dtype": dtype,
            "max_num_seqs": REQUESTS,
            "max_model_len": 256,
            "enable_prefix_caching": False,
            "compilation_config": {"mode": 3 if is_compiled else 0},
        }
        with offline(SMOLLM, toy, **options) as llm:
            yield Load(llm, trace)
