"""Simulates samplers, to check the bound on false alarms and to see how soon faults are caught.

    python -m scripts.benchmarks.sampler [--runs 400]

The rows of logits are synthetic. The sampler here shares no code with the oracle.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scripts.benchmarks.measuring import print_hardware, print_table
from vllm_toy.oracle.sampler.evidence import evidence_of
from vllm_toy.oracle.sampler.records import Evidence, Phase, SamplerSettings
from vllm_toy.oracle.sampler.tally import Tally

VOCAB_SIZE = 256
ANSWER_LENGTH = 24
PLAIN = (SamplerSettings(),) * 4
MIXED = (
    SamplerSettings(),
    SamplerSettings(temperature=0.7, top_k=5),
    SamplerSettings(temperature=1.3, top_p=0.8),
    SamplerSettings(min_p=0.1, logit_bias={3: 4.0, 5: 3.0, 7: -9.0}),
    SamplerSettings(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=1.0),
    SamplerSettings(temperature=0, frequency_penalty=2.0, presence_penalty=2.0),
    SamplerSettings(allowed_token_ids=range(0, 64), bad_words_token_ids=[[1], [0, 2]], seed=1),
    SamplerSettings(top_k=20, top_p=0.9, min_p=0.02, min_tokens=12, all_stop_token_ids=[0]),
)


@dataclass(frozen=True)
class Sampler:
    """A sampler, which is sound unless `fault` names one of `FAULTS`."""

    fault: str = ""
    dtype: torch.dtype = torch.float32  # Of its arithmetic.
    drafts: bool = False

    def scores(self, logits: Tensor, settings: SamplerSettings, output: list[int]) -> Tensor:
        """Return the logits, `[vocab]`, after all settings."""
        if self.fault.startswith("no "):
            name = self.fault.removeprefix("no ")
            settings = replace(settings, **{name: getattr(SamplerSettings(), name)})
        scores = logits.to(self.dtype, copy=True)
        if settings.allowed_token_ids:
            scores[
                [x for x in range(len(scores)) if x not in settings.allowed_token_ids]
            ] = -torch.inf
        for *start, last in settings.bad_words_token_ids:
            if output[len(output) - len(start) :] == start:
                scores[last] = -torch.inf
        if len(output) < settings.min_tokens:
            scores[list(settings.all_stop_token_ids)] = -torch.inf
        for token, bias in settings.logit_bias.items():
            scores[token] += bias
        seen = output[:-1] if self.fault == "penalties lag" else output
        counts = torch.bincount(torch.tensor(seen, dtype=torch.long), minlength=len(scores))
        penalty = settings.repetition_penalty
        scores = scores.where(
            counts == 0, torch.where(scores > 0, scores / penalty, scores * penalty)
        )
        scores -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
        if settings.is_greedy:
            return scores
        factor = {"temperature 1.2": 1.2, "temperature 0.8": 0.8}.get(self.fault, 1)
        scores /= settings.temperature * factor
        if settings.min_p:
            probabilities = scores.softmax(-1)
            scores[probabilities < settings.min_p * probabilities.max()] = -torch.inf
        if settings.top_k > 0:
            top_k = settings.top_k + {"top_k + 1": 1, "top_k - 1": -1}.get(self.fault, 0)
            scores[scores < scores.topk(min(top_k, len(scores))).values[-1]] = -torch.inf
        if settings.top_p < 1:
            rising, order = scores.float().sort()
            scores[
                order[:-1][rising.softmax(-1).cumsum(-1)[:-1] <= 1 - settings.top_p]
            ] = -torch.inf
        return scores

    def choose(self, scores: Tensor, noise: Tensor, draft: int | None, chance: float) -> int:
        """Draw a token. `noise`, `[vocab]`, is exponential, and `chance` uniform."""
        probabilities = scores.float().softmax(-1)
        if self.fault == "always the likeliest":
            return int(scores.argmax())
        if self.fault == "uniform":
            probabilities = (probabilities > 0).float()
        if draft is not None:
            if chance < probabilities[draft] * (2 if self.fault == "accepts too often" else 1):
                return draft
            if self.fault != "redraws the draft":
                probabilities[draft] = 0
            if self.fault == "recovers the likeliest":
                return int(probabilities.argmax())
        return int((probabilities / noise).argmax())


# Each fault, with the batch that it is tried on and the cause that should come first.
FAULTS = {
    "temperature 1.2": (PLAIN, "temperature"),
    "temperature 0.8": (PLAIN, "temperature"),
    "uniform": (PLAIN, "temperature"),
    "always the likeliest": (PLAIN, "always_likeliest"),
    "same noise in all rows": (PLAIN, "shared_noise"),
    "same noise in all steps": (PLAIN, "shared_noise"),
    "top_k + 1": (MIXED, "truncation"),
    "top_k - 1": ((SamplerSettings(top_k=3),), "truncation"),
    "no top_p": (MIXED, "truncation"),
    "no min_p": (MIXED, "truncation"),
    "no logit_bias": (MIXED, "logit_bias"),
    "no presence_penalty": (MIXED, "penalty"),
    "no repetition_penalty": (MIXED[4:5], "penalty"),
    "penalties lag": (MIXED, "penalty"),
    "no allowed_token_ids": (MIXED, "token_mask"),
    "no bad_words_token_ids": (MIXED, "token_mask"),
    "no min_tokens": (MIXED, "token_mask"),
    "accepts too often": (PLAIN, "draft_acceptance"),
    "redraws the draft": (PLAIN, "draft_acceptance"),
    "recovers the likeliest": (PLAIN, "draft_acceptance"),
}


def with_fault(fault: str) -> Sampler:
    return Sampler(fault, drafts=FAULTS[fault][1] == "draft_acceptance")


def simulate(sampler: Sampler, batch: Sequence[SamplerSettings], seed: int) -> Iterator[Evidence]:
    """Decode batch after batch without end, from bfloat16 logits that follow Zipf's law."""
    generator = torch.Generator().manual_seed(seed)
    zipf = 12 - 1.5 * torch.arange(1, VOCAB_SIZE + 1).log()

    def exponential(source: torch.Generator = generator) -> Tensor:
        return torch.empty(VOCAB_SIZE).exponential_(generator=source)

    for wave in itertools.count():
        outputs: list[list[int]] = [[] for _ in batch]
        of_requests = [exponential() for _ in batch]
        streams = [
            generator if x.seed is None else torch.Generator().manual_seed(seed + (x.seed << 20))
            for x in batch
        ]
        for _ in range(ANSWER_LENGTH):
            of_step = exponential()
            peers: list[int] = []
            for row, (settings, output) in enumerate(zip(batch, outputs, strict=True)):
                logits = (zipf + torch.randn(VOCAB_SIZE, generator=generator)).bfloat16()
                scores = sampler.scores(logits, settings, output)
                shared = {
                    "same noise in all rows": of_step,
                    "same noise in all steps": of_requests[row],
                }
                noise = shared.get(sampler.fault, exponential(streams[row]))
                draft = int(torch.randint(3, (), generator=generator)) if sampler.drafts else None
                chance = float(torch.rand((), generator=generator))
                token = int(scores.argmax())
                if not settings.is_greedy:
                    token = sampler.choose(scores, noise, draft, chance)
                yield evidence_of(
                    logits,
                    settings,
                    token,
                    request=f"{wave}.{row}",
                    prompt=(),
                    output=output,
                    phase=Phase.DRAFTED if sampler.drafts else Phase.PLAIN,
                    draft=draft,
                    peers=peers,
                )
                output.append(token)
                peers += [token] if settings.seed is None else []


def until_failure(stream: Iterator[Evidence], limit: int) -> Tally:
    tally = Tally()
    for evidence in itertools.islice(stream, limit):
        tally.add(evidence)
        if tally.has_failed:
            break
    return tally


def peaks(stream: Iterator[Evidence], tokens: int) -> tuple[list[float], Tally]:
    """Return each bet's highest log wealth from a stake of 1, and a tally at a level of 1/2."""
    tally = Tally(false_alarms=0.5, horizon=tokens)
    wealth: dict[str, float] = {}
    highest: dict[str, float] = {}
    for evidence in itertools.islice(stream, tokens):
        tally.add(evidence)
        for name, value in evidence.log_e_values.items() if evidence.seed is None else ():
            wealth[name] = wealth.get(name, 0) + value
            highest[name] = max(highest.get(name, 0), wealth[name])
    return list(highest.values()), tally


SOUND = {
    "float32": (Sampler(), MIXED),
    "bfloat16": (Sampler(dtype=torch.bfloat16), MIXED),
    "with drafts": (Sampler(drafts=True), MIXED),
    "one seed for all": (Sampler(), (SamplerSettings(), *[SamplerSettings(seed=7)] * 7)),
}


def _false_alarms(runs: int, tokens: int = 200) -> None:
    levels = (0.3, 0.1, 0.01, 0.001)
    rows = []
    for name, (sampler, batch) in SOUND.items():
        results = [peaks(simulate(sampler, batch, seed), tokens) for seed in range(runs)]
        highest = torch.tensor([peak for each, _ in results for peak in each]).exp()
        shares = [f"{(highest >= 1 / level).float().mean():.2g}" for level in levels]
        rows.append([name, *shares, f"{sum(x.has_failed for _, x in results)} of {runs}"])
    print_table(["Sound sampler", *(f"Bets that fail at {x}" for x in levels), "Runs at 0.5"], rows)


def _detection(runs: int) -> None:
    rows = []
    for fault, (batch, cause) in FAULTS.items():
        tallies = [until_failure(simulate(with_fault(fault), batch, x), 5000) for x in range(runs)]
        tokens = [tally.judged for tally in tallies if tally.has_failed]
        named = sum(tally.finding().causes[:1] == (cause,) for tally in tallies)
        spread = f"{statistics.median(tokens):,.0f} ({max(tokens):,})" if tokens else ""
        rows.append([fault, f"{len(tokens)} of {runs}", spread, str(named)])
    print_table(["Fault", "Caught", "Tokens: median (most)", "Right cause first"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="of each sound sampler")
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    print_hardware()
    _false_alarms(runs)
    _detection(max(1, runs // 20))


if __name__ == "__main__":
    main()
