"""What holds of every sound run."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.traces import blamed

# The largest error of a logprob, by the coarsest format that attention works in.
_TOLERANCES = {"float32": 1e-4, "tf32": 0.01, "bfloat16": 0.15, "fp8": 0.6}


def _coarsest_format(setup):
    if setup.cache_dtype != "auto":
        return setup.cache_dtype
    return "tf32" if (setup.backend, setup.dtype) == ("TRITON_ATTN", "float32") else setup.dtype


@torch.no_grad()
def logprob_error(model, choices, **config):
    """The largest, against transformers in float32 on the same tokens. `config` alters it."""
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", **config
    )
    errors = []
    for choice in choices:
        tokens = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]])
        logits = reference(tokens).logits[0, :-1]
        steps = logits[-len(choice["token_ids"]) :].log_softmax(-1)
        for expected, token, likeliest in zip(
            steps, choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True
        ):
            errors.append(expected.max() - expected[token])
            for name, logprob in likeliest.items():
                errors.append(abs(logprob - expected[int(name.removeprefix("token_id:"))]))
    return float(max(errors))


def tolerance(setup):
    return _TOLERANCES[_coarsest_format(setup)]


def assert_like_transformers(engine, choices):
    assert logprob_error(engine.model, choices) < tolerance(engine.setup)


def assert_all_checked(engine, run):
    """Every head of every scheduled token, in every layer, and without an error."""
    assert run.errors == 0
    assert not run.skipped
    scheduled = run.scheduled_tokens()
    assert scheduled
    for name, layer in engine.call("describe")["layers"].items():
        expected = {request: tokens * layer["heads"] for request, tokens in scheduled.items()}
        assert run.checked_rows(name) == expected, name


def assert_sound(engine, run):
    assert_all_checked(engine, run)
    assert [str(record.finding) for record in run.records if record.finding.verdict == "bug"] == []
    causes = set().union(*blamed(run.records).values())
    assert causes == (set() if engine.setup.cache_dtype == "auto" else {"kv_quantised"})


def bugs(run):
    """By layer, the likeliest causes of its bugs."""
    return blamed(record for record in run.records if record.finding.verdict == "bug")
