"""Real SIGKILL and SIGSTOP at the worst moments. tests/crash does the same at every step."""

import asyncio
import contextlib
import itertools
import mmap
import os
import pickle
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import shmstage
from tests.helpers import (
    Child,
    Uniform,
    assert_sound,
    blocked,
    churn,
    die,
    element,
    in_thread,
    keep_checking,
    number_of,
    snapshot,
    stop_when,
    stopped_lock_holder,
    wait_for_waiters,
    wait_until,
)

MEGABYTE = 1 << 20


def test_a_blocked_survivor_takes_over_from_a_killed_lock_holder(kind):
    u = Uniform(kind)
    child = stopped_lock_holder(u)
    insert = in_thread(u.put, 2**40)
    child.kill()
    insert.result(10)
    assert u.drain()[-1] == 2**40
    assert_sound(u.container)


def test_a_stopped_lock_holder_is_named_and_hangs_nothing(kind):
    u = Uniform(kind)
    u.put(0, MEGABYTE)
    view = u.take()
    child = stopped_lock_holder(u)
    with pytest.raises(shmstage.DeadlineExceededError, match=f"lock, which process {child.pid} holds"):
        u.put(0, timeout=0)
    del view
    assert u.container.size() <= 1
    assert [peer.pid for peer in u.container.stats().peers if peer.holds_lock] == [child.pid]
    child.kill()
    assert snapshot(u.container).views == 0


def test_a_writer_killed_in_mid_copy_leaves_nothing_and_its_bytes_come_back(kind):
    u = Uniform(kind, memory_limit=33 * MEGABYTE)
    child = Child(churn, u, 32 * MEGABYTE)
    stop_when(child, lambda: (seen := snapshot(u.container)).tickets and not seen.lock_holder)
    waiting = blocked(u.container, u.put, 0, 32 * MEGABYTE)
    child.kill()
    waiting.result(10)
    assert u.drain() == [0]


def test_a_killed_reader_that_was_first_in_line_holds_nobody_up(kind):
    u = Uniform(kind)
    first = Child(u.take)
    wait_for_waiters(u.container)
    second = blocked(u.container, u.get)
    first.kill()
    u.put(5)
    assert second.result(10) == 5


def test_a_killed_writer_that_was_first_in_line_holds_nobody_up(kind):
    u = Uniform(kind, 1)
    u.put(0)
    first = Child(u.put, 1)
    wait_for_waiters(u.container)
    second = blocked(u.container, u.put, 2)
    first.kill()
    assert u.get() == 0
    second.result(10)
    assert u.drain() == [2]


def test_the_views_of_the_dead_are_freed(kind):
    u = Uniform(kind)
    for number in range(4):
        u.put(number, MEGABYTE)
    assert Child(lambda: die([u.take() for _ in range(4)])).wait() == -signal.SIGKILL
    seen = snapshot(u.container)
    assert seen.views == 0 and seen.used_bytes < MEGABYTE


def test_a_forked_child_keeps_its_views_when_the_parent_is_killed(kind):
    u, report = Uniform(kind), shmstage.Queue()

    def parent():
        view = u.take()
        if os.fork():
            die()
        u.take()
        report.put(number_of(view))
        os._exit(0)

    u.put(7, MEGABYTE)
    child = Child(parent)
    wait_until(lambda: not child.process.is_alive())
    wait_for_waiters(u.container)  # until the grandchild runs, its inherited descriptor keeps its parent's slot alive
    wait_until(lambda: snapshot(u.container).views == 1)
    u.put(8, MEGABYTE)
    assert report.get(timeout=10) == 7
    wait_until(lambda: snapshot(u.container).views == 0)


def test_a_forked_child_has_none_of_its_parents_reservations_or_producing_blocks():
    area = shmstage.StagingArea("int64", (), producers=2)
    with contextlib.ExitStack() as blocks:
        blocks.enter_context(area.producing())
        blocks.enter_context(area.reserve())[...] = 3
        Child(blocks.close).result()
        assert (area.size(), area.stats().producers_done) == (0, 0)
    assert (area.get(), area.stats().producers_done) == (3, 1)


def test_the_other_three_producers_go_on_when_one_is_killed(kind):
    u = Uniform(kind, 4)

    def produce(writer):
        for number in range(writer, 400 if writer else 2**40, 4):
            u.put(number, 100_000)

    victim, *others = (Child(produce, writer) for writer in range(4))
    numbers = [u.get(timeout=10) for _ in range(40)]
    victim.kill()
    while sum(number % 4 > 0 for number in numbers) < 300:
        numbers.append(u.get(timeout=10))
    numbers += u.drain()
    for writer in range(4):
        own = [number for number in numbers if number % 4 == writer]
        assert own == list(range(writer, 4 * len(own), 4))
    assert [other.result() for other in others] == [None] * 3
    assert u.container.stats().nbytes == 0


def test_idle_consumers_sleep_and_let_their_other_threads_run():
    area = shmstage.StagingArea("int64")
    ticks = np.frombuffer(mmap.mmap(-1, 64), np.int64)

    def consume(number):
        waiting = in_thread(area.get)
        while not waiting.done():
            ticks[number] += 1
            time.sleep(0.001)

    children = [Child(consume, number) for number in range(8)]
    wait_for_waiters(area, 8)
    waiters = [psutil.Process(thread.id) for child in children for thread in psutil.Process(child.pid).threads()[1:]]
    before = ticks.copy()
    wait_until(lambda: (ticks > before + 100).all() and all(w.status() == psutil.STATUS_SLEEPING for w in waiters))
    assert len(waiters) == 8
    for number in range(8):
        area.put(number)
    assert [child.result() for child in children] == [None] * 8


def test_an_abort_wins_over_a_commit_that_waits_for_the_lock():
    u = Uniform("StagingArea", 1)
    reservation = u.container.reserve([(), (8,)])
    holder = stopped_lock_holder(u, keep_checking)
    with reservation as (number, _):
        number[...] = 1
        threading.Timer(0.1, lambda: (reservation.abort(), holder.kill())).start()
    assert_sound(u.container)
    assert u.container.size() == 0


def test_a_producer_that_detached_still_ends_cleanly_behind_a_busy_lock():
    u = Uniform("StagingArea", producers=1)
    own = pickle.loads(pickle.dumps(u.container))
    with own.producing(), own:
        threading.Timer(0.1, stopped_lock_holder(u, keep_checking).kill).start()
    assert list(u) == []


def test_a_quick_replacement_takes_a_dead_producers_place_in_a_crowd():
    area = shmstage.StagingArea("int64", producers=1)
    crowd = [pickle.loads(pickle.dumps(area)) for _ in range(500)]
    area.stats()
    Child(lambda: die(block := area.producing(), block.__enter__())).wait()
    with area.producing(), pytest.raises(TimeoutError):
        crowd[0].get(timeout=0.5)


def test_short_lived_forks_beside_many_views_do_not_add_up():
    area = shmstage.StagingArea("int64")
    views = [area.put(number) or area.get(copy=False) for number in range(500)]
    for _ in range(50):
        Child(len, views).result()
    assert area.stats().committed_bytes < MEGABYTE


def test_an_awaited_put_that_is_under_way_outlasts_a_close_and_a_busy_lock():
    u = Uniform("StagingArea")

    async def put_until_closed():
        for number in itertools.count():
            await u.container.aio.put(element(number, 32 * MEGABYTE))
            u.take()

    writer = Child(lambda: asyncio.run(put_until_closed()))
    stop_when(writer, lambda: (seen := snapshot(u.container)).tickets and not seen.lock_holder)
    u.container.close()
    before, holder = u.container.stats().total_in, stopped_lock_holder(u, keep_checking)
    os.kill(writer.pid, signal.SIGCONT)
    time.sleep(0.5)  # for its commit to meet the lock
    holder.kill()
    with pytest.raises(shmstage.CancelledError):
        writer.result()
    assert u.container.stats().total_in == before + 1


@pytest.mark.parametrize("kind", ["StagingArea", "MapStagingArea"])
def test_a_getter_cannot_write_into_an_element_that_another_is_peeking_at(kind):
    u = Uniform(kind)
    u.put(0, 32 * MEGABYTE)

    def peek_until_it_is_gone():
        with contextlib.suppress(shmstage.OutOfRangeError):
            while True:
                number_of(u.container.peek(0))

    u.container.close()
    peeker = Child(peek_until_it_is_gone)
    stop_when(peeker, lambda: (seen := snapshot(u.container)).views and not seen.lock_holder)
    _, payload = u.take(copy=False)
    payload[:] = 9
    os.kill(peeker.pid, signal.SIGCONT)
    peeker.result()
    assert (payload == 9).all()
