"""Runs under the build with faults: Python that detaches, raises or forks, wherever the binding can run it."""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import pickle
import signal
import struct
import threading
import traceback
import warnings

import numpy as np

import shmstage
from shmstage import ops
from tests.crash.faults import PythonPoint, faults
from tests.helpers import assert_sound, snapshot

SIZE, LOCK_OFFSET = 100_000, 128
RECORD = np.dtype([("a", "i8"), ("b", "f4")])
DTYPES, SHAPES = {"text": str, "small": RECORD, "large": "int64"}, {"text": (), "small": (), "large": (-1,)}
PLAIN = {"small": RECORD, "large": "int64"}
CHANGED_INPUT = (LookupError, ValueError, TypeError)


class InterruptedHereError(Exception):
    pass


def element(number, names=DTYPES):
    values = {"text": f"{number}" * 9, "small": np.array((number, 0), RECORD), "large": np.full(SIZE, number)}
    return {name: values[name] for name in names}


def is_whole(found, number):
    """For an element, or the first row of a batch."""
    values = found if isinstance(found, dict) else dict(zip(PLAIN, found, strict=True))
    return all(np.all(np.ravel(got)[:SIZE][: np.size(due)] == due) for got, due in paired(values, element(number)))


def paired(values, expected):
    return [(value, expected[name]) for name, value in values.items()]


def filled(container, as_list=False):
    for number in (1, 2):
        values = element(number, container.stats().dtypes or PLAIN)
        values = list(values.values()) if as_list else values
        container.put(number, values) if hasattr(container, "incomplete_size") else insert(container)(values)
    return container


def insert(container):
    return getattr(container, "put", None) or container.enqueue


def area():
    return filled(shmstage.StagingArea(DTYPES, SHAPES))


def plain_area():
    return filled(shmstage.StagingArea(PLAIN, {"small": (), "large": (SIZE,)}))


def open_area():
    return filled(shmstage.StagingArea(shared_name="open", if_exists="replace"), as_list=True)


def queue():
    return filled(shmstage.PaddingFIFOQueue(9, DTYPES, SHAPES))


def table():
    return filled(shmstage.MapStagingArea(DTYPES, SHAPES))


def take_the_lock_for_a_moment():
    """In the name of an idle handle, so that the next call has to wait for it."""
    trial = Trial.current
    if trial.child != 0:  # a forked child leaves the lock alone
        os.pwrite(trial.bystander._core.fd, struct.pack("Q", trial.bystander_id), LOCK_OFFSET)
        trial.timer = threading.Timer(0.002, os.pwrite, (trial.bystander._core.fd, bytes(8), LOCK_OFFSET))
        trial.timer.start()


def reserve(container, given):
    with container.reserve() as arrays:
        arrays["large"][:] = 3


def publish_behind_the_lock(container, given):
    with container.reserve() as arrays:
        arrays["large"][:] = 3
        take_the_lock_for_a_moment()


def fail_behind_the_lock(container, given):
    with contextlib.suppress(KeyError), container.producing():
        take_the_lock_for_a_moment()
        raise KeyError


def leased(lease):
    with lease as found:
        return found


def discard(container, given):
    container.discard(np.int8(2), or_next=True)


def broadcast():
    stream = shmstage.Broadcast(DTYPES, SHAPES)
    stream.subscription = stream.subscribe()
    return filled(stream)


def strided(given):
    given["large"] = np.full(2 * SIZE, 3, np.int32)[::2]
    return given


def in_list(given):
    given["list"] = [given.pop("small"), given.pop("large")]
    return given["list"]


def rows(given):
    return {name: np.stack([value, value]) if name != "text" else [value, value] for name, value in given.items()}


# How to make the container, and the call. What a call returns must be the first element.
CALLS = [
    (area, lambda c, given: c.put(given)),
    (area, lambda c, given: c.put(strided(given), timeout=1)),
    (plain_area, lambda c, given: given.pop("text") and c.put(given)),
    (open_area, lambda c, given: c.put(in_list(given))),
    (queue, lambda c, given: c.enqueue_many(rows(given))),
    (table, lambda c, given: c.put(np.int8(3), given)),
    (plain_area, reserve),
    (plain_area, publish_behind_the_lock),
    (area, fail_behind_the_lock),
    (area, lambda c, given: c.get()),
    (area, lambda c, given: c.get(copy=np.True_)),
    (area, lambda c, given: c.peek(0)),
    (area, lambda c, given: c.peek(5, timeout=0.002)),
    (area, lambda c, given: asyncio.run(c.aio.get())),
    (open_area, lambda c, given: c.get()),
    (open_area, lambda c, given: ops.unstage(["int8"], shared_name="open", timeout=0)),
    (queue, lambda c, given: c.dequeue_many(2, return_shapes=True)[0]),
    (queue, lambda c, given: c.dequeue_many(5, timeout=0.002)),
    (table, lambda c, given: c.get()[1]),
    (table, lambda c, given: c.get(1, ["text", "large"])[1]),
    (area, lambda c, given: c.peek(0, copy=False)),
    (area, lambda c, given: leased(c.lease())),
    (queue, lambda c, given: leased(c.lease_up_to(3, max_wait=0))),
    (broadcast, lambda c, given: c.subscription.get()),
    (table, discard),
    (area, lambda c, given: c.stats() and None),
    (area, lambda c, given: pickle.loads(pickle.dumps(c)).detach()),
]


def overwrite(container):
    """Frees every record that nobody holds, and fills its memory with another."""
    container.clear()
    names = container.stats().dtypes
    for number in range(70, 73):
        values = element(number, names or PLAIN)
        values = values if names else list(values.values())
        container.put(number, values) if hasattr(container, "incomplete_size") else insert(container)(values)
    container.clear()


class Trial:
    """One call, with an action at one of its points."""

    def __init__(self, make, call):
        self.container, self.given, self._call = make(), element(3), call
        self.other = pickle.loads(pickle.dumps(self.container))
        self.bystander = pickle.loads(pickle.dumps(self.container))
        self.bystander_id = snapshot(self.bystander).peers[-1].owner
        self.child = self.error = self.timer = None
        Trial.current = self

    def run(self, action, point):
        """Whether it had that many points."""
        points, thread = itertools.count(), threading.get_ident()

        @PythonPoint
        def at_point(is_own_thread):
            is_due = threading.get_ident() == thread and next(points) == point
            return (is_due and action(self, is_own_thread)) or 0

        expected = (shmstage.Error, InterruptedHereError, *(CHANGED_INPUT if action is collect else ()))
        faults.python_point = at_point
        try:
            try:
                found = self._call(self.container, self.given)
            finally:
                signal.pthread_sigmask(signal.SIG_BLOCK, [])  # which runs a handler that is still due
        except expected as error:
            found, self.error = None, error
        finally:
            faults.python_point = PythonPoint()
        assert found is None or is_whole(found, 1), found
        return next(points) > point


def collect(trial, is_own_thread):
    """A finalizer empties what the caller gave, changes its arrays, and detaches."""

    class Garbage:
        def __del__(self):
            for value in (*trial.given.values(), *trial.given.get("list", ())):
                if isinstance(value, np.ndarray) and value.ndim and value.flags.c_contiguous:
                    value.shape = (1,) * 63 + (-1,)
                    value.dtype = np.dtype([("x", "u1")])
            trial.given.get("list", []).clear()
            trial.given.clear()
            trial.container.detach()
            overwrite(trial.other)

    garbage = Garbage()
    garbage.circle = garbage
    del garbage
    gc.collect()


def interrupt(trial, is_own_thread):
    """A handler uses the same handle, and raises."""

    def handler(*_):
        trial.container.stats()
        raise InterruptedHereError

    signal.signal(signal.SIGUSR1, handler)
    return signal.SIGUSR1


def fork(trial, is_own_thread):
    """The child goes on with the call, but only once the parent has finished it and reused the memory."""
    if is_own_thread:
        trial.child = os.fork()
        if not trial.child:
            logging.disable()  # from Python 3.14 asyncio logs that its loop has gone in a child
            signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
            os.kill(os.getpid(), signal.SIGSTOP)
            signal.setitimer(signal.ITIMER_REAL, 0.2)  # a read that had taken nothing would now wait for ever


def one_point(make, call, action, point):
    trial, parent = Trial(make, call), os.getpid()
    try:
        reached = trial.run(action, point)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if os.getpid() != parent:
        os._exit(0)
    if trial.timer:
        trial.timer.join()
    if trial.child:
        os.waitpid(trial.child, os.WUNTRACED)
        overwrite(trial.other)
        os.kill(trial.child, signal.SIGCONT)
        assert os.waitpid(trial.child, 0)[1] == 0
    if action is interrupt and trial.error and "decode" in "".join(traceback.format_tb(trial.error.__traceback__)):
        assert (trial.other.size(), trial.other.stats().bytes_out) == (2, 0)
    trial.error = None
    assert_sound(trial.other)
    assert not snapshot(trial.other).views, (make, call, point)
    trial.other.unlink()
    return reached


def every_point(action):
    gc.freeze()
    warnings.filterwarnings("ignore", ".*dropped unsettled")  # by a handler that raises just as the call returns
    total = 0
    for make, call in CALLS:
        points = next(point for point in itertools.count() if not one_point(make, call, globals()[action], point))
        total += points
    return total


def failed_reads():
    """Each read that cannot allocate its result leaves the container as it was."""
    reads = [(area, "get"), (open_area, "get"), (queue, "dequeue"), (table, "get")]
    for make, name in reads:
        container = make()
        before = container.stats()
        faults.starves = True
        with contextlib.suppress(MemoryError):
            getattr(container, name)()
        faults.starves = False
        assert container.stats() == before
        found = getattr(container, name)()
        assert is_whole(found[1] if make is table else found, 1)
    return len(reads)
