"""`verify` and `assert_model_close`, on an engine that the caller has started."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_toy.integration.frontends import OfflineFrontend
from vllm_toy.reference.device import device_named
from vllm_toy.results.report import ExitCode, Report, conclude
from vllm_toy.trace.engine_runs import RecordedRun
from vllm_toy.verification.asking import EngineAsker
from vllm_toy.verification.exchange import DEFAULT_TIMEOUT, Watchdog
from vllm_toy.verification.judge_run import judge_run
from vllm_toy.verification.scratch import scratch_folder
from vllm_toy.verification.workload.users import Prompt, as_list

if TYPE_CHECKING:
    from PIL.Image import Image


def verify(
    llm: Any,
    prompts: Prompt | Iterable[Prompt] | None = None,
    *,
    images: Sequence["Image"] = (),
    also_built_in: bool = False,
    context: int | None = None,
    quick: bool = False,
    reference: bool = True,
    reference_device: str = "cpu",
    save: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Say whether this `vllm.LLM` computes its checkpoint's model, and if not, which part is wrong.

    `prompts` replace the built-in workload, unless `also_built_in`. `context` adds a prompt of that
    many tokens. `quick` sends only a few short built-in requests. `save` is a folder for the cases
    of wrong parts. An engine that gives no token for `timeout` seconds has stalled. The built-in
    workload empties the engine's prefix cache, and leaves all else as it was.

    Without a `reference`, or if transformers cannot be one, the engine is compared with itself.
    That can show a bug, and never passes.
    """
    device = str(device_named(reference_device))

    def ask_and_judge(why_no_reference: str | None) -> Report:
        asker = EngineAsker(
            OfflineFrontend(llm),
            Watchdog(timeout),
            judged_on=device,
            why_no_reference=why_no_reference,
        )
        with scratch_folder() as folder:
            run = asker.ask(folder, prompts, images, also_built_in, context, quick)
            return judge_run(RecordedRun(run, folder), None if save is None else Path(save), device)

    prompts = None if prompts is None else as_list(prompts)  # They may be needed twice.
    found = ask_and_judge(None if reference else "reference=False leaves it out")
    return ask_and_judge(found.why_no_reference) if found.lacks_twins else found


def assert_model_close(llm: Any, prompts: Prompt | Iterable[Prompt] | None = None) -> None:
    """Raise `AssertionError` if `verify` finds a bug, or can check too little to say."""
    __tracebackhide__ = True  # Makes pytest point at the caller.
    found = verify(llm, prompts)
    if conclude(found).exit_code != ExitCode.PASSED:
        raise AssertionError(str(found))
