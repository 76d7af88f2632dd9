"""The tokenizer and the detokenizer of real engines, and requests as they were sent."""

import io
import math
from dataclasses import replace

import pytest
import torch
import transformers

import vllm_toy
from tests.support.chats import chat, picture_part, with_chats
from tests.verify.engines import engine, wrong_parts
from tests.verify.text_only import text_parts
from vllm_toy.errors import InputError
from vllm_toy.reference.media_files import Media
from vllm_toy.reference.text import TextOptions
from vllm_toy.verification.workload.generated_media import picture

pytestmark = pytest.mark.engine


def assert_both_are_right(found):
    verdicts = {part.name: part.verdict for part in found.parts}
    assert verdicts == {"tokenizer": "rounding", "detokenizer": "rounding"}, str(found)


def evidence(found):
    return " ".join(found.first.finding.evidence)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return with_chats(checkpoint("llama"), tmp_path_factory.mktemp("chats"))


class TestATextModel:
    @pytest.fixture(scope="class")
    def llm(self, folder):
        with engine(folder, dtype="float32") as llm:
            yield llm

    def test_a_sound_engine_is_right_on_every_path(self, llm):
        found = text_parts(llm)
        assert_both_are_right(found)
        assert not [x for x in found.unchecked if "broken characters" not in x.why]

    def test_the_engines_own_options_are_applied(self, llm):
        template = "{% for x in messages %}{{ x.content }}{% endfor %}{{ mark }}"
        options = TextOptions(template, "openai", {"mark": "?"})
        assert_both_are_right(text_parts(llm, options))
        assert llm.chat_template is None

    @pytest.mark.parametrize("path", ["LLM.chat", "server"])
    def test_a_second_bos_is_found_on_either_path(self, llm, path, monkeypatch):
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        if path == "server":
            build = ChatCompletionRequest.build_tok_params
            monkeypatch.setattr(
                ChatCompletionRequest,
                "build_tok_params",
                lambda *args: replace(build(*args), add_special_tokens=True),
            )
        else:
            enqueue = llm.enqueue_chat
            adds = {"tokenization_kwargs": {"add_special_tokens": True}}
            monkeypatch.setattr(llm, "enqueue_chat", lambda *x, **y: enqueue(*x, **y, **adds))
        found = text_parts(llm)
        assert wrong_parts(found) == {"tokenizer": "double_bos"}
        assert ("a chat through LLM.chat" in found.first.requests) == (path == "LLM.chat")

    @pytest.mark.parametrize(
        ("lost", "request_name"),
        [("tools", "a chat with tools"), ("enable_thinking", "a chat with the template's options")],
    )
    def test_what_does_not_reach_the_template_is_found(self, llm, lost, request_name, monkeypatch):
        from vllm.renderers import hf

        apply = hf.safe_apply_chat_template
        monkeypatch.setattr(
            hf, "safe_apply_chat_template", lambda *x, **y: apply(*x, **y | {lost: None})
        )
        renderer = llm.llm_engine.renderer
        monkeypatch.setattr(
            renderer, "_apply_chat_template_async", _async(hf.safe_apply_chat_template)
        )
        found = text_parts(llm)
        assert wrong_parts(found) == {"tokenizer": "chat_template"}
        assert f"In {request_name!r}, the prompts first differ at token" in evidence(found)

    @pytest.mark.parametrize(
        ("cause", "decode"),
        [
            ("split_character", lambda self, token, right: self.tokenizer.decode([token], False)),
            ("whitespace", lambda self, token, right: right.lstrip(" ")),
            ("special_tokens", lambda self, token, right: "" if right == "</s>" else right),
        ],
    )
    def test_a_wrong_decoding_is_found(self, llm, cause, decode, monkeypatch):
        from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

        right = FastIncrementalDetokenizer.decode_next
        monkeypatch.setattr(
            FastIncrementalDetokenizer,
            "decode_next",
            lambda self, token: decode(self, token, right(self, token)),
        )
        found = text_parts(llm)
        assert (found.first.name, cause in found.first.finding.causes) == ("detokenizer", True)

    def test_a_stop_string_that_is_not_cut_is_found(self, llm, monkeypatch):
        from vllm.v1.engine import detokenizer

        check = detokenizer.check_stop_strings
        monkeypatch.setattr(
            detokenizer, "check_stop_strings", lambda **x: check(**x | {"include_in_output": True})
        )
        assert wrong_parts(text_parts(llm)) == {"detokenizer": "stop_cut"}

    def test_a_stream_that_gives_a_stop_string_away_is_found(self, llm, monkeypatch):
        from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

        nothing = property(lambda self: 0, lambda self, value: None)
        monkeypatch.setattr(BaseIncrementalDetokenizer, "stop_buffer_length", nothing, False)
        wrong = text_parts(llm).first.requests
        assert ("a streamed stop string" in wrong, "a stop string" in wrong) == (True, False)

    def test_a_built_in_chat_that_vllm_refuses_is_listed(self, llm, monkeypatch):
        monkeypatch.setattr(llm, "enqueue_chat", None)
        [gap] = [x for x in text_parts(llm).unchecked if "vLLM refused" in x.why]
        assert (gap.what, gap.bars_a_pass) == ("a chat through LLM.chat", False)

    def test_a_request_runs_as_it_was_sent(self, llm):
        tools = [{"function": {"parameters": {}, "name": "f"}, "type": "function"}]
        sampled = chat(temperature=0.9, top_p=0.9, seed=1, max_tokens=5, stream=True, tools=tools)
        biased = {"prompt": "<s>a", "logit_bias": {"80": 100}, "max_tokens": 3, "colour": "red"}
        found = vllm_toy.verify(llm, [sampled, biased])
        assert (found.verdict, found.parts[0].name) == ("rounding", "tokenizer"), str(found)
        assert len(found.requests) == 2
        assert "start with BOS twice" in str(found)
        assert "colour of prompt 2" in str(found)

    def test_a_served_answer_gets_transformers_logprobs_and_is_no_bug(self, llm, folder):
        found = vllm_toy.verify(llm, chat(response="garbage", max_tokens=2))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = torch.tensor(tokenizer.encode("[user]Hi</s>[assistant]garbage"))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows = model(tokens[None]).logits[0, -8:-1].log_softmax(-1).detach()
        logprobs = rows.gather(1, tokens[-7:, None])[:, 0]
        [served] = found.served
        worst = served.least_likely[0]
        assert (found.verdict, served.num_tokens) == ("rounding", 7)
        assert math.isclose(served.mean_logprob, logprobs.mean(), rel_tol=1e-4)
        assert (worst.position, worst.text) == (logprobs.argmin(), "garbage"[logprobs.argmin()])


def _async(function):
    async def call(*args, **keywords):
        return function(*args, **keywords)

    return call


def test_a_chat_with_a_picture(checkpoint, tmp_path):
    file = io.BytesIO()
    picture(60, 84).save(file, "PNG")
    (tmp_path / "a.png").write_bytes(file.getvalue())
    urls = (Media("image/png", file.getvalue()).url, (tmp_path / "a.png").as_uri())
    text = {"type": "text", "text": "What?"}
    chats = [chat([picture_part(url), text], max_tokens=2, response="A cat") for url in urls]
    with engine(checkpoint("qwen2_5_vl"), allowed_local_media_path=str(tmp_path)) as llm:
        found = vllm_toy.verify(llm, chats)
        with pytest.raises(InputError, match="--allowed-local-media-path"):
            vllm_toy.verify(llm, chat([picture_part(f"{tmp_path.as_uri()}/../a.png")]))
    assert (found.verdict, found.parts[0].name) == ("rounding", "tokenizer"), str(found)
    assert found.parts_checked == len(found.parts)
    first, second = found.served
    assert first.mean_logprob == second.mean_logprob


def test_an_engine_without_a_tokenizer_gets_no_text(folder):
    with engine(folder, skip_tokenizer_init=True) as llm:
        found = vllm_toy.verify(llm, "Hello")
        with pytest.raises(InputError, match="--skip-tokenizer-init"):
            vllm_toy.verify(llm, chat())
    assert found.verdict == "rounding"
    assert "the tokenizer and the chat template" in {x.what for x in found.unchecked}


@pytest.mark.thorough
def test_mistrals_tokenizer(checkpoint):
    with engine(checkpoint("pixtral")) as llm:
        found = text_parts(llm)
    assert_both_are_right(found)
    assert not [x for x in found.unchecked if x.bars_a_pass or "chat" in x.what], str(found)
