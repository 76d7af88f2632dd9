"""Judges the tokenizer and the detokenizer: each must give exactly what transformers gives."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_toy.oracle.finding import Explanation, Finding, Verdict
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.text import Tokens, decoded_after, spelled, uses_mistral_common
from vllm_toy.results.report import CONFIGURED, DETOKENIZER, TOKENIZER, Judgement, PartResult
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.text import counted, listed
from vllm_toy.verification.exchange import Answer, Exchange
from vllm_toy.verification.recorded import common_length

_SHOWN_TOKENS = 6
_SHOWN_CHARACTERS = 24
_REPLACEMENT = "\ufffd"  # Stands for bytes that are no character.
_MAX_CHARACTER_BYTES = 4
_NO_TEXT = "no request gave the engine text, as with --quick, token ids or --skip-tokenizer-init"
_NO_SERVER_TEXT = "no request gave the server text; that needs its return_token_ids, and no --quick"
_SERVERS_OPTIONS = (
    "A server does not tell how it was started. If it has a --chat-template, "
    "--default-chat-template-kwargs, --chat-template-content-format or --tokenizer-mode, repeat "
    "that here before you blame it."
)


class Mismatch(NamedTuple):
    request: str
    explanation: Explanation


def judge_tokenizer(exchange: Exchange) -> Judgement:
    """Compare each prompt that the engine made of text or messages with transformers'."""
    answers = [x for x in exchange.answers if _was_text(x)]
    judged = [x for x in answers if x.request.expected]
    skipped = []
    if others := [repr(x.request.name) for x in answers if not x.request.expected]:
        why = "with the engine's options, transformers is not meant to write the same prompt"
        skipped.append(Skipped(Reason.UNSUPPORTED, f"the tokens of {listed(others)}", why))
    if not answers:
        skipped.append(_without_text("the tokenizer and the chat template", exchange))
    if not judged:
        return Judgement(skipped=skipped)
    mismatches = [
        Mismatch(answer.request.name, explanation)
        for answer in judged
        if (explanation := _wrong_prompt(answer, exchange.checkpoint)) is not None
    ]
    part = _part(TOKENIZER, "prompt", len(judged), mismatches, exchange)
    notes = list(_doubled_starts(judged, exchange.checkpoint.tokenizer))
    if mismatches and exchange.recorded is None:
        notes.append(_SERVERS_OPTIONS)
    return Judgement([part], skipped, notes)


def _was_text(answer: Answer) -> bool:
    body = answer.request.body
    return body is not None and ("messages" in body or isinstance(body.get("prompt"), str))


def _without_text(what: str, exchange: Exchange) -> Skipped:
    why = _NO_SERVER_TEXT if exchange.recorded is None else _NO_TEXT
    return Skipped(Reason.PATH_NOT_TAKEN, what, why)


def _part(
    name: str, noun: str, num_judged: int, mismatches: Sequence[Mismatch], exchange: Exchange
) -> PartResult:
    engines = () if exchange.recorded is None else (CONFIGURED,)
    total = counted(num_judged, noun)
    if not mismatches:
        finding = Finding(Verdict.ROUNDING, evidence=(f"Exactly as in transformers: {total}.",))
        return PartResult(name, name, finding, engines=engines)
    by_cause: dict[str, str] = {}
    for request, (cause, evidence) in mismatches:
        by_cause.setdefault(cause, f"In {request!r}, {evidence}")
    names = tuple(x.request for x in mismatches)
    count = f"Unlike transformers' in {len(names):,} of {total}: {listed(list(map(repr, names)))}."
    finding = Finding(Verdict.BUG, tuple(by_cause), evidence=(*by_cause.values(), count))
    return PartResult(name, name, finding, requests=names, engines=engines)


def _wrong_prompt(answer: Answer, checkpoint: Checkpoint) -> Explanation | None:
    made = answer.prompt
    accepted = answer.request.expected
    if made in accepted:
        return None
    if answer.request.media and any(_differs_in_media(made, x, checkpoint) for x in accepted):
        return None
    tokenizer = checkpoint.tokenizer
    start = tokenizer.bos_token_id
    if made[:1] == (start,) and made[1:] in accepted:
        bos = f"BOS ({tokenizer.bos_token!r}, id {start})"
        if made[1:2] == (start,):
            return Explanation(
                "double_bos",
                f"the prompt starts with {bos} once more than transformers'. The text already "
                "has it, so the tokenizer must not add it (add_special_tokens).",
            )
        return Explanation("special_tokens", f"the engine adds {bos}, and transformers does not.")
    if (start, *made) in accepted:
        return Explanation("special_tokens", f"the prompt lacks BOS ({tokenizer.bos_token!r}).")
    wanted = max(accepted, key=lambda tokens: common_length(made, tokens))
    at = common_length(made, wanted)
    is_same_text = spelled(tokenizer, made) == spelled(tokenizer, wanted)
    is_template = "messages" in (answer.request.body or ()) and not is_same_text
    before = f", after {spelled(tokenizer, made[max(0, at - _SHOWN_TOKENS) : at])!r}" if at else ""
    evidence = (
        f"the prompts first differ at token {at:,}{before}: the engine has "
        f"{_shown(tokenizer, made[at:])}, and transformers has {_shown(tokenizer, wanted[at:])}. "
        f"They have {len(made):,} and {len(wanted):,} tokens"
    )
    evidence += ", which spell the same text." if is_same_text else "."
    return Explanation("chat_template" if is_template else "tokenization", evidence)


def _differs_in_media(made: Tokens, wanted: Tokens, checkpoint: Checkpoint) -> bool:
    """Whether only the media's placeholders differ. Those are the part `preprocessing`."""
    placeholders = set(checkpoint.placeholder_ids.values())
    places = [[i for i, x in enumerate(tokens) if x in placeholders] for tokens in (made, wanted)]
    ours, theirs = places
    if len(ours) != len(theirs):
        return True
    if not ours:
        return False
    return (made[: ours[0]], made[ours[-1] :]) == (wanted[: theirs[0]], wanted[theirs[-1] :])


def _shown(tokenizer: Any, tokens: Tokens) -> str:
    first = tokens[:_SHOWN_TOKENS]
    return f"{spelled(tokenizer, first)!r} {list(first)}" if first else "nothing more"


def _doubled_starts(answers: Sequence[Answer], tokenizer: Any) -> Iterator[str]:
    """Point out a user's prompt that is wrong in itself, however rightly it was tokenized."""
    twice = (tokenizer.bos_token_id,) * 2
    names = [
        repr(x.request.name)
        for x in answers
        if x.logprobs and x.prompt[:2] == twice and x.prompt in x.request.expected
    ]
    if names:
        yield (
            f"These start with BOS twice, in transformers too, which harms many models: "
            f'{listed(names)}. Leave it out of the text, or send "add_special_tokens": false.'
        )


def judge_detokenizer(exchange: Exchange) -> Judgement:
    """Compare each answer's text with what transformers makes of the same tokens."""
    answers = [x for x in exchange.answers if x.pieces is not None or x.token_texts]
    if not answers:
        return Judgement(skipped=[_without_text("the detokenizer", exchange)])
    tokenizer = exchange.checkpoint.tokenizer
    mismatches = []
    judged = []
    undefined = []
    for answer in answers:
        if (explanation := _wrong_token_text(answer, tokenizer)) is not None:
            judged.append(answer)
            mismatches.append(Mismatch(answer.request.name, explanation))
            continue
        if answer.pieces is None:
            continue
        text = "".join(answer.pieces)
        accepted = _right_texts(answer, tokenizer)
        if text in accepted:
            judged.append(answer)
        elif not accepted or _has_no_single_text(answer, text, accepted[0], exchange.checkpoint):
            undefined.append(repr(answer.request.name))
        else:
            judged.append(answer)
            explanation = _wrong_text(answer, text, accepted[0], tokenizer)
            mismatches.append(Mismatch(answer.request.name, explanation))
    skipped = list(_not_reached(judged, tokenizer))
    if undefined:
        why = "it has broken characters, or special tokens that this tokenizer spells its own way"
        skipped.append(Skipped(Reason.UNSUPPORTED, f"the text of {listed(undefined)}", why))
    parts = [_part(DETOKENIZER, "text", len(judged), mismatches, exchange)] if judged else []
    return Judgement(parts, skipped)


def _wrong_token_text(answer: Answer, tokenizer: Any) -> Explanation | None:
    """Find a logprob whose text is not its token's. Releases differ in its leading spaces."""
    tokens = answer.prompt + answer.generated
    special = set(tokenizer.all_special_ids)

    @functools.cache
    def alone(token: int) -> str:
        return spelled(tokenizer, [token])

    def is_right(text: str, token: int, before: Tokens) -> bool:
        if _REPLACEMENT not in alone(token):
            return _same_letters(text, alone(token)) or (not text and token in special)
        # It may spell the character that it completes, and nothing of whole tokens before it.
        pieces = [*itertools.takewhile(lambda x: _REPLACEMENT in alone(x), reversed(before))][::-1]
        wholes = (spelled(tokenizer, [*pieces[at:], token]) for at in range(len(pieces) + 1))
        return any(_letters(whole).endswith(_letters(text)) for whole in wholes)

    for position, row in sorted(answer.token_texts.items()):
        before = tokens[: position + 1][-_MAX_CHARACTER_BYTES:]
        for token, text in row.items():
            if not is_right(text, token, before):
                kind = "prompt's" if position < len(answer.prompt) - 1 else "answer's"
                return Explanation(
                    "logprob_text",
                    f"the {kind} logprobs for position {position + 1:,} call the token {token} "
                    f"{text[:_SHOWN_CHARACTERS]!r}, and transformers writes {alone(token)!r}.",
                )
    return None


def _letters(text: str) -> str:
    return "".join(text.replace(_REPLACEMENT, "").split())


def _stops(answer: Answer) -> list[str]:
    stop = answer.request.sampling.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def _decoded(answer: Answer, tokens: Tokens, tokenizer: Any) -> list[str]:
    """Decode tokens. An engine may hold back the last ones, if they end inside a character."""
    skips = answer.request.sampling.get("skip_special_tokens", True)
    texts = []
    for length in range(len(tokens), -1, -1):
        text = decoded_after(tokenizer, answer.prompt, tokens[:length], skips)
        if text is not None:
            texts.append(text)
        if text is None or not text.endswith(_REPLACEMENT):
            break
    return texts[::-1]


def _cuts(answer: Answer, text: str, tokenizer: Any) -> list[str]:
    """Cut a text at each stop string in it, the earliest first."""
    sampling = answer.request.sampling
    protected = _decoded(answer, answer.generated[: sampling.get("min_tokens", 0)], tokenizer)
    start = len(protected[0]) if protected else 0
    keeps = sampling.get("include_stop_str_in_output", False)
    cuts = []
    for stop in _stops(answer):
        at = text.find(stop, max(0, start - len(stop) + 1))
        if at >= 0:
            cuts.append(text[: at + len(stop) if keeps else at])
    return sorted(cuts, key=len)


def _right_texts(answer: Answer, tokenizer: Any) -> list[str]:
    """The texts that the answer may have, the usual one first."""
    sampling = answer.request.sampling
    tokens = answer.generated
    whole = _decoded(answer, tokens, tokenizer)
    if not whole:
        return []
    cuts = _cuts(answer, whole[0], tokenizer)
    is_stop_token = tokens[-1] in sampling.get("stop_token_ids", ())
    if answer.finish_reason == "stop" and not sampling.get("ignore_eos", True):
        is_stop_token |= not cuts or tokens[-1] in tokenizer.all_special_ids  # Any EOS.
    if is_stop_token and not sampling.get("include_stop_str_in_output"):
        whole = _decoded(answer, tokens[:-1], tokenizer)
        cuts = _cuts(answer, whole[0], tokenizer) if whole else []
    return cuts or whole


def _has_no_single_text(answer: Answer, text: str, wanted: str, checkpoint: Checkpoint) -> bool:
    """Whether decoding token by token may rightly differ from decoding all at once."""
    if _REPLACEMENT in wanted:
        return True
    tokenizer = checkpoint.tokenizer
    sampling = answer.request.sampling
    has_own_spaces = not getattr(tokenizer, "is_fast", False) or not sampling.get(
        "spaces_between_special_tokens", True
    )
    if uses_mistral_common(checkpoint):  # vLLM keeps those of tools and thinking, and no others.
        special = set(tokenizer.all_special_ids) & set(answer.generated)
        keeps = not sampling.get("skip_special_tokens", True)
        return bool(special if keeps else special - {tokenizer.eos_token_id})
    has_added = bool(tokenizer.added_tokens_decoder.keys() & {*answer.generated, answer.prompt[-1]})
    return has_own_spaces and has_added and _same_letters(text, wanted)


def _same_letters(first: str, second: str) -> bool:
    return "".join(first.split()) == "".join(second.split())


def _wrong_text(answer: Answer, text: str, wanted: str, tokenizer: Any) -> Explanation:
    sampling = answer.request.sampling
    at = common_length(text, wanted)
    start = max(0, at - _SHOWN_CHARACTERS // 2)
    ours, theirs = (x[start : at + _SHOWN_CHARACTERS] for x in (text, wanted))
    subject = "the streamed pieces add up to" if answer.request.streams else "the engine wrote"
    where = f"from character {start:,} on, " if start else ""
    evidence = f"{where}{subject} {ours!r}, and transformers writes {theirs!r}"
    if len(answer.generated) <= _SHOWN_TOKENS:
        evidence += f" for the tokens {list(answer.generated)}"
    stops = _stops(answer) or sampling.get("stop_token_ids")
    either_way = (
        decoded_after(tokenizer, answer.prompt, answer.generated, x) for x in (False, True)
    )
    if stops and at == min(len(text), len(wanted)):
        return Explanation("stop_cut", f"{evidence}, when it is to stop at {stops[:4]!r}.")
    if text in either_way:
        skips = sampling.get("skip_special_tokens", True)
        return Explanation("special_tokens", f"{evidence}, with skip_special_tokens={skips}.")
    if _REPLACEMENT in text or not wanted[at : at + 1].isascii():
        return Explanation("split_character", f"{evidence}.")
    return Explanation(
        "whitespace" if _same_letters(text, wanted) else "unexplained", f"{evidence}."
    )


def _not_reached(answers: Sequence[Answer], tokenizer: Any) -> Iterator[Skipped]:
    def is_cut(answer: Answer) -> bool:
        texts = _decoded(answer, answer.generated, tokenizer)
        return bool(texts and _cuts(answer, texts[0], tokenizer))

    def has_split_character(answer: Answer) -> bool:
        tokens = answer.generated
        return any(
            _REPLACEMENT in spelled(tokenizer, tokens[at : at + 1])
            and _REPLACEMENT not in spelled(tokenizer, tokens[at : at + length])
            for at in range(len(tokens))
            for length in range(2, _MAX_CHARACTER_BYTES + 1)
        )

    special = set(tokenizer.all_special_ids)
    reached = {
        "a character split over tokens": any(map(has_split_character, answers)),
        "a special token": any(special.intersection(x.generated) for x in answers),
        "a stop string": any(map(is_cut, answers)),
        "the texts of logprobs": any(any(x.token_texts.values()) for x in answers),
        "streaming": any(x.request.streams for x in answers),
    }
    if missed := [what for what, is_reached in reached.items() if not is_reached]:
        what = f"the detokenizer with {', '.join(missed)}"
        yield Skipped(Reason.PATH_NOT_TAKEN, what, "no answer had that")
