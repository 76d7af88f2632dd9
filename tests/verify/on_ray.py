"""A user's script: verifies a pipeline on a Ray cluster of its own, sound and then faulty.

Run it in a new network namespace. The workers are on another node than the driver, so vLLM talks
to them over TCP, and a mount namespace hides the driver's temporary folder from them.
"""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "0,1",  # Ray counts no more GPUs than this lists.
}
_HIDING = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']


def serve_cluster():
    """Print the cluster's address, and run until the standard input has a line or closes."""
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even without a dashboard or statistics, that server asks the clouds' metadata services.
    mock.patch.object(Node, "start_api_server").start()
    mock.patch("ray._private.accelerators.get_all_accelerator_resource_names", set).start()
    cluster = Cluster()
    common = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True}
    cluster.add_node(**common)
    cluster.add_node(**common, num_gpus=2)
    print(cluster.address, flush=True)
    sys.stdin.readline()
    cluster.shutdown()


@contextlib.contextmanager
def cluster_without(hidden):
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as own:  # Sockets need short paths.
        command = [*_HIDING, hidden, sys.executable, "-m", __spec__.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        variables = os.environ | {"TMPDIR": own, "RAY_TMPDIR": own}
        with subprocess.Popen(command, env=variables, **pipes) as cluster:
            try:
                yield cluster.stdout
            finally:
                cluster.communicate("stop\n")


def main(model, folder):
    assert [name for _, name in socket.if_nameindex()] in ([], ["lo"])
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    private = Path(folder, "driver")
    private.mkdir()
    (private / "mark").touch()
    os.environ |= _VARIABLES
    with cluster_without(private) as addresses:
        tempfile.tempdir = str(private)
        from vllm import LLM

        import vllm_toy
        from tests.support.in_process import load_model_class
        from tests.verify.on_a_bed import summary
        from tests.verify.split_faults import EXTENSION

        load_model_class(model)
        os.environ["RAY_ADDRESS"] = addresses.readline().strip()
        llm = LLM(
            model,
            dtype="bfloat16",
            enforce_eager=True,
            max_model_len=256,
            max_num_seqs=4,
            max_num_batched_tokens=64,
            pipeline_parallel_size=2,
            distributed_executor_backend="ray",
            worker_extension_cls=EXTENSION,
        )
        found = {"workers_see_it": llm.collective_rpc("sees", args=(str(private / "mark"),))}
        found["sound"] = summary(vllm_toy.verify(llm, quick=True))
        llm.collective_rpc("plant", args=("too_large", "model.layers.0.mlp", 0, [0]))
        llm.collective_rpc("plant", args=("handover", "", 0, [0]))
        llm.collective_rpc("plant", args=("too_large", "model.layers.1.self_attn", 0, [1]))
        found["faulty"] = summary(vllm_toy.verify(llm, [list(range(10, 40))]))
        Path(folder, "found.json").write_text(json.dumps(found))
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve_cluster()
