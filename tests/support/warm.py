"""A stand-in for `python` that forks from one process which has imported vLLM already.

An engine's start is mostly imports, so each start after the first takes a few seconds.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback

_PRELOADED = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.qwen3",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "vllm_toy.host.worker",
)
# It hands over its streams, and ends as the forked process does.
_CLIENT = """#!{python} -S
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
socket.send_fds(server, [json.dumps([sys.argv, dict(os.environ)]).encode()], [0, 1, 2])
code = int(server.recv(16))
sys.exit(code) if code >= 0 else os.kill(os.getpid(), -code)
"""


@contextlib.contextmanager
def warm_python(folder):
    """Yields the path of a program that takes `-m MODULE`, as `python` does."""
    address = f"\0vllm-toy-tests-{os.getpid()}"
    program = folder / "python"
    program.write_text(_CLIENT.format(python=sys.executable, address=address))
    program.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen([sys.executable, "-m", __name__], stdin=listener)
    try:
        subprocess.run([program, "-m", "keyword"], check=True)  # Returns once it is warm.
        yield str(program)
    finally:
        server.kill()
        server.wait()


def _run_module(argv, variables, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.environ.update(variables)
    sys.modules["tempfile"].tempdir = None
    sys.argv = argv[argv.index("-m") + 1 :]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def _supervise(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, _, _ = socket.recv_fds(client, 2**20, 3)
    child = os.fork() or _run_module(*json.loads(request), streams)

    def end_group():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)

    threading.Thread(target=lambda: (client.recv(1), end_group()), daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    end_group()
    with contextlib.suppress(OSError):
        client.sendall(str(code).encode())
    os._exit(0)


def _serve():
    listener = socket.socket(fileno=0)
    for module in _PRELOADED:
        importlib.import_module(module)
    if not sys.modules["torch"].cuda.is_available():
        # Even without a GPU, torch says so after a fork, and vLLM would then spawn its engine.
        sys.modules["torch"].cuda._is_in_bad_fork = lambda: False
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        with client:
            if not os.fork():
                _supervise(client)


if __name__ == "__main__":
    _serve()
