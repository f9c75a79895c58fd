"""Telling a run that broke off from one that ended well, where its inserts are not in producing() blocks.

Each process that inserts by ops raises a counter in the container first, and lowers it as it ends well.
"""

import sys
import threading
import traceback
from types import FrameType

OPEN_WRITERS, FRESH_STARTS = 15, 14  # counters. The second rises whenever the first is set back to 0.


def child_frame() -> FrameType | None:
    """In a child of multiprocessing: the frame that runs its target, and comes to hold its exit code."""
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    for frame, _ in frames:
        if frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process":
            return frame
    return None


def is_ending_well(frame: FrameType | None) -> bool:
    """Whether this process, whose exit handlers are running, has not raised. `frame` is what `child_frame` gave."""
    if frame is None:
        return hasattr(sys, "ps1") or getattr(sys, "last_value", None) is None
    if isinstance(error := sys.exc_info()[1], SystemExit):  # before Python 3.12.4 the handlers run as it passes
        return error.code in (None, 0)
    return bool(frame.f_locals.get("exitcode") == 0)
