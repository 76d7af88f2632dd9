"""The requests that show each of the ports' faults to be live."""

from collections.abc import Callable, Sequence
from typing import Any

from scripts.benchmarks.public_bugs.proofs import answers, picture, summary, tokens
from tests.support.vision_checkpoints import PLACEHOLDERS

Proof = Callable[[Any], Any]


def prompts(*lengths: int, **sampling: Any) -> Proof:
    batch = [tokens(length, seed) for seed, length in enumerate(lengths)]
    return lambda llm: answers(llm, batch, **sampling)


def pictures(family: str, *counts: int) -> Proof:
    """One batch, with a request for each count of pictures."""

    def prompt(seed: int, count: int) -> dict[str, Any]:
        images = [picture(196, 168, 100 * seed + index) for index in range(count)]
        text = "Look. " * (seed + 1) + f"{PLACEHOLDERS[family]} and " * count
        return {"prompt": text, "multi_modal_data": {"image": images}}

    # A greedy answer of a generated Gemma repeats one token, whatever it has seen.
    sampling = {"temperature": 2, "max_tokens": 8}
    return lambda llm: answers(llm, [prompt(*each) for each in enumerate(counts)], **sampling)


def split_prompt(llm: Any) -> Any:
    """Fill a step, so that only three tokens of the last prompt fit."""
    room = llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens - 3
    return prompts(*[1000] * (room // 1000), room % 1000, 8)(llm)[-1]


def one_after_another(llm: Any) -> Any:
    return [answers(llm, [tokens(length, length)]) for length in (30, 2, 3, 4)]


def reloaded(llm: Any) -> Any:
    prompt = tokens(70)  # A block holds 64.
    answers(llm, [prompt], max_tokens=1)
    llm.reset_prefix_cache()
    return answers(llm, [prompt], max_tokens=1)


def beside_a_grammar(llm: Any) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammars = [StructuredOutputsParams(regex="[a-z]+"), None]
    sampling = [SamplingParams(temperature=0, max_tokens=4, structured_outputs=x) for x in grammars]
    outputs = llm.generate(["One", "Two"], sampling, use_tqdm=False)
    return [summary(output.outputs[0]) for output in outputs]


def _interrupted(llm: Any, batch: Sequence[list[int]], interrupt: Callable[[], object]) -> Any:
    """Run greedy requests, with an interruption after their fourth step."""
    engine = llm.llm_engine
    for index, prompt in enumerate(batch):
        _add(llm, f"first {index}", prompt)
    outputs = [output for _ in range(4) for output in engine.step()]
    interrupt()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    last = {output.request_id: summary(output.outputs[0]) for output in outputs}
    return [last[name] for name in sorted(last)]


def _add(llm: Any, name: str, prompt: list[int]) -> None:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling)


def preempted(llm: Any) -> Any:
    return _interrupted(
        llm, [tokens(8)], lambda: llm.reset_prefix_cache(reset_running_requests=True)
    )


def joining_three_decodes(llm: Any) -> Any:
    batch = [tokens(3, seed) * 2 for seed in range(3)]
    return _interrupted(llm, batch, lambda: _add(llm, "joining", tokens(5, 3)))


def repetitive(llm: Any) -> Any:
    """A prompt in which n-gram speculation finds drafts."""
    return answers(llm, [tokens(3) * 3], max_tokens=8)
