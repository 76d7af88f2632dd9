"""Says how likely the reference finds an answer that was served earlier. That is never a bug."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_toy.oracle.modules.batch import Batch
from vllm_toy.reference.layout import Point
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.noise import EXACT, Noise
from vllm_toy.reference.run import Observer, Run
from vllm_toy.reference.source import NoReference, first_line
from vllm_toy.reference.text import decoded_after, spelled
from vllm_toy.results.report import Judgement, ServedAnswer, ServedToken
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.verification.batches import batch_of, in_groups
from vllm_toy.verification.exchange import Answer, Exchange

MAX_SERVED = 2048  # Tokens of one answer. Each costs a row of the whole vocabulary.
MAX_WITH_PROMPT = 8192
_NUM_SHOWN = 3
_CONTEXT = 8  # Tokens to show before an unlikely one.


class _Scorer(Observer):
    """Keeps what a run's logits say of the served tokens."""

    def __init__(self, reference: ReferenceModel, answer: Answer) -> None:
        self._point = reference.output_point
        self._tokenizer = reference.checkpoint.tokenizer
        self.answer = answer
        self.result: ServedAnswer | None = None

    def visit(self, point: Point, x: Tensor) -> None:
        if point != self._point:
            return
        logits = x[0].float()  # [served tokens, vocabulary]
        tokens = torch.tensor(self.answer.generated[: len(logits)])
        total = logits.logsumexp(dim=1)
        own = logits.gather(1, tokens[:, None])[:, 0]
        best, likeliest = logits.max(dim=1)
        least = own.sub(total).argsort(stable=True)[:_NUM_SHOWN].tolist()
        self.result = ServedAnswer(
            request=self.answer.request.name,
            num_tokens=len(tokens),
            mean_logprob=float((own - total).mean()),
            num_likeliest=int((own == best).sum()),
            least_likely=tuple(
                ServedToken(
                    position=at,
                    after=spelled(self._tokenizer, self._before(at)),
                    text=self._text(at, [int(tokens[at])]),
                    logprob=float(own[at] - total[at]),
                    rank=1 + int((logits[at] > own[at]).sum()),
                    likeliest=self._text(at, [int(likeliest[at])]),
                    likeliest_logprob=float(best[at] - total[at]),
                )
                for at in least
            ),
        )

    def _before(self, at: int) -> tuple[int, ...]:
        return (self.answer.prompt + self.answer.generated[:at])[-_CONTEXT:]

    def _text(self, at: int, tokens: Sequence[int]) -> str:
        text = decoded_after(self._tokenizer, self._before(at), tokens, skip_special_tokens=False)
        return spelled(self._tokenizer, tokens) if text is None else text


def score_served_answers(exchange: Exchange) -> Judgement:
    """Run the reference over each prompt, as the engine made it, and the answer in the file."""
    reference = exchange.reference
    scorers: dict[Batch, _Scorer] = {}
    skipped = []
    for number, answer in enumerate(exchange.answers):
        served = answer.request.served
        if not served:
            continue
        what = f"the served answer to {answer.request.name!r}"
        if reference is None:
            skipped.append(Skipped(Reason.UNSUPPORTED, what, "there is no reference to score it"))
            continue
        tokens = served[: max(0, min(MAX_SERVED, MAX_WITH_PROMPT - len(answer.prompt)))]
        if len(tokens) < len(served):
            why = f"at most {MAX_SERVED:,} are scored, and {MAX_WITH_PROMPT:,} with their prompt"
            skipped.append(Skipped(Reason.UNSUPPORTED, f"{what} past {len(tokens):,} tokens", why))
        if tokens:
            # `batch_of` wants logprobs of the device, which did not run these tokens.
            as_served = replace(answer, generated=tokens, logprobs={0: {0: 0.0}})
            try:
                batch = batch_of(number, as_served, exchange.checkpoint)
            except NoReference as error:
                skipped.append(Skipped(Reason.UNSUPPORTED, what, str(error)))
                continue
            scorers[batch] = _Scorer(reference, as_served)
    for group in in_groups(list(scorers)):
        assert reference is not None
        runs = [[Run(x.inputs, _scored(x), Noise(EXACT), scorers[x])] for x in group]
        for batch, failure in zip(group, reference.run_apart(runs), strict=True):
            if failure is not None:
                what = f"the served answer to {scorers[batch].answer.request.name!r}"
                skipped.append(Skipped(Reason.UNSUPPORTED, what, first_line(failure)))
    results = [scorer.result for scorer in scorers.values() if scorer.result is not None]
    return Judgement(skipped=skipped, served=results)


def _scored(batch: Batch) -> Tensor:
    """`[served tokens]`: the positions that predict them."""
    return torch.arange(batch.prompt_length - 1, len(batch.token_ids))
