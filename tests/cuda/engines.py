"""Servers in shadow mode on the CUDA bed, and what a stretch of their work leaves behind."""

import contextlib
import itertools
import subprocess
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.support.engines import ROOT, serve
from tests.support.inputs import random_tokens
from tests.support.traces import new_records

LAUNCHER = ROOT / "scripts" / "cuda_bed.sh"
PROBE = "tests.cuda.probe.Probe"
TRITON = "TRITON_ATTN"
FLEX = "FLEX_ATTENTION"

BLOCK_SIZE = 16
STEP_TOKENS = 32


@dataclass(frozen=True)
class Setup:
    family: str
    backend: str
    dtype: str
    cache_dtype: str = "auto"
    # Few enough that three short requests on a model with two kinds of layer cannot all finish.
    blocks: int = 16
    flags: tuple[str, ...] = ()  # These come last, and so override the others.
    graphs: bool = False  # vLLM's default ones, or those that `flags` ask for.
    budget: object = "all"  # None turns shadow mode off.

    def __str__(self):
        return "-".join([self.family, self.backend, self.dtype, self.cache_dtype, *self.flags])


TRITON_BFLOAT16 = Setup("gemma2", TRITON, "bfloat16")
TRITON_FLOAT32 = Setup("gemma2", TRITON, "float32")
TRITON_FLOAT8 = Setup("gemma2", TRITON, "bfloat16", cache_dtype="fp8")
FLEX_BFLOAT16 = Setup("uncapped", FLEX, "bfloat16")
FLEX_FLOAT32 = Setup("uncapped", FLEX, "float32")


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def on_the_bed(*command, **options):
    """Run a command to its end. `options` are those of `subprocess.run`."""
    return subprocess.run(
        [LAUNCHER, *command], capture_output=True, text=True, timeout=400, check=False, **options
    )


@dataclass(frozen=True)
class Piece:
    """The tokens of one request that the scheduler put into one step."""

    step: int
    request: str
    start: int
    length: int
    overlapped: bool  # The step began before the output of an earlier one had been read.


@dataclass
class Run:
    records: list = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    preempted: list[str] = field(default_factory=list)
    choices: list = field(default_factory=list)
    errors: int = 0  # Inside shadow mode.
    skipped: Counter = field(default_factory=Counter)  # Planned checks, by reason.

    @property
    def attention(self):
        return [record for record in self.records if record.stage == "attention"]

    def scheduled_tokens(self):
        """By request."""
        tokens = Counter()
        for piece in self.pieces:
            tokens[piece.request] += piece.length
        return tokens

    def checked_rows(self, layer):
        """By request, the pairs of a token and a head that attention checks have covered."""
        rows = Counter()
        for record in self.attention:
            if record.layer == layer:
                rows[record.request] += record.finding.rows
        return rows


class Engine:
    def __init__(self, server, model, setup, trace):
        self.server = server
        self.model = model
        self.setup = setup
        self.trace = trace
        self._seeds = itertools.count()

    def call(self, method, *args):
        """Call a method of the worker or of its probe. Arguments must be strings."""
        (result,) = self.server.rpc(method, *args)
        return result

    def prompt(self, length):
        """Tokens that no earlier request has left in the prefix cache."""
        return random_tokens(length, next(self._seeds))

    def generate(self, prompts, tokens):
        """The choices of one greedy request for all of `prompts`, with ids and logprobs."""
        answer = self.server.complete(
            prompts,
            max_tokens=tokens,
            ignore_eos=True,
            logprobs=5,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
        return answer["choices"]

    @contextlib.contextmanager
    def watch(self):
        """Afterwards the `Run` holds what happened meanwhile."""
        run = Run()
        self.call("take_schedule")
        before = self.call("vllm_toy_status")
        with new_records(self.trace) as run.records:
            yield run
            self.call("vllm_toy_flush")
        schedule = self.call("take_schedule")
        run.pieces = [Piece(**piece) for piece in schedule["pieces"]]
        run.preempted = schedule["preempted"]
        after = self.call("vllm_toy_status")
        run.errors = after["errors"] - before["errors"]
        run.skipped = Counter(after["skipped"]) - Counter(before["skipped"])

    @contextlib.contextmanager
    def planted(self, fault, module):
        """`fault` names a function in `faults.py`, or in another module as "module:function"."""
        self.call("plant", fault, module)
        try:
            yield
        finally:
            self.call("unplant")


@contextlib.contextmanager
def start(model, setup, folder, probe=PROBE, **variables):
    trace = folder / "trace"
    options = {
        "--attention-backend": setup.backend,
        "--dtype": setup.dtype,
        "--kv-cache-dtype": setup.cache_dtype,
        "--block-size": BLOCK_SIZE,
        "--num-gpu-blocks-override": setup.blocks,
        "--max-model-len": 96,
        "--max-num-batched-tokens": STEP_TOKENS,
        "--max-num-seqs": 3,
    }
    if setup.budget is not None:
        options |= {"--toy-shadow": trace, "--toy-shadow-budget": setup.budget}
    mode = [] if setup.graphs else ["--enforce-eager"]
    flags = [*mode, *itertools.chain(*options.items()), *setup.flags]
    log = folder / "server.log"
    with serve(model, log, *flags, launcher=LAUNCHER, probe=probe, **variables) as server:
        yield Engine(server, model, setup, trace)
