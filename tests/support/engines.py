"""Real engines: in a script's way, and behind `vllm serve`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

import vllm_toy
from vllm_toy import plugin

ROOT = Path(__file__).parents[2]
PROBE = "tests.support.probe.Probe"
_START_SECONDS = 400


@contextlib.contextmanager
def offline(model, toy=None, **options):
    """`toy` holds the arguments of `enable`, or is None for stock vLLM."""
    if toy is not None:
        vllm_toy.enable(**toy)
    from vllm import LLM

    defaults = {
        "dtype": "float32",
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "worker_extension_cls": PROBE,
    }
    try:
        llm = LLM(str(model), **defaults | options)
    finally:
        plugin.enabled.clear()
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


class Server:
    def __init__(self, process, port, log):
        self.process, self._log = process, log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, messages, **body):
        return self.post(
            "/v1/chat/completions", messages=messages, **{"temperature": 0, "max_tokens": 4} | body
        )

    def complete(self, prompt, **body):
        return self.post(
            "/v1/completions", prompt=prompt, **{"temperature": 0, "max_tokens": 4} | body
        )

    def rpc(self, method, *args):
        response = self.http.post("/collective_rpc", json={"method": method, "args": args})
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return float(next(line for line in lines if line.startswith(f"{name} ")).split()[-1])

    def wait_until_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").status_code == 200:
                    return
            time.sleep(0.5)
        raise RuntimeError(f"The server did not start:\n{self.log[-6000:]}")

    def stop(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextlib.contextmanager
def running(command, port, log, **variables):
    with log.open("wb") as output:
        process = subprocess.Popen(
            [json.dumps(part) if isinstance(part, dict) else str(part) for part in command],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
        )
    server = Server(process, port, log)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def serve(model, log, *flags, launcher=None, probe=PROBE, **variables):
    """`launcher` is a bed's script, or None for the host platform."""
    port = free_port()
    vllm = [launcher, "vllm"] if launcher else [Path(sys.executable).with_name("vllm")]
    command = [
        *vllm,
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--worker-extension-cls",
        probe,
        *flags,
    ]
    if launcher:  # A spawned engine imports vLLM again. The beds' scripts still test that.
        variables = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} | variables
    return running(command, port, log, VLLM_SERVER_DEV_MODE="1", **variables)
