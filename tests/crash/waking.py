"""Runs under the build with faults, which can stop sleepers from polling and adds up how long they have slept."""

import asyncio
import contextlib
import os
import signal
from types import NoneType

import numpy as np

import shmstage
from tests.crash.faults import faults
from tests.helpers import KINDS, Child, Uniform, blocked, element, in_thread, stopped_lock_holder, wait_until

SECOND = 10**9
PATIENCE = 20


def ends(future, error=NoneType):
    assert isinstance(future.exception(PATIENCE), error), future


def named(kind, capacity=None):
    """A private Queue's close ends no stream."""
    return Uniform(kind, capacity, shared_name="waking", temporary=True, if_exists="replace")


def full(kind):
    u = named(kind, 1)
    u.put(0)
    return u


def a_put_wakes_a_reader(kind):
    u = Uniform(kind)
    for size in (8, 100_000):
        reader = blocked(u.container, u.get)
        u.put(1, size)
        ends(reader)


def a_get_or_a_clear_wakes_a_writer(kind):
    u = full(kind)
    for number, make_room in enumerate((u.get, u.container.clear), 1):
        writer = blocked(u.container, u.put, number)
        make_room()
        ends(writer)


def a_close_wakes_every_reader(kind):
    u = named(kind)
    readers = [blocked(u.container, u.get) for _ in range(20)]  # more than one visit can remember
    u.container.close()
    for reader in readers:
        ends(reader, shmstage.OutOfRangeError)


def a_cancel_a_detach_or_an_unlink_wakes_a_writer(kind):
    for action in (lambda c: c.close(True), lambda c: c.detach(), lambda c: c.unlink()):
        u = full(kind)
        writer = blocked(u.container, u.put, 1)
        action(u.container)
        ends(writer, shmstage.CancelledError)


def a_failed_producer_wakes_a_reader(kind):
    u = Uniform(kind)
    reader = blocked(u.container, u.get)
    with contextlib.suppress(KeyError), u.container.producing():
        raise KeyError
    ends(reader, shmstage.PeerLostError)


def a_put_wakes_an_event_loop(kind):
    u = Uniform(kind)
    reader = blocked(u.container, asyncio.run, u.container.aio.dequeue() if "FIFO" in kind else u.container.aio.get())
    u.put(1)
    ends(reader)


def a_put_or_a_close_wakes_a_watcher(kind):
    if kind in ("StagingArea", "MapStagingArea"):
        u = Uniform(kind)
        served, refused = (blocked(u.container, u.container.peek, place) for place in (1, 5))
        u.put(0), u.put(1)
        ends(served)
        u.container.close()
        ends(refused, shmstage.OutOfRangeError)


def an_abort_wakes_a_writer(kind):
    if kind != "Queue":
        u = Uniform(kind, 1)
        reservation = u.container.reserve(*([0] if kind == "MapStagingArea" else []), [(), (8,)])
        writer = blocked(u.container, u.put, 1)
        reservation.abort()
        ends(writer)


def a_batch_and_its_writer_wake_each_other(kind):
    if kind == "PaddingFIFOQueue":
        u = full(kind)
        writer = blocked(u.container, u.container.enqueue_many, (np.arange(4), np.zeros((4, 1), np.uint8)))
        ends(in_thread(u.container.dequeue_many, 5))
        ends(writer)


def a_get_of_a_key_wakes_its_writer_from_behind_another(kind):
    if kind == "MapStagingArea":
        u = full(kind)
        other, writer = (blocked(u.container, u.container.put, key, element(key)) for key in (1, 2))
        ends(in_thread(u.container.get, 2))
        ends(writer)
        u.get()
        ends(other)


WAKE_UPS = [
    a_put_wakes_a_reader, a_get_or_a_clear_wakes_a_writer, a_close_wakes_every_reader,
    a_cancel_a_detach_or_an_unlink_wakes_a_writer, a_failed_producer_wakes_a_reader, a_put_wakes_an_event_loop,
    a_put_or_a_close_wakes_a_watcher, an_abort_wakes_a_writer, a_batch_and_its_writer_wake_each_other,
    a_get_of_a_key_wakes_its_writer_from_behind_another,
]  # fmt: skip


def without_polling():
    faults.poll_interval = 3600 * SECOND
    for kind in KINDS:
        for wake_up in WAKE_UPS:
            wake_up(kind)
    return len(KINDS) * len(WAKE_UPS)


def holding(u, hold):
    """A child that has stopped inside a block."""

    def run():
        with hold():
            os.kill(os.getpid(), signal.SIGSTOP)

    child = Child(run)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    return child


def behind_a_lock_holder(u):
    return stopped_lock_holder(u), in_thread(u.container.clear)


def behind_a_reservation(u):
    return holding(u, lambda: u.container.reserve([(), (8,)])), blocked(u.container, u.put, 1)


def behind_a_producer(u):
    return holding(u, u.container.producing), blocked(u.container, u.get)


def behind_a_reader(u):
    first = Child(u.take)
    wait_until(lambda: any(peer.waits for peer in u.container.stats().peers))
    second = blocked(u.container, u.get)
    first.kill()
    u.put(1)
    return first, second


def longest_sleep_after_a_kill():
    """In milliseconds. It is the time that the survivor asked to sleep, so a busy machine does not add to it."""
    longest = 0
    for arrange in (behind_a_lock_holder, behind_a_reservation, behind_a_producer, behind_a_reader):
        for _ in range(3):
            victim, survivor = arrange(Uniform("StagingArea", 1))
            victim.kill()
            faults.slept = 0
            ends(survivor, shmstage.PeerLostError | None)
            longest = max(longest, faults.slept)
    return longest * 1000 // SECOND
