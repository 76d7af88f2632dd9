"""`--prompts` with requests as they were sent, and the answers that were served."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import chat, picture_part
from vllm_toy.cli.request_files import read_prompts
from vllm_toy.errors import InputError
from vllm_toy.verification.workload import bodies

ASKED = [{"role": "user", "content": "Hi"}]
ANSWER = {"role": "assistant", "content": "Hello"}
COMPLETION = {"id": "x", "choices": [{"index": 0, "message": ANSWER, "finish_reason": "stop"}]}
ANSWERED = {"messages": ASKED, "response": {"message": ANSWER}, "max_tokens": None}


def batch_input(name, url="/v1/chat/completions"):
    return {"custom_id": name, "method": "POST", "url": url, "body": chat()}


def batch_output(name):
    return {"custom_id": name, "response": {"status_code": 200, "body": COMPLETION}, "error": None}


@pytest.fixture
def read(tmp_path):
    def write_and_read(*files):
        paths = [tmp_path / f"{number}.jsonl" for number in range(len(files))]
        for path, entries in zip(paths, files, strict=True):
            path.write_text("\n".join(map(json.dumps, entries)))
        return read_prompts(*paths)

    return write_and_read


@pytest.mark.parametrize(
    "entry",
    [
        chat(response=COMPLETION),
        {"request": chat(), "response": COMPLETION},
        {"messages": [*ASKED, ANSWER]},
        {
            "id": 1,
            "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
        },
    ],
)
def test_a_chat_and_its_answer_in_each_form(read, entry):
    assert read([entry]) == [ANSWERED]
    assert bodies.read_request(ANSWERED, "it") == (ANSWERED, [])


def test_a_body_that_ends_with_the_assistant_is_sent_whole(read):
    [fields] = read([{"model": "m", "messages": [*ASKED, ANSWER]}])
    again, _ = bodies.read_request(fields, "it")
    assert (again["messages"], "response" in again) == ([*ASKED, ANSWER], False)


def test_a_batchs_output_joins_its_input_in_any_order(read, capsys):
    failed = {"custom_id": "b", "response": None, "error": {"message": "no"}}
    prompts = read([failed, batch_output("a")], [batch_input(x) for x in "abc"])
    assert [(x["custom_id"], "response" in x) for x in prompts] == [
        ("a", True),
        ("b", False),
        ("c", False),
    ]
    assert "No answer to score: line 1 of" in capsys.readouterr().err


def test_settings_are_kept_and_other_fields_are_named(read, capsys):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    body = chat(temperature=0.7, n=1, max_completion_tokens=9, response_format=schema, colour=1)
    assert read([body | {"extra_body": {"top_k": 3}}]) == [
        {
            "messages": ASKED,
            "temperature": 0.7,
            "top_k": 3,
            "structured_outputs": {"json": {"type": "integer"}},
            "max_tokens": 9,
        }
    ]
    assert "colour, model" in capsys.readouterr().err


def test_one_body_may_have_several_prompts_and_span_lines(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"prompt": ["a", "b"], "seed": 1}, indent=2))
    prompts = read_prompts(tmp_path / "a.json")
    assert [(x["prompt"], x["seed"]) for x in prompts] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([chat([picture_part("https://example.com/a.png?key=1")])], "a.png', and verify fetches"),
        ([chat([{"type": "file", "file": {}}])], "the type 'file'"),
        ([chat(n=2)], "sets n, .*repeat the request"),
        ([chat(chat_template="{{ 1 }}")], "--chat-template"),
        ([chat(tools=[{"function": {"name": "f"}}], tool_choice="required")], "sets tool_choice"),
        ([chat(temperature="0.7")], "the temperature of line 1"),
        ([chat(prompt="a")], "both messages and a prompt"),
        ([{"messages": [{"content": "Hi"}]}], "the messages of line 1.*role"),
        ([chat(response={"choices": []})], "has no answer"),
        ([{"conversations": [{"from": "observation", "value": ""}]}], "from 'observation'"),
        ([batch_input("a", "/v1/embeddings")], "another API"),
        ([batch_output("a")], "no request has that custom_id"),
        ([batch_input("a"), batch_input("a"), batch_output("a")], "the same custom_id"),
        (["a"] * 1001, "at most 1,000 requests"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(read, entries, words):
    with pytest.raises(InputError, match=words):
        read(entries)


NAMES = st.sampled_from(
    [
        *("messages", "role", "content", "type", "text", "image_url", "url", "tools", "function"),
        *("conversations", "from", "value", "response", "body", "choices", "message", "prompt"),
        *("system", "tool_choice", "response_format", "stop", "user", "assistant"),
    ]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(NAMES, VALUES, max_size=3), VALUES)
def test_any_json_is_refused_in_words_or_read_once_and_for_all(entry, content):
    for request in (entry, chat() | entry, chat(content)):
        try:
            fields, _ = bodies.read_request(request, "it")
        except InputError:
            continue
        assert bodies.read_request(fields, "it") == (fields, [])
