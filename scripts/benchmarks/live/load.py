"""An engine in this process, which always has 32 requests to serve."""

import contextlib
import itertools
import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tests.support.checkpoints import DISTILGPT2, SMOLLM
from tests.support.engines import offline
from tests.support.inputs import PROMPTS

REQUESTS = 32


class Model(NamedTuple):
    name: str
    layers: str  # The path of its list of layers.
    temperature: float


# When it is greedy, distilgpt2 writes little but line breaks, which is the hard case.
MODELS = {
    "SmolLM2": Model(SMOLLM, "model.layers", temperature=1),
    "distilgpt2": Model(DISTILGPT2, "transformer.h", temperature=0),
}


class Wait(NamedTuple):
    """How long something took. Both are infinite if it did not happen."""

    tokens: float
    seconds: float


class Load:
    def __init__(self, llm: Any, model: Model, trace: str) -> None:
        self.model = model
        self.trace = trace
        self.worker = llm.collective_rpc(lambda worker: worker)[0]
        self.session = self.worker.vllm_toy_session
        self.layers = self.worker.get_model().get_submodule(model.layers)
        self.budget = self.session._context.budget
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
            temperature=self.model.temperature,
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

    def serve_until(self, condition: Callable[[], bool], limit: float = math.inf) -> Wait:
        """Serve until `condition` holds, or for `limit` tokens."""
        start = self.tokens
        began = time.monotonic()
        while not condition():
            if self.tokens - start > limit:
                return Wait(math.inf, math.inf)
            self.step()
        return Wait(self.tokens - start, time.monotonic() - began)

    def serve_through_a_pass(self) -> None:
        """Serve until the reference has made another pass, and the budget has paid for it."""
        judged = self.status.part_tokens
        sender = self.session.model_check.sender
        self.serve_until(lambda: self.status.part_tokens > judged and sender.is_free)


@contextlib.contextmanager
def saturated(model: Model, budget: float, is_compiled: bool, dtype: str) -> Iterator[Load]:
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
        with offline(model.name, toy, **options) as llm:
            yield Load(llm, model, trace)
