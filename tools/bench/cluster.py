"""A Ray cluster on this machine that reaches no network. A second node has a /dev/shm of its own."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
STORE_BYTES = 256 << 20
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes every address 127.0.0.1
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_period_ms": "500",
}


def _leave_the_network() -> None:
    """Where it is allowed. Threads and processes that are started from now on see only a loopback."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))


@contextlib.contextmanager
def head() -> Iterator[None]:
    """Call it in a process of its own, before Ray is imported."""
    _leave_the_network()
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=os.urandom(16).hex())
    import ray

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        options = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
        ray.init(
            "local",
            num_cpus=2,
            resources={"near": 100},
            object_store_memory=STORE_BYTES,
            _temp_dir=directory,
            **options,
        )
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def far_node() -> Iterator["subprocess.Popen[bytes]"]:
    """A node with the resource "far". Killing the process that this yields kills the whole node."""
    import ray

    mount = 'mount -t tmpfs tmpfs /dev/shm && exec env -u SHMSTAGE_DIR RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 "$@"'
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", mount, "sh"]
    start = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        "--block",
        "--num-cpus=2",
        "--node-ip-address=127.0.0.2",
    ]
    start += [f"--address={ray.get_runtime_context().gcs_address}", '--resources={"far": 100}']
    with subprocess.Popen([*apart, *start, f"--object-store-memory={STORE_BYTES}"], stdout=subprocess.DEVNULL) as node:
        try:
            while "far" not in ray.cluster_resources():
                if node.poll() is not None:
                    raise RuntimeError("the second node did not start. It needs the privilege to run unshare.")
                time.sleep(0.1)
            yield node
        finally:
            node.kill()
