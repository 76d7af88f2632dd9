"""Faults that strike only on one path through the scheduler or the caches, for the host."""

import contextlib

import pytest
import torch

from vllm_toy.verification.workload import plan

ATTENTION = "model.layers.1.self_attn"


def only(monkeypatch, *steps):
    """Leave out the rest of the workload, to save time."""
    monkeypatch.setattr(plan, "_built_in_steps", lambda x: [y for f in steps for y in f(x)])


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


@contextlib.contextmanager
def zeroed_attention(llm, strikes):
    """Zero attention's rows where `strikes(request, position, step)` says so."""
    from vllm_toy.integration.patching import undone_by
    from vllm_toy.integration.requests import Requests
    from vllm_toy.integration.runners import runner_for

    runner = core_of(llm).model_executor.driver_worker.worker.model_runner
    requests = Requests(parity=False)
    places = runner_for(runner, requests)
    scheduled = core_of(llm).scheduler.requests
    execute = runner.execute_model

    def follow(step, *args, **kwargs):
        requests.update(step)
        places.begin_step(step)
        return execute(step, *args, **kwargs)

    def spoil(module, args, output):
        step = list(requests.segments.values())
        for segment in step:
            request = scheduled.get(segment.request.id)
            offset = places.placement(segment).offset
            for row in range(segment.length):
                if request and strikes(request, segment.start + row, step):
                    output[offset + row] = 0

    with contextlib.ExitStack() as undo, pytest.MonkeyPatch.context() as patch:
        with undone_by(undo):
            places.follow_calls(lambda hook: hook)
        patch.setattr(runner, "execute_model", follow)
        with runner.get_model().get_submodule(f"{ATTENTION}.attn").register_forward_hook(spoil):
            yield


def _own(request, step):
    return next(x for x in step if x.request.id == request.request_id)


STRIKES = {
    "past 1,000 tokens": lambda request, position, step: position > 1000,
    "a prompt of 5 tokens": lambda request, position, step: request.num_prompt_tokens == 5,
    "past the 70th of a batch": lambda request, _, step: step.index(_own(request, step)) > 70,
    "once resumed": lambda request, position, step: request.num_preemptions > 0,
    "a second chunk": lambda request, position, step: (
        0 < _own(request, step).start < request.num_prompt_tokens
        and _own(request, step).start % 16 != 0
    ),
    "new beside a second chunk": lambda request, position, step: (
        _own(request, step).start == 0 and any(x.start == 19 and x.length > 1 for x in step)
    ),
    "two tokens after a hit": lambda request, position, step: (
        _own(request, step).start > 0 and _own(request, step).length == 2
    ),
}


@contextlib.contextmanager
def zeroed_embeddings(llm, token_ids):
    (model,) = llm.apply_model(lambda model: model)
    table = model.model.embed_tokens

    def spoil(module, args, output):
        output[torch.isin(args[0], torch.tensor(token_ids))] = 0

    with table.register_forward_hook(spoil):
        yield


@contextlib.contextmanager
def hashed_without(what):
    """The prefix cache's hash forgets a block's "parent", "last token" or "embeddings"."""
    from vllm.v1.core import kv_cache_utils

    sound = kv_cache_utils.hash_block_tokens

    def faulty(function, parent, tokens, extra=None):
        return sound(
            function, *((None, tokens, None) if what == "parent" else (parent, tokens[:-1], extra))
        )

    with pytest.MonkeyPatch.context() as patch:
        if what == "embeddings":
            patch.setattr(kv_cache_utils, "_gen_prompt_embeds_extra_hash_keys", lambda *_: [])
        else:
            patch.setattr(kv_cache_utils, "hash_block_tokens", faulty)
        yield
