"""A request whose full check hit a cache is told how to come again, and is then checked whole."""

import copy
import json
import re

import pytest

from tests.shadow.forked import shadowed
from tests.support.inputs import messages, noise_images
from tests.support.traces import toy_json
from vllm_toy.integration.rendering import render
from vllm_toy.reference.text import TextOptions

QUESTION = "What do these pictures show, and which of their colours stand out the most?"


def ask(llm, trace, name, body):
    """Send a chat as a server would, and return the exit code and the words of its report."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    params = SamplingParams(max_tokens=3, temperature=0, extra_args=body["vllm_xargs"])
    engine.add_request(f"chatcmpl-{name}", render(engine, TextOptions(), body), params)
    while engine.has_unfinished_requests():
        engine.step()
    llm.collective_rpc("vllm_toy_flush")
    code, report = toy_json("report", trace, "--request", name)
    return code, report["summary"]


def following(recipe, body):
    """Change a body by the words of the recipe alone."""
    fields = json.loads(
        "{" + re.search("with (.*) in the body", recipe)[1].replace(" and ", ",") + "}"
    )
    body = copy.deepcopy(body) | fields
    if uuid := re.search(r'"uuid": "(\w+)-1"', recipe):
        parts = [x for x in body["messages"][-1]["content"] if "image_url" in x]
        for number, part in enumerate(parts, 1):
            part["uuid"] = f"{uuid[1]}-{number}"
    return body


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace")
    with shadowed(checkpoint("qwen2_5_vl"), trace, limit_mm_per_prompt={"image": 2}) as llm:
        yield llm, trace


@pytest.mark.parametrize("hit", ["prefix", "everything", "encoder", "system"])
def test_following_the_recipe_gives_a_whole_check(served, hit, monkeypatch):
    logged = []
    monkeypatch.setattr("vllm_toy.log.logger.warning", lambda text, *x: logged.append(text % x))
    system = [{"role": "system", "content": f"{hit}: {QUESTION}"}]
    images = [] if hit == "prefix" else noise_images(len(hit), [(84, 56), (56, 84)])
    body = {"messages": system + messages(images, QUESTION), "vllm_xargs": {"vllm_toy_check": 1}}
    earlier = {
        "encoder": body | {"cache_salt": "another"},  # Only the pictures are cached.
        "system": body | {"messages": system + messages([], "Hi")},  # Only the text is.
    }.get(hit, body)
    ask(*served, f"{hit}-before", earlier)
    logged.clear()

    code, summary = ask(*served, f"{hit}-hit", body)
    assert (code, "came from a cache" in summary) == (3, True), summary
    assert ("images came" in summary) == (hit in ("everything", "encoder"))
    [line] = logged
    assert line.partition("asked for a full check. ")[2] in summary

    code, again = ask(*served, f"{hit}-again", following(summary, body))
    assert (code, len(logged)) == (0, 1), again
    if hit == "prefix":  # A value works once, so the next recipe has another.
        code, third = ask(*served, "reused", following(summary, body))
        assert (code, ask(*served, "renewed", following(third, body))[0]) == (3, 0)
