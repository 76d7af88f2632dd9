"""The tap around the sampler, with a scripted scheduler and runner."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_toy.integration.draws import DrawTap
from vllm_toy.integration.requests import Requests, RequestState, Segment
from vllm_toy.integration.runners import PackedRunner
from vllm_toy.oracle.sampler.records import Phase, SamplerSettings

VOCABULARY = 32
PROMPT = [1, 2, 3]


class LateOutput:
    def __init__(self, result):
        self._result = result

    def get_output(self):
        return self._result


class Engine:
    """Its requests are greedy, and all logits are equal. So a mask alone decides each token."""

    def __init__(self, names):
        self.evidence = []
        self.requests = Requests(parity=False)
        greedy = SamplerSettings(temperature=0)
        self.states = {x: RequestState(x, 3, [], [], sampling=greedy, prompt=PROMPT) for x in names}
        self._model_runner = SimpleNamespace(sample_tokens=lambda grammar_output: self._output)
        config = SimpleNamespace(model_config=None, speculative_config=None)
        worker = SimpleNamespace(
            vllm_config=config,
            model_runner=self._model_runner,
            get_model=lambda: torch.nn.Linear(1, 1),
        )
        with mock.patch("vllm_toy.integration.runners.cache_groups"):
            self._runner = PackedRunner(self._model_runner, self.requests)
        self._tap = DrawTap(worker, self.requests, self._runner)
        self._tap.follow(lambda x: x, lambda x: x, lambda x: self.evidence.extend(x.evidence()))

    def step(self, start, tokens, drafts=None, grammar=None, extra_rows=0):
        """Run one step in which each request gets its `tokens`, and return the output unread."""
        drafts = drafts or dict.fromkeys(tokens, 0)
        segments = {x: Segment(self.states[x], start, 1 + drafts[x], drafts[x]) for x in tokens}
        self.requests.segments = segments
        rows = sum(segment.length for segment in segments.values())
        self._runner.end_step()
        self._runner._place(SimpleNamespace(req_ids=list(tokens), input_ids=torch.full([rows], -1)))
        self._tap.begin_step(segments.values())
        self._tap.on_logits(torch.zeros(rows + extra_rows, VOCABULARY))
        result = SimpleNamespace(req_ids=list(tokens), sampled_token_ids=list(tokens.values()))
        self._output = LateOutput(result)
        output = self._model_runner.sample_tokens(grammar)
        del self._output
        return output


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.booleans(), st.data())
def test_each_row_gets_its_own_mask_in_either_layout(num_drafts, has_one_stride, data):
    drafts = dict(zip("abcd", num_drafts, strict=False))
    allowed = {x: [4 * number + row for row in range(4)] for number, x in enumerate(drafts)}
    names = data.draw(st.permutations(list(drafts)))
    rows = [token for x in names for token in allowed[x][: 4 if has_one_stride else drafts[x] + 1]]
    masks = np.array([[1 << token] for token in rows], dtype=np.int32)
    grammar = SimpleNamespace(structured_output_request_ids=names, grammar_bitmask=masks)
    tokens = {x: allowed[x][: data.draw(st.integers(1, drafts[x] + 1))] for x in drafts}
    engine = Engine(drafts)
    output = engine.step(2, tokens, drafts, grammar)
    masks[:] = 0  # The scheduler goes on to the next step.
    output.get_output()
    assert len(engine.evidence) == sum(map(len, tokens.values()))
    for each in engine.evidence:
        assert (each.skipped, each.violations, each.settings) == (None, (), ("grammar",))
        last = Phase.BONUS if drafts[each.request] else Phase.PLAIN
        assert each.phase == (Phase.DRAFTED if each.index < drafts[each.request] else last)


def test_a_step_that_was_launched_early_gets_the_history_of_the_one_before():
    engine = Engine("a")
    engine.states["a"].sampling = SamplerSettings(temperature=0, presence_penalty=1)
    for output in [engine.step(start, {"a": [7]}) for start in (2, 3)]:
        output.get_output()
    assert [[cause for cause, _ in x.violations] for x in engine.evidence] == [[], ["penalty"]]


def test_tokens_are_left_out_if_their_history_or_their_row_is_in_doubt():
    engine = Engine("a")
    engine.step(1, {"a": []}).get_output()  # A chunk of the prompt.
    engine.step(2, {"a": [7]}, extra_rows=1).get_output()
    engine.step(2, {"a": [8]}).get_output()  # The scheduler has dropped that token.
    first, second = engine.evidence
    assert ("logits" in first.skipped, "scheduler" in second.skipped) == (True, True)


def test_an_output_that_was_read_is_freed_without_the_garbage_collector():
    output = Engine("a").step(2, {"a": [7]})
    reference = weakref.ref(output)
    gc.disable()
    try:
        output.get_output()
        del output
        assert reference() is None
    finally:
        gc.enable()
