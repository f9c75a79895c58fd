"""Kills a pool's workers and its template at random, while the program prints, imports and holds locks."""

import collections
import concurrent.futures
import contextlib
import gc
import importlib
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np
import psutil
from supervisor import Settings

import shmstage

TASKS_AHEAD, PATIENCE = 32, 30
TEMPLATE_SHARE = 0.02  # of the kills
_LOCK = threading.Lock()


def _busy_with_everything(output: Any) -> None:
    """Does what would hang a worker that was forked in the middle of it."""
    with _LOCK:
        print("progress " * 100, file=output, flush=True)
        sys.modules.pop("colorsys", None)
        importlib.import_module("colorsys")


def _task(number: int, size: int) -> Any:
    _busy_with_everything(sys.stdout)
    return number, np.full(size, number % 251, np.uint8)


def _resources() -> dict[str, int]:
    gc.collect()
    own = psutil.Process()
    return {"processes": len(own.children(recursive=True)), "threads": own.num_threads(), "descriptors": own.num_fds()}


class PoolRun:
    def __init__(self, kind: str, settings: Settings) -> None:
        self._settings, self._random = settings, random.Random(settings.seed)
        self._counts = collections.Counter[str]()
        self.longest_stall = 0.0  # a hang counts as a fault instead

    def _check(self, number: int, size: int, future: Any, ends: list[Any], may_break: bool) -> None:
        if not concurrent.futures.wait([future], PATIENCE).done:
            outcome = "hung"
        elif isinstance(error := future.exception(), shmstage.PeerLostError) and error.pid:
            outcome = "lost with its worker"
        elif error:
            outcome = "failed with its pool" if may_break and isinstance(error, BrokenProcessPool) else "wrong"
        else:
            found, array = future.result()
            outcome = "done" if found == number and len(array) == size and (array == number % 251).all() else "wrong"
        self._counts[outcome] += 1
        self._counts["ended twice"] += len(ends) > 1

    def _one_pool(self, is_over: Any) -> None:
        """Runs tasks through one pool, until its template has been killed and is missed."""
        under_way, has_template = collections.deque[Any](), True
        options = {"max_attempts": self._random.choice((1, 3)), "mp_context": multiprocessing.get_context("fork")}
        with shmstage.ProcessPoolExecutor(self._settings.processes // 2, **options) as executor:
            with contextlib.suppress(BrokenProcessPool):
                while not is_over():
                    while len(under_way) < TASKS_AHEAD:
                        number, size = self._random.getrandbits(32), self._random.choice(self._settings.sizes)
                        (future := executor.submit(_task, number, size)).add_done_callback((ends := []).append)
                        under_way.append((number, size, future, ends))
                    _busy_with_everything(sys.stdout)
                    with _LOCK:
                        has_template &= self._kill_one(executor)
                        time.sleep(self._random.uniform(0, 2 * self._settings.interval))
                    while under_way and (under_way[0][2].done() or len(under_way) == TASKS_AHEAD):
                        self._check(*under_way.popleft(), not has_template)
            self._counts["pools"] += 1
        for task in under_way:
            self._check(*task, not has_template)

    def _kill_one(self, executor: Any) -> bool:
        """Kills a worker that has started, or the template. It returns False for the latter."""
        if not (supervisor := executor._pool.supervisor):
            return True
        if self._random.random() < TEMPLATE_SHARE:
            supervisor._template.kill()
            self._counts["kills"] += 1
            return False
        number = self._random.randrange(len(supervisor.children))
        if supervisor.status.steps[number] and not (child := supervisor.children[number]).has_ended():
            child.kill(signal.SIGKILL)
            self._counts["kills"] += 1
        return True

    def report(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, counts = self._settings, self._counts
        with open(os.devnull, "w") as output, contextlib.redirect_stdout(output):
            self._one_pool(lambda: True)
            with shmstage.ProcessPoolExecutor(1) as executor:  # for what a process opens once
                executor.submit(int)
            del executor
            before, end = _resources(), time.monotonic() + settings.seconds

            def is_over() -> bool:
                return time.monotonic() > end and counts["kills"] >= settings.kills

            while not is_over():
                self._one_pool(is_over)
            left = {f"{name} left": count - before[name] for name, count in _resources().items()}
        faults = {name: counts.pop(name, 0) for name in ("hung", "wrong", "ended twice")}
        return dict(counts), faults | left
