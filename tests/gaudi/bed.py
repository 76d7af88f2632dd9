"""Starts commands and servers on the Gaudi bed."""

import contextlib
import dataclasses
import os
import subprocess
from pathlib import Path

from tests.support.engines import ROOT, Server, serve
from tests.support.traces import new_records

LAUNCHER = ROOT / "scripts" / "gaudi_bed.sh"
PROBE = "tests.gaudi.probe.Probe"
# Small blocks let short prompts span several.
BLOCK_SIZE = 16
WINDOW = 3 * BLOCK_SIZE
# The generated checkpoints in the Hugging Face format have none.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ '[IMG]' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endfor %}"
)


def run(*command, cwd=None, **variables):
    return subprocess.run(
        [LAUNCHER, *map(str, command)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def serving(model, log, *flags, **variables):
    """`vllm serve` with the probe. Later flags override earlier ones."""
    small = ["--max-model-len", 1024, "--max-num-seqs", 8]
    variables = {"GAUDI_BED_CACHE_GIB": "0.02"} | variables
    return serve(model, log, *small, *flags, launcher=LAUNCHER, probe=PROBE, **variables)


@dataclasses.dataclass
class Shadowed:
    server: Server
    trace: Path

    @contextlib.contextmanager
    def recording(self, fault=None, module=""):
        """Yields the list of the block's records. `fault` names a planter in faults.py."""
        with contextlib.ExitStack() as stack:
            if fault is not None:
                self.server.rpc("plant", fault, module)
                stack.callback(self.server.rpc, "unplant")
            with new_records(self.trace) as records:
                yield records


@contextlib.contextmanager
def shadowed(model, folder, *flags, graphs=False, budget="all", **variables):
    """A server with the plugin, which by default runs eagerly and checks every call."""
    trace = folder / "trace"
    toy = ["--plugin", "vllm_toy", "--toy-shadow", trace, "--toy-shadow-budget", budget]
    toy += [] if graphs else ["--no-toy-shadow-graphs"]
    with serving(model, folder / "log", *toy, *flags, **variables) as server:
        yield Shadowed(server, trace)


def bugs(records):
    """By layer, the likeliest causes of its bugs."""
    causes = {}
    for record in records:
        if record.finding.verdict == "bug":
            causes.setdefault(record.layer, set()).update(record.finding.causes[:1])
    return causes
