"""Checks of the arguments that the pools have in common. Like the standard classes, they raise built-in types too."""

import os
from typing import Any

from shmstage._base.arguments import integer, refuse, seconds
from shmstage._pool.pool import MOST_WORKERS
from shmstage._workers.supervisor import can_start_workers


def count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(*refuse(name, value, "an integer").args)
    return integer(name, int(value), least=1)


def worker_count(name: str, value: Any) -> int:
    """By default, one for each core that this process may use."""
    if value is None:
        cores = getattr(os, "process_cpu_count", lambda: len(os.sched_getaffinity(0)))
        return min(cores() or 1, MOST_WORKERS)
    return integer(name, count(name, value), least=1, most=MOST_WORKERS)


def attempts(value: Any) -> int:
    return integer("max_attempts", value, least=1, most=1 << 20)


def time_limit(value: Any) -> float | None:
    if value is not None and not seconds("task_timeout", value):
        raise refuse("task_timeout", value, "more than 0 seconds, or None")
    return None if value is None else seconds("task_timeout", value)


def require_context(name: str, context: Any, initializer: Any) -> None:
    if not hasattr(context, "Process") or not can_start_workers(context):
        raise refuse(name, context, 'one such as multiprocessing.get_context("spawn")')
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
