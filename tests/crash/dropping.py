"""Runs under the build with crash points: a kill at every step of an insert that drops the oldest."""

import itertools
import os
import signal

import psutil

import shmstage
from tests.crash.driver import is_killed_at, refused
from tests.crash.faults import faults
from tests.crash.scenarios import LARGE
from tests.helpers import Child, assert_sound, element, number_of, snapshot, wait_for_waiters, wait_until


def return_out_of_order(queue):
    for lease in [queue.lease(), queue.lease()]:
        lease.abort()


def claim(queue):
    """A reader that is stopped has claimed two elements, and three more follow."""
    queue.clear()
    faults.poll_interval = 600 * 10**9  # so that the claim does not lapse
    reader = Child(queue.dequeue_many, 2)
    wait_for_waiters(queue)
    wait_until(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_SLEEPING)
    os.kill(reader.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, reader.pid, os.WSTOPPED | os.WNOWAIT)
    for number in range(-2, 3):
        queue.enqueue(element(number))
    return reader


def use_the_fast_path(queue):
    for number in [*range(3)] * 8:
        queue.dequeue(), queue.enqueue(element(number))
    assert snapshot(queue).fast_path_puts


# What is done to a queue of 0, 1 and 2, the size of the element 3 that is then put, and the contents afterwards.
CASES = [
    (lambda queue: None, 8, [1, 2, 3]),
    (lambda queue: None, LARGE - 8, [3]),
    (return_out_of_order, 8, [1, 2, 3]),
    (use_the_fast_path, 8, [1, 2, 3]),
    (claim, 8, [1, 2, 3]),
]


def filled():
    shapes = [(), (-1,)]
    queue = shmstage.PaddingFIFOQueue(3, ["int64", "uint8"], shapes, memory_limit=LARGE, on_full="drop_oldest")
    for number in range(3):
        queue.enqueue(element(number))
    return queue


def what_is_left(queue):
    assert_sound(queue)
    queue.close()
    return list(map(number_of, queue)), queue.stats().dropped


def operations():
    points = 0
    for prepare, size, after in CASES:
        for step in itertools.count(1):
            reader = prepare(queue := filled())
            killed = is_killed_at(step, lambda: queue.enqueue(element(3, size)))  # noqa: B023
            assert_sound(queue)
            claimed = [-2, -1] if reader else []
            if reader:
                reader.kill()
            outcomes = [(claimed + [0, 1, 2], 0), (claimed + after, 4 - len(after))]  # noqa: RUF005
            assert what_is_left(queue) in (outcomes if killed else outcomes[1:]), (prepare, size, step)
            if not killed:
                break
            points += 1
    return points


def allocations():
    for step in itertools.count():
        queue = filled()
        _, raised = refused(step, lambda: queue.enqueue(element(3, LARGE - 8)))  # noqa: B023
        assert what_is_left(queue) == (([0, 1, 2], 0) if raised else ([3], 3))
        if not raised:
            return step
