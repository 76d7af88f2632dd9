"""Asks an engine that this process holds."""

from typing import Any

from vllm import SamplingParams

from vllm_toy.errors import UnsupportedError
from vllm_toy.verify.exchange import Answer, Request, Wave
from vllm_toy.verify.limits import NUM_LOGPROBS, Limits

# vLLM's `LLM` and `RequestOutput`.
LLM = Any
RequestOutput = Any


def limits_of(llm: LLM) -> Limits:
    config = llm.llm_engine.vllm_config
    scheduler = config.scheduler_config
    multimodal = config.model_config.multimodal_config
    chunk_sizes = (scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold)
    return Limits(
        max_model_len=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        max_num_batched_tokens=min(size for size in chunk_sizes if size),
        has_chunked_prefill=scheduler.enable_chunked_prefill,
        max_num_seqs=scheduler.max_num_seqs,
        has_prefix_cache=config.cache_config.enable_prefix_caching,
        max_images=0 if multimodal is None else multimodal.get_limit_per_prompt("image"),
        edges=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
    )


class EngineClient:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        allowed = llm.llm_engine.vllm_config.model_config.max_logprobs
        self.num_logprobs = NUM_LOGPROBS if allowed == -1 else min(allowed, NUM_LOGPROBS)

    def ask(self, wave: Wave) -> list[Answer]:
        engine = self._llm.llm_engine
        if engine.has_unfinished_requests():
            raise UnsupportedError(
                "the engine has unfinished requests, whose outputs would be lost"
            )
        late = [request for request in wave if request.joins_late]
        sent: dict[str, Request] = {}  # By the scheduler's id.
        outputs: list[RequestOutput] = []
        try:
            for request in wave:
                if not request.joins_late:
                    sent[self._send(request)] = request
            while engine.has_unfinished_requests():
                outputs += [output for output in engine.step() if output.finished]
                while outputs and late:
                    request = late.pop(0)
                    sent[self._send(request)] = request
        except BaseException:
            engine.abort_request(list(sent), internal=True)
            raise
        # The scheduler's id is the output's, with or without a suffix.
        by_id = {output.request_id: output for output in outputs}
        answers = {
            request: _answer(request, by_id[request_id.partition("-")[0]])
            for request_id, request in sent.items()
        }
        return [answers[request] for request in wave]

    def _send(self, request: Request) -> str:
        parameters = SamplingParams(
            temperature=0,
            max_tokens=request.max_tokens,
            ignore_eos=True,
            detokenize=False,
            logprobs=self.num_logprobs,
            prompt_logprobs=self.num_logprobs if request.scores_prompt else None,
        )
        [request_id] = self._llm.enqueue([_prompt(request)], parameters, use_tqdm=False)
        return request_id


def _prompt(request: Request) -> dict[str, object]:
    prompt: dict[str, object] = {"cache_salt": request.salt}
    if isinstance(request.prompt, str):
        prompt["prompt"] = request.prompt
    else:
        prompt["prompt_token_ids"] = list(request.prompt)
    if request.images:
        prompt["multi_modal_data"] = {"image": list(request.images)}
        # Under a name that it has seen, the engine would reuse the tower's output.
        names = [f"{request.salt}-{index}" for index in range(len(request.images))]
        prompt["multi_modal_uuids"] = {"image": names}
    return prompt


def _answer(request: Request, output: RequestOutput) -> Answer:
    [completion] = output.outputs
    prompt = tuple(output.prompt_token_ids)
    # vLLM files logprobs under the token that they predict; the first token has none.
    rows = dict(enumerate(output.prompt_logprobs or (), -1))
    rows |= dict(enumerate(completion.logprobs or (), len(prompt) - 1))
    logprobs = {
        position: {token: entry.logprob for token, entry in row.items()}
        for position, row in rows.items()
        if row
    }
    return Answer(
        request,
        prompt,
        tuple(completion.token_ids),
        logprobs,
        num_cached=output.num_cached_tokens or 0,
        request_id=output.request_id,
    )
