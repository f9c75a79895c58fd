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


def leave_the_network() -> bool:
    """Where it is allowed. Threads and processes that are started from now on see only a loopback."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return False
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    return True


def _start_far_node(address: str) -> "subprocess.Popen[bytes]":
    mount = 'mount -t tmpfs tmpfs /dev/shm && exec env -u SHMSTAGE_DIR RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 "$@"'
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", mount, "sh"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}", "--num-cpus=2"]
    start += ["--node-ip-address=127.0.0.2", '--resources={"far": 100}', f"--object-store-memory={STORE_BYTES}"]
    return subprocess.Popen([*apart, *start], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def running(two_nodes: bool) -> Iterator["subprocess.Popen[bytes] | None"]:
    """This node has the resource "near", and the second has "far". Killing what this yields kills the second.

    Call it in a process of its own, before Ray is imported.
    """
    if not leave_the_network() and two_nodes:
        raise PermissionError("a second node needs the privilege to make namespaces")
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=os.urandom(16).hex())
    import ray

    far = None
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:  # short, for sockets
        quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
        ray.init(
            "local", num_cpus=2, resources={"near": 100}, object_store_memory=STORE_BYTES, _temp_dir=directory, **quiet
        )
        try:
            far = _start_far_node(ray.get_runtime_context().gcs_address) if two_nodes else None
            while far and "far" not in ray.cluster_resources():
                if far.poll() is not None:
                    raise RuntimeError(f"the second node exited with code {far.returncode}")
                time.sleep(0.1)
            yield far
        finally:
            ray.shutdown()
            if far:
                far.kill()
                far.wait()
