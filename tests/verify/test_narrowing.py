"""What failing requests share, and what restarts find."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.verify.results import request, verification
from vllm_toy.oracle.finding import Finding, Verdict
from vllm_toy.trace.engine_runs import EngineRun, RecordedRun, StoredAnswer
from vllm_toy.verification.engines import verify_in_engines
from vllm_toy.verification.launching import EngineFailed, EngineJob
from vllm_toy.verification.stored import codes_of
from vllm_toy.verification.switches import Switch, command_line, eager_flags, turned_off
from vllm_toy.verification.traits import Trait, shared_by_failures

EARLY = (0, 5)
MLP = "model.layers.0.mlp"
PATHS = [Trait.BATCHING, Trait.CACHED_PREFIX, Trait.CHUNKING, Trait.IMAGES]
OFF = {
    Switch.ASYNC_SCHEDULING: {"--no-async-scheduling"},
    Switch.GRAPHS: {"-cc.cudagraph_mode=NONE", "--enforce-eager"},
    Switch.COMPILATION: {"-cc.mode=0", "--enforce-eager"},
    Switch.PREFIX_CACHING: {"--no-enable-prefix-caching"},
}


def said(*requests):
    return " ".join(shared_by_failures(requests))


@given(st.lists(st.sets(st.sampled_from(PATHS)), max_size=8), st.sampled_from(PATHS))
def test_the_path_with_the_fault_is_named_and_none_that_passed(others, faulty):
    paths = [{faulty}, set(), *others]
    requests = [request(str(i), EARLY * (faulty in x), sorted(x)) for i, x in enumerate(paths)]
    assert [path for path in PATHS if path in said(*requests)] == [faulty]


def test_nothing_is_said_without_a_failure():
    assert shared_by_failures([request("a"), request("b")]) == ()


def test_two_paths_that_fail_only_together():
    both = PATHS[:2]
    text = said(request("a", EARLY, both), request("b", (), both[:1]), request("c", (), both[1:]))
    assert "batching together with a cached prefix" in text


def test_a_length():
    text = said(request("a", EARLY, length=129), request("b", length=128), request("c", length=5))
    assert "129 tokens or more (up to 128 pass)" in text


def test_decode_is_named_only_if_the_prompt_was_scored_and_right():
    assert "Only decode" in said(request("a", (20, 25)), request("b", (21,)))
    assert "Only decode" not in said(request("a", (19, 25)), request("b", (21,)))
    assert "Only decode" not in said(request("a", (20, 25), start=19))


def test_failures_with_nothing_in_common_are_named():
    text = said(request("a", EARLY, [Trait.BATCHING]), request("b", EARLY), request("c"))
    assert "(a; b), and no path or length" in text


@pytest.mark.parametrize(
    ("flags", "switch", "expected"),
    [
        ("--async_scheduling -tp 2", Switch.ASYNC_SCHEDULING, "-tp 2 --no-async-scheduling"),
        ("-sc.method ngram --seed -1 --speculative-config={}", Switch.SPECULATION, "--seed -1"),
        ("-cc.mode 3 -O2", Switch.COMPILATION, "-O2 -cc.mode=0"),
        (
            "--compilation-config.mode=3",
            Switch.GRAPHS,
            "--compilation-config.mode=3 --compilation-config.cudagraph_mode=NONE",
        ),
        ("--max-num-batched-tokens=64", Switch.CHUNKED_PREFILL, "--no-enable-chunked-prefill"),
    ],
)
def test_flags_in_any_spelling_are_turned_off(flags, switch, expected):
    assert turned_off(tuple(flags.split()), switch) == tuple(expected.split())


def test_the_rest_of_a_compilation_config_is_kept():
    name, value = turned_off(("-cc", '{"backend": "eager", "mode": 3}'), Switch.COMPILATION)
    assert (name, json.loads(value)) == ("-cc", {"backend": "eager", "mode": 0})


def test_an_eager_engine_does_not_speculate():
    assert eager_flags(("--spec-method", "ngram", "--no-enforce-eager")) == ("--enforce-eager",)


def test_a_printed_command_holds_no_token():
    line = command_line("my model", ("--hf-token", "secret", "-tp", "2"), ["--prompt=a b"])
    assert line == "vllm-toy verify 'my model' -tp 2 '--prompt=a b'"


def verified(engine, flags=(), narrows=True):
    """`engine` gives a job's report, the switches that were on, and why the parts were hidden."""
    reports = {}

    def launch(job, how):
        found, on, why_hidden = engine(job)
        answers = (StoredAnswer("first", (1,), 1, (1,), (2,), {}),)
        run = EngineRun("model", flags=job.flags, switches=codes_of(on), answers=answers)
        folder = Path(f"/nonexistent/{len(reports)}")
        reports[folder] = found
        return RecordedRun(replace(run, why_parts_hidden=why_hidden), folder)

    def judge(recorded, save):
        return reports[recorded.folder]

    return verify_in_engines(EngineJob("model", flags), launch, judge, None, narrows, ())


class Device:
    """Its outputs are wrong while all of `needs` are on. It cannot start with `fatal`."""

    def __init__(self, *needs, fatal=None, wrong_part=None):
        self.needs, self.fatal, self.wrong_part, self.jobs = needs, fatal, wrong_part, []

    def __call__(self, job):
        self.jobs.append(job)
        if self.fatal in job.flags:
            raise EngineFailed("vLLM stopped: no room")
        on = tuple(switch for switch, flags in OFF.items() if not flags & set(job.flags))
        is_faulty = set(self.needs) <= set(on)
        outputs = Verdict.BUG if is_faulty and not self.wrong_part else Verdict.ROUNDING
        if Switch.GRAPHS in on or Switch.COMPILATION in on or not job.check_parts:
            return verification(outputs, others=Verdict.UNCHECKED), on, "compiled"
        parts = {self.wrong_part: Verdict.BUG} if is_faulty else {}
        return verification(outputs, parts), on, None

    def verify(self, *flags, narrows=True):
        return verified(self, flags, narrows)


def cures(narrowed):
    return [trial.switch for trial in narrowed.trials if trial.cures]


@given(st.sets(st.sampled_from(list(OFF))))
def test_restarts_leave_on_just_what_the_fault_needs(needs):
    found, narrowed = Device(*needs).verify("-tp", "2")
    assert (found.verdict, set(cures(narrowed))) == ("bug", needs)
    flags = set(narrowed.command.split())
    assert {switch for switch, off in OFF.items() if not off & flags} == needs
    assert narrowed.command.startswith("vllm-toy verify model -tp 2")


def test_a_restart_that_fails_is_no_cure():
    _, narrowed = Device(Switch.GRAPHS, fatal="--no-async-scheduling").verify()
    assert (narrowed.trials[0].remark, cures(narrowed)) == ("vLLM stopped: no room", ["graphs"])
    assert "--no-async-scheduling" not in narrowed.command


def test_a_restart_without_the_failing_request_is_no_cure():
    failing = (verification(Verdict.BUG, traits=[Trait.CHUNKING]), (), None)
    passing = verification()
    shorter = replace(passing, requests=passing.requests[1:])
    for found, expected in ((passing, ["chunked prefill"]), (shorter, [])):
        engine = mock.Mock(side_effect=[failing, (found, (), None)])
        assert cures(verified(engine).narrowed) == expected


def test_a_fault_that_only_a_part_shows_is_narrowed_in_eager_mode():
    found, narrowed = Device(Switch.ASYNC_SCHEDULING, wrong_part="logits").verify()
    assert (found.first.name, cures(narrowed)) == ("logits", ["async scheduling"])
    assert "--enforce-eager" in narrowed.command


def test_a_second_engine_gives_the_parts_and_not_the_outputs():
    device = Device(Switch.GRAPHS)
    found, _ = device.verify(narrows=False)
    assert [job.flags for job in device.jobs] == [(), ("--enforce-eager",)]
    assert (found.verdict, found.outputs.verdict) == ("bug", "bug")
    assert [gap.reason for gap in found.unchecked] == ["only_eager"]
    assert {(x.verdict, x.engines) for x in found.parts} == {("rounding", ("eager",))}
    assert "Its outputs are right" in found.notes[-1]


def test_a_compiled_engine_that_shows_every_part_starts_once():
    engine = mock.Mock(return_value=(verification(), (Switch.GRAPHS,), None))
    assert (verified(engine).found.verdict, engine.call_count) == ("rounding", 1)


@pytest.mark.parametrize(
    ("in_eager_mode", "expected"),
    [
        (None, {MLP: ("configured",)}),
        (MLP, {MLP: ("eager", "configured")}),
        ("model.layers.0.self_attn", {"model.layers.0.self_attn": ("eager",)}),
        ("logits", {MLP: ("configured",), "logits": ("eager",)}),
    ],
)
def test_a_bug_of_a_compiled_engine_is_sought_in_an_eager_one_too(in_eager_mode, expected):
    compiled = verification(parts={MLP: Verdict.BUG}), (Switch.GRAPHS,), None
    eager = verification(parts={in_eager_mode: Verdict.BUG}), (), None
    found, _ = verified(mock.Mock(side_effect=[compiled, eager]), narrows=False)
    assert {x.name: x.engines for x in found.parts if x.verdict == "bug"} == expected
    assert ("depends on what that turns off" in found.notes[-1]) == (in_eager_mode is None)


def test_a_part_that_is_wrong_only_in_graphs_is_narrowed_as_configured():
    def engine(job):
        on = tuple(switch for switch, flags in OFF.items() if not flags & set(job.flags))
        return verification(parts={MLP: Verdict.BUG} if Switch.GRAPHS in on else {}), on, None

    assert cures(verified(engine).narrowed) == ["graphs"]


def test_a_sound_eager_engine_starts_once():
    device = Device(Switch.GRAPHS)
    found, narrowed = device.verify("--enforce-eager")
    assert (found.verdict, narrowed, len(device.jobs)) == ("rounding", None, 1)


def test_without_the_second_engine_there_is_no_pass():
    found, _ = Device(Switch.SPECULATION, fatal="--enforce-eager").verify()
    assert (found.verdict, found.outputs.verdict) == ("unchecked", "rounding")
    assert "no room" in found.unchecked[0].why


@pytest.mark.parametrize(
    ("configured", "expected"),
    [
        (Finding(Verdict.UNCHECKED), "unchecked"),
        (Finding(Verdict.BUG, relative_error=0.3), "unchecked"),
        (Finding(Verdict.BUG, relative_error=1.0), "bug"),
        (Finding(Verdict.BUG, ("non_finite",), relative_error=0.3), "bug"),
    ],
)
def test_a_compiled_engine_with_noisy_logprobs_neither_passes_nor_fails(configured, expected):
    compiled = replace(verification(others=Verdict.UNCHECKED), outputs=configured)
    eager = replace(verification(), outputs=Finding(Verdict.UNCHECKED, relative_error=0.25))
    results = [(compiled, (Switch.GRAPHS,), "compiled"), (eager, (), None)]
    found, _ = verified(mock.Mock(side_effect=results), narrows=False)
    assert found.verdict == expected
