"""The sampler's way from one step's evidence to a report, without an engine."""

import dataclasses
import re

import pytest
import torch

from tests.support.shadows import shadow_context
from tests.support.traces import toy, toy_json
from vllm_toy.oracle.sampler.evidence import evidence_of
from vllm_toy.oracle.sampler.records import SamplerSettings
from vllm_toy.plugin.metrics import _families
from vllm_toy.shadow.sampler import SamplerResults


def serve(folder, factor, tokens):
    """Draw at `factor` times the temperature, until the first failure. Return the counters."""
    checker = shadow_context(folder, []).checker
    with checker.writing() as writer:
        writer.write_manifest(dataclasses.replace(writer.manifest, checks_sampler=True))
    results = SamplerResults(checker)
    for _ in range(tokens):
        logits = 2 * torch.randn(320)
        token = int(torch.multinomial((logits / factor).softmax(0), 1))
        drawn = evidence_of(logits, SamplerSettings(), token, request="0", prompt=(), output=())
        results.add([drawn])
        if checker.status.sampler_causes:
            break
    checker.flush(1)
    checker.close()
    return checker.status


def test_a_sound_sampler_alone_earns_no_pass(tmp_path):
    serve(tmp_path, 1, 300)
    code, report = toy_json("report", tmp_path, "--min-coverage", 0)
    (part,) = report["parts"]
    assert (code, part["verdict"], part["rows"]) == (3, "rounding", 300)


@pytest.mark.parametrize(
    ("factor", "tokens", "cause"),
    [(1e-3, 100, "always_likeliest"), (1e3, 100, "temperature"), (1.2, 2000, "temperature")],
)
def test_wrong_probabilities_show_in_every_form_of_the_report(tmp_path, factor, tokens, cause):
    trace, page, junit = (tmp_path / name for name in ("trace", "report.html", "report.xml"))
    status = serve(trace, factor, tokens)
    code, report = toy_json("report", trace)
    assert (code, report["first"], report["parts"][0]["causes"]) == (1, "sampler", [cause])
    out = toy("report", trace, "--html", page, "--junit", junit)[1]
    assert "The first wrong part is sampler" in out
    assert 'title="sampler: bug"' in page.read_text()
    assert re.search(r'name="part sampler">\s*<failure', junit.read_text())
    assert "only in the sampler" in toy("reproduce", trace, "--out", tmp_path / "out")[2]
    series = {(x.name, *x.labels.values()): x.value for f in _families(status) for x in f.samples}
    assert series["vllm_toy_shadow_part_checks_total", "bug"] == 1

    # The counters keep the failure, if its record is lost.
    next(trace.glob("*/sampler.jsonl")).unlink()
    code, report = toy_json("report", trace)
    assert (code, "the sampler's checks of" in report["missing"][0]) == (1, True)
