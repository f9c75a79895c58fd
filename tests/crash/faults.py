"""The switches of the build with faults, which faults.h explains."""

import ctypes
import signal

from shmstage import _core

PythonPoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int)


class Faults(ctypes.Structure):
    _fields_ = (
        ("crash_in", ctypes.c_long),
        ("fail_in", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("no_rollback", ctypes.c_int),
        ("poll_interval", ctypes.c_uint64),
        ("slept", ctypes.c_uint64),
        ("longest_transaction", ctypes.POINTER(ctypes.c_uint64)),
        ("python_point", PythonPoint),
        ("starves", ctypes.c_int),
    )


faults = Faults.in_dll(ctypes.CDLL(_core.__file__), "faults")
faults.signal = signal.SIGKILL
