"""Telling a run that broke off from one that ended well, where its inserts are not in producing() blocks.

A handle that inserts by ops first raises a counter in the container. It lowers that as it, or its process, ends well.
"""

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from shmstage import _core

OPEN_WRITERS, FRESH_STARTS = 15, 14  # counters. The second rises whenever the first is set back to 0.
writers: dict[_core.Handle, "weakref.ref[Any]"] = {}  # the cores that have raised it, each with its Handle
at_exit: list[Callable[[], None]] = []  # are called once this process has given up its names
# In a child of multiprocessing: the frame that runs its target, and comes to hold its exit code.
_child_frame: list[FrameType] = []


def _find_child_frame() -> None:
    for frame, _ in traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0)):
        if frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process":
            return _child_frame.append(frame)


def has_raised() -> bool:
    """Whether an exception is passing, or has ended this process's work."""
    if error := sys.exc_info()[1]:
        return not isinstance(error, SystemExit) or error.code not in (None, 0)
    if _child_frame:
        return bool(_child_frame[0].f_locals.get("exitcode"))
    return not hasattr(sys, "ps1") and getattr(sys, "last_value", None) is not None


def begin(handle: Any) -> None:
    if not _child_frame:
        _find_child_frame()
    if writers.setdefault(handle.core, own := weakref.ref(handle, lambda _: None)) is own:
        handle.core.add_to_counter(OPEN_WRITERS, 1)


def _forget(core: _core.Handle) -> bool:
    if (reference := writers.pop(core, None)) and (handle := reference()):
        handle.is_writer = False
    return bool(reference)


def end(core: _core.Handle, *, is_well: bool) -> None:
    if _forget(core) and is_well and not core.unlinked:
        core.add_to_counter(OPEN_WRITERS, -1)


def end_all() -> None:
    for core in list(writers):
        end(core, is_well=True)


def _forget_in_child() -> None:
    _child_frame.clear()
    for core in list(writers):
        _forget(core)


os.register_at_fork(after_in_child=_forget_in_child)
