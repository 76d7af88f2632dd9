"""Judges what an engine left, in any process and on any machine. It needs no vLLM."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vllm_toy.errors import InputError, ToyError
from vllm_toy.integration.coverage import is_causal
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.modules.case import private_names
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.device import return_freed_memory
from vllm_toy.reference.fingerprint import fingerprint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import NoReference, Source, own_error
from vllm_toy.reference.without_model import CheckpointWithoutModel
from vllm_toy.results.report import CONFIGURED, Report, nothing_answered, nothing_checked
from vllm_toy.results.skipped import Reason, Skipped
from vllm_toy.trace.engine_runs import RecordedRun, StoredCheckpoint
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.around import after_preprocessing, with_parts_around
from vllm_toy.verification.exchange import Answer, Exchange, Progress
from vllm_toy.verification.judging import Judging
from vllm_toy.verification.machine import all_cores
from vllm_toy.verification.self_comparison import ITSELF, with_self_comparison
from vllm_toy.verification.stored import answer_of, gap_of

_CHANGED = "the checkpoint changed on disk after the engine loaded it"
_NO_TWINS = Skipped(
    Reason.NO_TWINS,
    ITSELF,
    "the reference failed only after the engine had been asked; run it with --no-reference",
)


def judge_run(
    recorded: RecordedRun, save: Path | None, device: str = "cpu", progress: Progress | None = None
) -> Report:
    """Judge one engine with a reference on `device`. `save` is a folder for wrong parts' cases."""
    run = recorded.run
    if run.why_no_reference is not None:
        report = _judge_without_reference(recorded, run.why_no_reference)
    elif run.checkpoint is None or not run.answers:
        report = nothing_answered(run.model, run.device, run.dtype)
    else:
        try:
            with all_cores():
                report = _judge(recorded, run.checkpoint, save, device, progress)
        except NoReference as error:
            report = _judge_without_reference(recorded, str(error))
        finally:
            if device != "cpu":  # Another engine may follow.
                gc.collect()
                return_freed_memory(torch.device(device))
    parts = tuple(
        x if x.verdict == Verdict.UNCHECKED else replace(x, engines=(CONFIGURED,))
        for x in report.parts
    )
    report = replace(report, parts=parts, notes=(*report.notes, *run.notes))
    return report.with_skipped(map(gap_of, run.gaps))


def _judge(
    recorded: RecordedRun,
    stored: StoredCheckpoint,
    save: Path | None,
    device: str,
    progress: Progress | None,
) -> Report:
    checkpoint = _unchanged(stored)
    try:
        reference = ReferenceModel(checkpoint, stored.formats, device=device)
        answers = list(map(answer_of, recorded.run.answers))
        exchange = Exchange(checkpoint, answers, recorded, reference)
        report = after_preprocessing(
            exchange,
            lambda right: _judge_the_model(recorded, reference, right, save, progress),
            unjudged=Report(recorded.run.model, recorded.run.device, recorded.run.dtype),
        )
        return with_parts_around(report, exchange)
    finally:
        _unchanged(stored)  # The reference reads the files all along.


def _judge_without_reference(recorded: RecordedRun, why: str) -> Report:
    """Compare the engine with itself, and judge the parts around the model."""
    run = recorded.run
    report = nothing_checked(run.model, run.device, run.dtype, why)
    if run.checkpoint is None or not run.answers:
        return report
    try:
        checkpoint = _unchanged(run.checkpoint, CheckpointWithoutModel)
    except NoReference:
        return report
    answers = list(map(answer_of, run.answers))
    config = checkpoint.config.get_text_config()
    report = with_self_comparison(report, answers, config, run.checkpoint.formats.kv_cache)
    if run.why_no_reference is None and is_causal(config):
        report = report.with_skipped([_NO_TWINS])
    return with_parts_around(report, Exchange(checkpoint, answers, recorded))


def _judge_the_model(
    recorded: RecordedRun,
    reference: ReferenceModel,
    answers: Sequence[Answer],
    save: Path | None,
    progress: Progress | None,
) -> Report:
    run = recorded.run
    judging = Judging(reference, run.device, answers, progress)
    if run.why_parts_hidden is not None:
        return judging.outputs_only(run.why_parts_hidden)
    try:
        recordings = Recording.all_in(recorded.folder)
    except Exception as error:
        why = error if isinstance(error, ToyError) else own_error(error)
        return judging.parts_lost(run.why_parts_incomplete or str(why))
    return judging.with_parts(recordings, save, run.why_parts_incomplete)


def _unchanged(stored: StoredCheckpoint, kind: type[Checkpoint] = Checkpoint) -> Checkpoint:
    """Open the checkpoint, or raise `NoReference` if it is no longer the engine's."""
    try:
        checkpoint = kind(stored.source)
        what = _difference(checkpoint, stored)
    except ToyError as error:
        raise NoReference(f"{_CHANGED} ({error})") from None
    if what is not None:
        raise NoReference(f"{_CHANGED} (its {what})")
    return checkpoint


def _difference(checkpoint: Checkpoint, stored: StoredCheckpoint) -> str | None:
    found = fingerprint(checkpoint)
    return next((what for what in found if found[what] != stored.fingerprint.get(what)), None)


@dataclass(frozen=True)
class Location:
    """Where the user says that a stored run's checkpoint is, and whether its code may run."""

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    code_revision: str | None = None
    download_dir: str | None = None
    config_path: str | None = None
    tokenizer: str | None = None


def located(recorded: RecordedRun, location: Location) -> RecordedRun:
    """Point a stored run at the user's checkpoint, and refuse any other than the engine's."""
    run = recorded.run
    if run.checkpoint is None:
        return recorded
    _refuse_paths([answer.processor_options for answer in run.answers])
    stored = replace(run.checkpoint, source=_source(run.checkpoint.source, location))
    kind = Checkpoint if run.why_no_reference is None else CheckpointWithoutModel
    what = _difference(kind(stored.source), stored)
    if what is not None:
        had_own_config = what == "configuration" and run.checkpoint.source.config_path is not None
        hint = ", with --hf-config-path" if had_own_config else ""
        raise InputError(
            f"{location.model} is not the checkpoint that was recorded ({run.model}{hint}): "
            f"they differ in their {what}"
        )
    return recorded._replace(run=replace(run, model=location.model, checkpoint=stored))


def _source(stored: Source, location: Location) -> Source:
    """Join the two. A file may not run code, or choose what is downloaded and where that goes."""
    private = next(private_names(stored.overrides), None)
    if private is not None:
        raise InputError(f"a recording may not set {private} in the model's configuration")
    _refuse_paths(stored.processor_options)
    source = replace(stored, **vars(location), tokenizer_revision=None)
    if location.trust_remote_code:  # Then a revision would choose the code too.
        overrides = {name: x for name, x in stored.overrides.items() if name != "auto_map"}
        return replace(source, overrides=overrides)
    is_same_repository = location.model == stored.model and not Path(location.model).is_dir()
    if location.revision is None and is_same_repository:
        return replace(source, revision=stored.revision)
    return source


def _refuse_paths(processor_options: object) -> None:
    if any("/" in text for text in _texts(processor_options)):
        raise InputError("a recording may not give the model's processor a path or an address")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
