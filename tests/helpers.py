"""Real processes and threads for tests, and waiting on conditions."""

import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import pytest

import shmstage
from shmstage._broker.info import Snapshot

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
PATIENCE = 60
START_METHODS = ["fork", "spawn", "forkserver"]
KINDS = ["StagingArea", "FIFOQueue", "PaddingFIFOQueue", "MapStagingArea", "Queue"]
RINGS = [kind for kind in KINDS if kind != "MapStagingArea"]
started = []
"""The processes of the running test. Those still alive at its end are killed."""

no_sanitizer = pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer changes memory use")


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.002)
    return result


def waiters(container):
    return sum(len(peer.waits) for peer in container.stats().peers)


def wait_for_waiters(container, count=1):
    wait_until(lambda: waiters(container) == count)


def is_gone(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def segments():
    return os.listdir(os.environ["SHMSTAGE_DIR"])


def path_of(container):
    return Path(container._handle.address.path)


def snapshot(container):
    container.stats()
    return Snapshot.of(container._core)


def assert_sound(container):
    assert container._core.check() is None


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def blocked(container, function, *args, **kwargs):
    """Starts a call in a thread, and returns once it stands in line."""
    before = waiters(container)
    future = in_thread(function, *args, **kwargs)
    wait_for_waiters(container, before + 1)
    return future


def _report(pipe, function, args):
    try:
        pipe.send((function(*args), None))
    except BaseException as error:
        traceback.print_exc()
        pipe.send((None, error))


class Child:
    def __init__(self, function, *args, method="fork"):
        context = multiprocessing.get_context(method)
        self._answers, pipe = context.Pipe(duplex=False)
        self.process = context.Process(target=_report, args=(pipe, function, args))
        self.process.start()
        pipe.close()
        self.pid = self.process.pid
        started.append(self)

    def result(self):
        assert self._answers.poll(PATIENCE), "the child did not answer"
        value, error = self._answers.recv()
        self.wait()
        if error:
            raise error
        return value

    def wait(self):
        self.process.join(PATIENCE)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.wait()


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started.append(subprocess.Popen(list(map(str, command)), **pipes, **options))
    return started[-1]


set_up = ""  # code that each script begins with


def start_script(code, *args, prefix=(), **options):
    preamble = "import os, sys, time, numpy as np, pytest, shmstage\n" * ("pytest." in code)
    preamble = preamble or "import os, sys, time, numpy as np, shmstage\n"
    return start(*prefix, sys.executable, "-c", set_up + preamble + textwrap.dedent(code), *args, **options)


def finish(process, patience=PATIENCE):
    """Its output. It must succeed, and say nothing on stderr."""
    out, err = process.communicate(timeout=patience)
    assert (process.returncode, err) == (0, ""), out + err
    return out


def run_script(code, *args, **options):
    return finish(start_script(code, *args, **options))


def shmstage_command(*args, **options):
    return start(sys.executable, "-m", "shmstage", *args, **options)


def without_jobs(text):
    """A command's output, less the loaders and executors of other tests that `top` shows."""
    return re.split(r"\n?^pid +job ", text, flags=re.MULTILINE)[0]


def unshared(*flags):
    """A command prefix, or a skip where namespaces are not allowed."""
    prefix = ["unshare", *flags]
    if subprocess.run(["env", *prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip(f"needs the privilege to run `{' '.join(prefix)}`")
    return prefix


def small_shm(megabytes=64):
    """A command prefix that gives it a /dev/shm of its own, as in Docker."""
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && exec env -u SHMSTAGE_DIR "$@"'
    return [*unshared("-m"), "sh", "-c", mount, "sh"]


def assert_same(found, expected):
    """Equal in structure, dtype, shape and value."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "shape"):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert repr(found.tolist()) == repr(expected.tolist())
    else:
        assert found == expected


class Uniform:
    """Any kind of container behind one put and get, of a number and a payload that proves it whole."""

    def __init__(self, kind, capacity=None, **options):
        dtypes, self.kind = ["int64", "uint8"], kind
        self.container = {
            "StagingArea": lambda: shmstage.StagingArea(dtypes, capacity=capacity, **options),
            "FIFOQueue": lambda: shmstage.FIFOQueue(capacity, dtypes, **options),
            "PaddingFIFOQueue": lambda: shmstage.PaddingFIFOQueue(capacity, dtypes, [(), (-1,)], **options),
            "MapStagingArea": lambda: shmstage.MapStagingArea(dtypes, ordered=True, capacity=capacity, **options),
            "Queue": lambda: shmstage.Queue(capacity or 0, **options),
        }[kind]()

    def put(self, number, size=8, **options):
        self.insert(element(number, size), **options)

    def insert(self, values, **options):
        if self.kind == "MapStagingArea":
            self.container.put(values[0], values, **options)
        else:
            (self.container.enqueue if "FIFO" in self.kind else self.container.put)(values, **options)

    def take(self, **options):
        found = (self.container.dequeue if "FIFO" in self.kind else self.container.get)(**options)
        return found[1] if self.kind == "MapStagingArea" else found

    def get(self, **options):
        return number_of(self.take(**options))

    def drain(self):
        return [self.get(timeout=0) for _ in range(self.container.size())]

    def __iter__(self):
        return (number_of(found[1] if self.kind == "MapStagingArea" else found) for found in self.container)


def element(number, size=8):
    return number, np.full(size, number % 251, np.uint8)


def number_of(found):
    number, payload = found
    assert (payload == number % 251).all(), "torn"
    return int(number)


def fast_path_calls(container):
    """How many puts and gets have gone through the fast path."""
    seen = Snapshot.of(container._core)
    return seen.fast_path_puts, seen.fast_path_gets


def open_fast_path(u, spares=2, size=8):
    """Of an empty ring that has room for so many elements."""
    while not fast_path_calls(u.container)[0]:
        u.put(0, size), u.take()
    for _ in range(spares):
        u.put(0, size)
    u.drain()


def stop_when(child, condition):
    """Leaves the child stopped at a moment when the condition holds."""

    def caught():
        os.kill(child.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
        return condition() or os.kill(child.pid, signal.SIGCONT)

    wait_until(caught)


def churn(u, size):
    for number in itertools.count(1):
        u.put(number, size)
        u.take()


def keep_checking(u, _):
    while True:
        u.container._core.check()


def stopped_lock_holder(u, work=churn):
    child = Child(work, u, 9000)
    stop_when(child, lambda: snapshot(u.container).lock_holder)
    return child
