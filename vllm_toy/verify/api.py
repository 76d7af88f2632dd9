"""`verify` and `assert_model_close`, on an engine that the caller has started."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_toy.errors import UnsupportedError
from vllm_toy.integration import verify_calls as calls
from vllm_toy.integration.checkpoint_facts import formats_of, source_of
from vllm_toy.oracle.finding import Verdict
from vllm_toy.oracle.parts.checkpoint import Checkpoint, NoReference
from vllm_toy.oracle.parts.reference import Reference
from vllm_toy.plugin import excluded_by_allowlist
from vllm_toy.trace.tape import Tape
from vllm_toy.verify import traits
from vllm_toy.verify.conclusion import nothing_checked
from vllm_toy.verify.engine_client import EngineClient, limits_of
from vllm_toy.verify.engine_facts import why_no_parts, why_nothing
from vllm_toy.verify.exchange import Answer, Progress
from vllm_toy.verify.judging import Judging
from vllm_toy.verify.result import Gap, Verification
from vllm_toy.verify.user_prompts import Prompt
from vllm_toy.verify.workload import Workload, build_workload

if TYPE_CHECKING:
    from PIL.Image import Image


def verify(
    llm: Any,
    prompts: Prompt | Iterable[Prompt] | None = None,
    *,
    images: Sequence["Image"] = (),
    also_built_in: bool = False,
    save: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    check_parts: bool = True,
) -> Verification:
    """Say whether this `vllm.LLM` computes its checkpoint's model, and if not, which part is wrong.

    `prompts` replace the built-in workload, unless `also_built_in`. `save` is a folder for the
    cases of wrong parts. The engine is left as it was.
    """
    if excluded_by_allowlist():
        raise UnsupportedError("VLLM_PLUGINS keeps vllm_toy out of the engine's workers")
    config = llm.llm_engine.vllm_config
    description = calls.Description(**llm.collective_rpc(calls.DESCRIBE)[0])
    try:
        why = why_nothing(config, description)
        if why is not None:
            raise NoReference(why)
        checkpoint = Checkpoint(source_of(config.model_config, config.load_config.download_dir))
        reference = Reference(checkpoint, formats_of(config, description))
        workload = build_workload(checkpoint, limits_of(llm), prompts, images, also_built_in)
        why_not = why_no_parts(config) if check_parts else "they were not asked for"
        with tempfile.TemporaryDirectory(prefix="vllm-toy-") as folder:
            if why_not is None:
                answers, why_not = _ask_and_record(llm, workload, progress, folder)
            else:
                answers = _ask(llm, workload, progress)
            gaps = [*workload.left_out, *_gaps(config, answers)]
            judging = Judging(reference, description.device, answers, progress, gaps)
            if why_not is not None:
                return judging.outputs_only(why_not)
            cases = None if save is None else Path(save)
            return judging.with_parts(Tape.all_in(Path(folder)), cases)
    except NoReference as error:
        dtype = str(config.model_config.dtype).removeprefix("torch.")
        return nothing_checked(config.model_config.model, description.device, dtype, str(error))


def assert_model_close(llm: Any, prompts: Prompt | Iterable[Prompt] | None = None) -> None:
    """Raise `AssertionError` if `verify` finds a bug, or can check too little to say."""
    __tracebackhide__ = True  # Makes pytest point at the caller.
    found = verify(llm, prompts)
    if found.verdict in (Verdict.BUG, Verdict.UNCHECKED):
        raise AssertionError(str(found))


def _ask(llm: Any, workload: Workload, progress: Progress | None) -> list[Answer]:
    client = EngineClient(llm)
    answers = []
    for done, wave in enumerate(workload.waves, start=1):
        answers += client.ask(wave)
        if progress is not None:
            progress("Running the engine", done, len(workload.waves))
    return answers


def _ask_and_record(
    llm: Any, workload: Workload, progress: Progress | None, folder: str
) -> tuple[list[Answer], str | None]:
    """Also return why the recording is of no use, if so."""
    try:
        problems = llm.collective_rpc(calls.START_RECORDING, args=(folder,))
        answers = _ask(llm, workload, progress)
    finally:
        late_problems = llm.collective_rpc(calls.STOP_RECORDING)
    problem = next(filter(None, [*problems, *late_problems]), None)
    return answers, problem and f"they could not be recorded ({problem})"


def _gaps(vllm_config: Any, answers: Sequence[Answer]) -> list[Gap]:
    gaps = []
    if vllm_config.lora_config is not None:
        why = "the reference has only the checkpoint's weights, so no request used one"
        gaps.append(Gap("LoRA adapters", why, bars_a_pass=True))
    if any(traits.CACHED_PREFIX in x.request.traits and not x.num_cached for x in answers):
        gaps.append(Gap(traits.CACHED_PREFIX, "the engine did not use its cache"))
    return gaps
