"""Runs under the build with faults, which can stop sleepers from polling and adds up how long they have slept."""

import asyncio
import contextlib
import os
import signal
from types import NoneType

import numpy as np

import shmstage
from tests.crash.faults import faults
from tests.helpers import (
    KINDS,
    RINGS,
    Child,
    Uniform,
    blocked,
    element,
    in_thread,
    open_fast_path,
    stopped_lock_holder,
    wait_until,
    waiters,
)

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
    readers = [blocked(u.container, u.get) for _ in range(20)]  # more than one critical section can remember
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


def settling_a_lease_wakes_a_reader(kind):
    if kind != "MapStagingArea":
        u = full(kind)
        u.container.close()
        for ending, error in (("abort", NoneType), ("ack", shmstage.OutOfRangeError)):
            lease = u.container.lease()
            reader = blocked(u.container, lambda: u.container.lease().abort())
            getattr(lease, ending)()
            ends(reader, error)


def a_put_or_a_close_wakes_a_wait(kind):
    for action in (lambda u: u.put(7), lambda u: u.container.close()):
        u = named(kind)
        waiting = blocked(u.container, shmstage.wait, [shmstage.Queue(), u.container])
        action(u)
        ends(waiting)


def the_last_consumer_or_a_discard_wakes_a_writer(kind):
    u = full(kind)
    if kind == "MapStagingArea":
        writer = blocked(u.container, u.put, 1)
        u.container.discard(1, or_next=True)
        ends(writer)
    with u.container.consuming():
        writer = blocked(u.container, u.put, 1)
    ends(writer, shmstage.CancelledError)


def a_first_element_or_a_claim_that_ends_wakes_a_reader(kind):
    if kind == "PaddingFIFOQueue":
        u = Uniform(kind)
        reader = blocked(u.container, u.container.dequeue_up_to, 5, max_wait=0.001)
        u.put(0)
        ends(reader)
        other = Child(u.container.dequeue_many, 5)
        wait_until(lambda: waiters(u.container))
        u.put(1)
        waiting = blocked(u.container, shmstage.wait, [u.container])
        other.kill()
        u.container.size()  # which finds that it has died
        ends(waiting)


def a_broadcast_and_its_subscribers_wake_each_other(kind):
    if kind == "StagingArea":
        stream = shmstage.Broadcast("int64", capacity=1, subscribers=1)
        writer, subscription = blocked(stream, stream.put, 0), stream.subscribe()
        ends(writer)
        for make_room in (subscription.get, subscription.close):
            writer = blocked(stream, stream.put, 1)
            make_room()
            ends(writer)
        readers = [blocked(stream, stream.subscribe().get) for _ in range(20)]
        stream.put(2)
        for reader in readers:
            ends(reader)


def the_fast_path_wakes_whoever_waits_for_it(kind):
    if kind in RINGS:
        open_fast_path(u := Uniform(kind, 2))
        for read in (u.get, lambda: shmstage.wait([u.container])):
            reader = blocked(u.container, read)
            u.put(0)
            ends(reader)
        u.put(1)
        writers = [blocked(u.container, u.put, number) for number in (2, 3)]
        for writer in writers:
            u.get()
            ends(writer)


WAKE_UPS = [
    a_put_wakes_a_reader, a_get_or_a_clear_wakes_a_writer, a_close_wakes_every_reader,
    a_cancel_a_detach_or_an_unlink_wakes_a_writer, a_failed_producer_wakes_a_reader, a_put_wakes_an_event_loop,
    a_put_or_a_close_wakes_a_watcher, an_abort_wakes_a_writer, a_batch_and_its_writer_wake_each_other,
    a_get_of_a_key_wakes_its_writer_from_behind_another, settling_a_lease_wakes_a_reader, a_put_or_a_close_wakes_a_wait,
    the_last_consumer_or_a_discard_wakes_a_writer, a_first_element_or_a_claim_that_ends_wakes_a_reader,
    a_broadcast_and_its_subscribers_wake_each_other, the_fast_path_wakes_whoever_waits_for_it,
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


def behind_a_lease(u):
    u.put(0)
    return holding(u, u.container.lease), blocked(u.container, u.get)


def behind_a_subscriber(u):
    stream = shmstage.Broadcast("int64", capacity=1)
    victim = holding(u, stream.subscribe)
    stream.put(0)
    return victim, blocked(stream, stream.put, 1)


def behind_a_consumer(u):
    u.put(0)
    return holding(u, u.container.consuming), blocked(u.container, u.put, 1)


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
    holders = behind_a_lock_holder, behind_a_reservation, behind_a_lease, behind_a_subscriber
    for arrange in (*holders, behind_a_producer, behind_a_consumer, behind_a_reader):
        for _ in range(2):
            victim, survivor = arrange(Uniform("StagingArea", 1))
            victim.kill()
            faults.slept = 0
            ends(survivor, shmstage.PeerLostError | None)
            longest = max(longest, faults.slept)
    return longest * 1000 // SECOND
