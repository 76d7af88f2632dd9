"""What transformers makes of chats, and the detokenizer's judge beside vLLM's own detokenizer."""

import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import chat
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.source import NoReference, Source
from vllm_toy.reference.text import TextOptions, TextReference
from vllm_toy.verification.exchange import Answer, Exchange, Request
from vllm_toy.verification.text_parts import judge_detokenizer

FOR_PARTS = "{% for x in messages %}{% for y in x.content %}{{ y.text }}{% endfor %}{% endfor %}"
FOR_STRINGS = "{% for x in messages %}{{ x.content }}{% endfor %}"


@pytest.fixture(scope="module")
def render(checkpoint):
    llama = Checkpoint(Source(str(checkpoint("llama"))))
    return lambda body, *options: TextReference(llama, TextOptions(*options)).renderings(body)


@pytest.mark.parametrize("template", [FOR_PARTS, FOR_STRINGS])
def test_content_in_a_form_that_the_template_misreads_is_not_right(render, template):
    assert render(chat(), template) == ["Hi"]


def test_a_requests_options_go_before_the_engines(render):
    body = chat(chat_template_kwargs={"a": 3})
    assert render(body, "{{ a }}{{ b }}", "auto", {"a": 1, "b": 2}) == ["32"]


def test_the_engine_may_see_another_date(render):
    assert len(render(chat(), "{{ strftime_now('%d') }}")) == 3


def test_a_template_that_refuses_says_why(render):
    with pytest.raises(NoReference, match="roles must alternate"):
        render(chat(), "{{ raise_exception('roles must alternate') }}")


@functools.cache
def sentence_pieces():
    """Llama 2's kind: it strips a leading space, and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "<0xC3>", "<0xA9>", "<0x0A>"]
    return transformers.LlamaTokenizer({x: number for number, x in enumerate(pieces)}, merges=[])


def verdicts(prompt, tokens, sampling, spoil=lambda text: text):
    from vllm import SamplingParams
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    tokenizer = sentence_pieces()
    params = SamplingParams(**sampling)
    asked = SimpleNamespace(sampling_params=params, prompt_token_ids=prompt, request_id="a")
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, asked)
    for token in tokens:
        if detokenizer.update([token], False) is not None:
            break
    text = spoil(detokenizer.get_next_output_text(True, False))
    request = Request("a", tuple(prompt), len(tokens), "", sampling=sampling)
    answer = Answer(request, tuple(prompt), tuple(detokenizer.output_token_ids), {}, pieces=(text,))
    repository = SimpleNamespace(find=lambda name: None)
    exchange = Exchange(SimpleNamespace(tokenizer=tokenizer, repository=repository), [answer])
    return [part.verdict for part in judge_detokenizer(exchange).parts]


SETTINGS = st.fixed_dictionaries(
    {
        "stop": st.lists(st.sampled_from(["ab", " b", "é", "a a"]), max_size=2),
        "include_stop_str_in_output": st.booleans(),
        "skip_special_tokens": st.booleans(),
        "min_tokens": st.integers(0, 3),
    }
)


def tokens_up_to(last):
    return st.lists(st.integers(1, last), min_size=1, max_size=8)


@given(tokens_up_to(10), tokens_up_to(10), SETTINGS)
def test_vllms_detokenizer_is_never_blamed(prompt, tokens, sampling):
    assert "bug" not in verdicts(prompt, tokens, sampling)


@given(tokens_up_to(7), tokens_up_to(7), SETTINGS)
def test_one_more_character_is_always_found(prompt, tokens, sampling):
    assert verdicts(prompt, tokens, sampling, lambda text: "b" + text) == ["bug"]


def causes_of_logprobs(tokens, spoil=lambda texts: texts):
    """Let vLLM name the tokens of a prompt's logprobs, with every other token as an alternative."""
    from vllm import SamplingParams
    from vllm.v1.engine.logprobs import LogprobsProcessor

    tokenizer = sentence_pieces()
    size = len(tokenizer)
    asked = SimpleNamespace(sampling_params=SamplingParams(prompt_logprobs=size))
    processor = LogprobsProcessor.from_new_request(tokenizer, asked)
    ids = torch.tensor([[token, *range(size)] for token in tokens[1:]])
    processor._update_prompt_logprobs(
        (ids, torch.zeros(ids.shape), torch.ones(len(ids)).long(), None)
    )
    texts = [{y: x.decoded_token for y, x in row.items()} for row in processor.prompt_logprobs[1:]]
    request = Request("a", tuple(tokens), 1, "")
    answer = Answer(request, tuple(tokens), (4,), {}, token_texts=dict(enumerate(spoil(texts))))
    found = judge_detokenizer(Exchange(SimpleNamespace(tokenizer=tokenizer), [answer]))
    return [cause for part in found.parts for cause in part.finding.causes]


@given(st.lists(st.sampled_from([*range(1, 11), 8, 9, 8, 9]), min_size=2, max_size=8))
def test_vllms_texts_of_logprobs_are_never_blamed(tokens):
    assert not causes_of_logprobs(tokens)


@pytest.mark.parametrize("wrong", [{5: "a"}, {9: "aé"}])
def test_a_logprobs_text_that_repeats_an_earlier_token_is_found(wrong):
    causes = causes_of_logprobs([1, 4, 8, 9], lambda texts: [*texts[:2], texts[2] | wrong])
    assert causes == ["logprob_text"]
