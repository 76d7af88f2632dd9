"""The harness of the benchmark of public bugs."""

import contextlib
import dataclasses
import os

import pytest

from scripts.benchmarks.public_bugs import trials
from scripts.benchmarks.public_bugs.__main__ import main
from scripts.benchmarks.public_bugs.catalogue import ENTRIES
from scripts.benchmarks.public_bugs.tables import Outcome, outcome_of
from scripts.benchmarks.public_bugs.trials import OUTPUTS, Result

NAME = "chat-double-bos"
SOUND = Result("twin", proof=[1, 9], verdict="rounding")


def bug_in(*parts):
    return {"verdict": "bug", "wrong": dict.fromkeys(parts, "")}


@pytest.mark.parametrize(
    ("faulty", "twin", "outcome"),
    [
        (bug_in("tokenizer", OUTPUTS), {}, Outcome.RIGHT_PART),
        (bug_in("detokenizer"), {}, Outcome.CAUGHT),
        (bug_in(OUTPUTS), {}, Outcome.CAUGHT),
        (bug_in("tokenizer"), bug_in("tokenizer", "sampler"), Outcome.AS_THE_TWIN),
        (bug_in("preprocessing", "tokenizer"), bug_in("preprocessing"), Outcome.RIGHT_PART),
        (bug_in("tokenizer") | {"proof": [1, 9]}, {}, Outcome.NOT_LIVE),
        ({"unchecked": ["Not checked: the chat template."]}, {}, Outcome.GAP_NAMED),
        ({"unchecked": ["Not checked: the detokenizer."]}, {}, Outcome.PASSED),
        ({"verdict": "precision_loss"}, {}, Outcome.PASSED),
        ({"verdict": "unchecked"}, {}, Outcome.NOT_JUDGED),
        ({"verdict": "bug"}, {"error": "It did not start."}, Outcome.ERROR),
    ],
)
def test_a_bug_counts_only_if_it_is_live_and_its_twin_lacks_the_finding(faulty, twin, outcome):
    faulty = dataclasses.replace(SOUND, **{"proof": [1, 1, 9]} | faulty)
    assert outcome_of(ENTRIES[NAME].case, faulty, dataclasses.replace(SOUND, **twin)) == outcome


def test_there_are_fifty_cases_and_twenty_are_held_out():
    cases = [entry for entry in ENTRIES.values() if entry.case and not entry.bug.waits_for]
    assert len(cases) >= 50
    assert sum(entry.is_held_out for entry in cases) >= 20


@pytest.mark.engine
def test_a_run_outlives_a_crash_and_resumes(tmp_path, capsys, monkeypatch):
    @contextlib.contextmanager
    def crash(llm):
        yield os._exit(7)

    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # Or `main` would set it for good.
    path = tmp_path / "results.jsonl"
    twin, faulty = trials.trials_of(NAME)
    crashing = trials.Trial("crash", twin.setup, crash, is_patched_at_start=True)
    trials.run([crashing, twin, faulty], path, only_proofs=True)
    results = trials.read(path)
    assert results["crash"].error == "The engine's process ended with code 7."
    assert results[NAME].proof == [1, *results[twin.name].proof]

    stored = path.read_text()
    assert main([NAME, "--proofs", "--results", str(path)]) == 0
    assert path.read_text() == stored
    assert "| development | undone | live |" in capsys.readouterr().out
