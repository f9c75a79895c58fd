"""Helper processes: tying one to its parent, and saying how one ended."""

import ctypes
import os
import signal
import subprocess
import sys
from typing import Any

_PR_SET_PDEATHSIG, _PR_GET_DUMPABLE = 1, 3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}  # the user's own, which hold


def start_module(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[bytes]":
    """Runs a module's `main` as a separate program, which finds the same packages as this one."""
    path = [os.path.abspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*sys.argv[1:])"
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdin=subprocess.DEVNULL, **options)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends.

    It goes by the thread that started us, which must be the main one.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def is_dumpable() -> bool:
    """Whether other processes can open our descriptors in /proc. They cannot once this process has changed its user."""
    return bool(ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE) == 1)


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-exit_code, 'a real-time signal')} (signal {-exit_code})"


def reuse_freed_memory() -> None:
    """Has glibc keep freed memory.

    It would give each batch's samples back to the kernel, and fault their pages in again.
    """
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) and not os.environ.keys() & _MALLOC_SETTINGS:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
