import contextlib
import io
import json
import time

from vllm_toy import load_trace
from vllm_toy.cli.main import main


def toy(*arguments):
    """Run `vllm-toy`, and return its exit code, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), err.getvalue()


def toy_json(*arguments):
    code, out, err = toy(*arguments, "--json")
    assert out, err
    return code, json.loads(out)


@contextlib.contextmanager
def new_records(trace):
    """Afterwards the list holds the records that were added meanwhile."""
    records, start = [], time.time()
    time.sleep(0.002)
    yield records
    records += [record for record in load_trace(trace) if record.time > start]


def blamed(records):
    """By layer, the likeliest causes of its failed checks."""
    causes = {}
    for record in records:
        if record.finding.verdict != "rounding":
            causes.setdefault(record.layer, set()).update(record.finding.causes[:1])
    return causes
