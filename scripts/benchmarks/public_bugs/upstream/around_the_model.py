"""Faults in the tokenizer, the sampler and the detokenizer, on the host platform."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from scripts.benchmarks.public_bugs.case import Case, Method, Setup
from scripts.benchmarks.public_bugs.proofs import answers, summary, tokens
from scripts.benchmarks.public_bugs.upstream import support
from scripts.benchmarks.public_bugs.upstream.support import around, runner_of

Planted = AbstractContextManager[object]
Sound = Callable[..., Any]

_LLAMA = Setup(support.chat_llama)
_SEVERAL_ANSWERS = r"\bn\b|several answers|parallel sampling"


def _each_with(llm: Any, *settings: dict[str, Any]) -> list[Any]:
    """Send one batch, with a request for each of `settings`."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": tokens(9, seed)} for seed in range(len(settings))]
    parameters = [SamplingParams(**{"max_tokens": 8, "seed": 0} | each) for each in settings]
    return [summary(x.outputs[0]) for x in llm.generate(prompts, parameters, use_tqdm=False)]


def _draw_without_replacement(llm: Any) -> Planted:
    states = runner_of(llm).req_states
    drawn: dict[str, list[int]] = defaultdict(list)  # By the parent of the n requests.

    def sample(
        sound: Sound,
        sampler: Any,
        logits: Any,
        slots: Any,
        slots_np: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        sampled, processed = sound(sampler, logits, slots, slots_np, *rest, **options)
        positions = rest[0]
        for row, slot in enumerate(slots_np):
            request = llm.llm_engine.output_processor.request_states.get(
                states.index_to_req_id[slot]
            )
            if not (request and request.parent_req and positions[row] + 1 == request.prompt_len):
                continue
            taken = drawn[request.parent_req.request_id]
            if int(sampled[row]) in taken:
                left = processed[row].float().softmax(-1).index_fill(0, torch.tensor(taken), 0)
                if left.sum() > 0:
                    generator = torch.Generator().manual_seed(len(taken))
                    sampled[row] = torch.multinomial(left, 1, generator=generator)
            taken.append(int(sampled[row]))
        return sampled, processed

    return around(type(runner_of(llm).sampler), "_sample_random", sample)


def _parameters_in_the_batch_order(llm: Any) -> Planted:
    """The rows are sorted, greedy ones first. Row `i` then gets the parameters of request `i`."""

    def sample(
        sound: Sound,
        sampler: Any,
        logits: Any,
        slots: Any,
        rows: Any,
        slots_np: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        is_random = sampler.sampling_states.temperature[slots] > 0
        order = is_random.int().argsort(stable=True)
        drawn, processed = sound(sampler, logits[order], slots, rows, slots_np, *rest, **options)
        # Whether a row is drawn from was decided by its own request.
        generator = torch.Generator().manual_seed(
            int(sampler.sampling_states.seeds[slots[0]] + rest[0][0])
        )
        if not torch.equal(order, order.sort().values):
            random = torch.multinomial(processed.float().softmax(-1), 1, generator=generator)[:, 0]
            random = torch.where(is_random, drawn, random)
            drawn = torch.where(is_random[order], random, processed.argmax(-1))
        back = order.argsort()
        return drawn[back], processed[back]

    return around(type(runner_of(llm).sampler), "sample", sample)


def _mask_rows_without_a_grammar(llm: Any) -> Planted:
    def apply(
        sound: Sound, worker: Any, logits: Any, batch: Any, names: list[str], masks: Any
    ) -> None:
        sound(worker, logits, batch, names, masks)
        if names:
            logits[[name not in names for name in batch.req_ids]] = -torch.inf

    worker = runner_of(llm).structured_outputs_worker
    return around(type(worker), "apply_grammar_bitmask", apply)


def _beside_a_grammar(llm: Any) -> list[Any]:
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="[a-f]{20}")
    # The plain request is long, so that it still runs once the grammar has been compiled.
    plain = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    return _each_with(llm, {"temperature": 0, "structured_outputs": grammar}, plain)


def _keep_only_the_last_output(llm: Any) -> Planted:
    from vllm.v1.engine.output_processor import RequestOutputCollector

    def put(sound: Sound, collector: Any, output: Any) -> None:
        if not collector.aggregate:
            collector.output = None
        sound(collector, output)

    return around(RequestOutputCollector, "put", put)


def _queued_answers(llm: Any) -> list[Any]:
    """Ask for two answers, and collect them through a queue, as `AsyncLLM` does."""
    from vllm import SamplingParams
    from vllm.v1.engine.output_processor import RequestOutputCollector

    engine = llm.llm_engine
    parameters = SamplingParams(n=2, max_tokens=4, seed=0, ignore_eos=True)
    queue = RequestOutputCollector(parameters.output_kind, "queued")
    with around(engine.output_processor, "add_request", lambda sound, *x: sound(*x, queue=queue)):
        engine.add_request("queued", {"prompt_token_ids": tokens(9)}, parameters)
    while engine.has_unfinished_requests():
        engine.step()
    return [summary(answer) for answer in queue.get_nowait().outputs]


def _add_special_tokens_to_chats(llm: Any) -> Planted:
    def preprocess(
        sound: Sound, *args: Any, tokenization_kwargs: Any = None, **options: Any
    ) -> Any:
        settings = {"add_special_tokens": True} | (tokenization_kwargs or {})
        return sound(*args, tokenization_kwargs=settings, **options)

    return around(type(llm), "_preprocess_chat", preprocess)


def _chat_tokens(llm: Any) -> list[int]:
    from vllm import SamplingParams

    messages = [{"role": "user", "content": "Hello"}]
    [output] = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    return list(output.prompt_token_ids)


def _repeat_earlier_prompt_tokens(llm: Any) -> Planted:
    """The stream of text is one token behind, and moves only where that token is a candidate.

    Elsewhere it takes in its last token once more.
    """
    from vllm.v1.engine.logprobs import LogprobsProcessor

    def decode(sound: Sound, processor: Any, token_ids: Any, source: Any) -> list[str]:
        texts: list[str] = sound(processor, token_ids, source)
        if source is not processor.prompt_logprobs:
            return texts
        rows = token_ids.tolist()
        width = len(rows[0])
        last, surplus = "", ""
        for index in range(1, len(rows)):
            row = slice(index * width, (index + 1) * width)
            texts[row] = [surplus + text for text in texts[row]]
            previous = rows[index - 1][0]
            if previous in rows[index]:
                last, surplus = processor.tokenizer.decode([previous]), ""
            else:
                surplus += last
        return texts

    return around(LogprobsProcessor, "_decode_rows", decode)


def _prompt_logprob_texts(llm: Any) -> list[Any]:
    from vllm import SamplingParams

    prompt = "Carol has 2000 books in her room."
    [output] = llm.generate(
        [prompt], SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False
    )
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [logprobs[token].decoded_token for token, logprobs in pairs]


def _decode_each_token_alone(llm: Any) -> Planted:
    from vllm.v1.engine.detokenizer import SlowIncrementalDetokenizer

    def decode(sound: Sound, detokenizer: Any, token: int) -> Any:
        skips = detokenizer.skip_special_tokens
        return detokenizer.tokenizer.decode([token], skip_special_tokens=skips)

    return around(SlowIncrementalDetokenizer, "decode_next", decode)


def _bytes_of_one_character(llm: Any) -> list[Any]:
    allowed = [support.TEKKEN_SPECIAL_TOKENS + byte for byte in "é".encode()]
    return answers(llm, [tokens(9)], temperature=2, max_tokens=24, allowed_token_ids=allowed)


def _decode_the_stop_token(llm: Any) -> Planted:
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

    def update(sound: Sound, detokenizer: Any, new_token_ids: Any, stop_terminated: bool) -> Any:
        return sound(detokenizer, new_token_ids, False)

    return around(BaseIncrementalDetokenizer, "update", update)


CASES = {
    "n-without-replacement": Case(
        Method.IMITATED,
        blame=["sampler"],
        gap=_SEVERAL_ANSWERS,
        proof=lambda llm: answers(
            llm, [tokens(9)], n=40, temperature=0.9, top_p=0.95, max_tokens=1
        ),
        setup=_LLAMA,
        fault=_draw_without_replacement,
    ),
    "prompt-logprob-texts": Case(
        Method.IMITATED,
        blame=["detokenizer"],
        gap=r"texts? of .*logprobs|logprobs' texts?|decoded tokens",
        proof=_prompt_logprob_texts,
        setup=_LLAMA,
        fault=_repeat_earlier_prompt_tokens,
    ),
    "sampler-rows-by-type": Case(
        Method.IMITATED,
        blame=["sampler"],
        gap=r"the sampler",
        proof=lambda llm: _each_with(llm, {"temperature": 0.8, "top_k": 20}, {"temperature": 0}),
        setup=_LLAMA,
        fault=_parameters_in_the_batch_order,
    ),
    "n-answers-overwritten": Case(
        Method.UNDONE,
        blame=["detokenizer", "sampler"],
        gap=rf"{_SEVERAL_ANSWERS}|streaming|API server|AsyncLLM",
        proof=_queued_answers,
        setup=_LLAMA,
        fault=_keep_only_the_last_output,
    ),
    "grammar-masks-others": Case(
        Method.IMITATED,
        blame=["sampler"],
        gap=r"grammar|structured|the sampler",
        proof=_beside_a_grammar,
        setup=_LLAMA,
        fault=_mask_rows_without_a_grammar,
    ),
    "chat-double-bos": Case(
        Method.UNDONE,
        blame=["tokenizer"],
        gap=r"chat|\btokenizer",
        proof=_chat_tokens,
        setup=_LLAMA,
        fault=_add_special_tokens_to_chats,
    ),
    "split-characters": Case(
        Method.IMITATED,
        blame=["detokenizer"],
        gap=r"detokenizer",
        proof=_bytes_of_one_character,
        setup=Setup(support.tekken_mistral, {"tokenizer_mode": "mistral"}),
        fault=_decode_each_token_alone,
    ),
    "stop-token-in-text": Case(
        Method.UNDONE,
        blame=["detokenizer"],
        gap=r"detokenizer|stop token",
        proof=lambda llm: answers(llm, [tokens(9)], allowed_token_ids=[70], stop_token_ids=[70]),
        setup=_LLAMA,
        fault=_decode_the_stop_token,
    ),
}
