"""Judges what an engine left, in any process and on any machine. It needs no vLLM."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vllm_toy.errors import InputError, ToyError
from vllm_toy.oracle.modules.case import private_names
from vllm_toy.reference.checkpoint import Checkpoint
from vllm_toy.reference.device import return_freed_memory
from vllm_toy.reference.fingerprint import fingerprint
from vllm_toy.reference.model import ReferenceModel
from vllm_toy.reference.source import NoReference, Source, own_error
from vllm_toy.results.report import Report, nothing_answered, nothing_checked
from vllm_toy.trace.engine_runs import RecordedRun, StoredCheckpoint
from vllm_toy.trace.recording import Recording
from vllm_toy.verification.around import with_parts_around
from vllm_toy.verification.exchange import Answer, Exchange, Progress
from vllm_toy.verification.judging import Judging
from vllm_toy.verification.machine import all_cores
from vllm_toy.verification.stored import answer_of, gap_of

_CHANGED = "the checkpoint changed on disk after the engine loaded it"


def judge_run(
    recorded: RecordedRun, save: Path | None, device: str = "cpu", progress: Progress | None = None
) -> Report:
    """Judge one engine with a reference on `device`. `save` is a folder for wrong parts' cases."""
    run = recorded.run
    title = (run.model, run.device, run.dtype)
    if run.why_no_reference is not None:
        report = nothing_checked(*title, run.why_no_reference)
    elif run.checkpoint is None or not run.answers:
        report = nothing_answered(*title)
    else:
        try:
            with all_cores():
                report = _judge(recorded, run.checkpoint, save, device, progress)
        except NoReference as error:
            report = nothing_checked(*title, str(error))
        finally:
            if device != "cpu":  # Another engine may follow.
                gc.collect()
                return_freed_memory(torch.device(device))
    report = replace(report, notes=(*report.notes, *run.notes))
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
        report = _judge_the_model(recorded, reference, answers, save, progress)
        return with_parts_around(report, Exchange(checkpoint, answers, recorded, reference))
    finally:
        _unchanged(stored)  # The reference reads the files all along.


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


def _unchanged(stored: StoredCheckpoint) -> Checkpoint:
    """Open the checkpoint, or raise `NoReference` if it is no longer the engine's."""
    try:
        checkpoint = Checkpoint(stored.source)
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
    stored = replace(run.checkpoint, source=_source(run.checkpoint.source, location))
    what = _difference(Checkpoint(stored.source), stored)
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
    if any("/" in text for text in _texts(stored.processor_options)):
        raise InputError("a recording may not give the model's processor a path or an address")
    source = replace(stored, **vars(location), tokenizer_revision=None)
    if location.trust_remote_code:  # Then a revision would choose the code too.
        overrides = {name: x for name, x in stored.overrides.items() if name != "auto_map"}
        return replace(source, overrides=overrides)
    is_same_repository = location.model == stored.model and not Path(location.model).is_dir()
    if location.revision is None and is_same_repository:
        return replace(source, revision=stored.revision)
    return source


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
