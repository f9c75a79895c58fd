"""A waiter that cannot run loses its turn. What a stopped process holds, it keeps."""

import asyncio
import os
import signal

import numpy as np
import pytest

import shmstage
from tests.helpers import (
    Child,
    Uniform,
    blocked,
    in_thread,
    run_script,
    snapshot,
    stop_when,
    unshared,
    wait_for_waiters,
    waiters,
)

SOON = 20  # seconds; the fault is a wait without end


def stopped_in_line(container, call, *arguments):
    before = waiters(container)
    child = Child(call, *arguments)
    wait_for_waiters(container, before + 1)
    stop_when(child, lambda: not snapshot(container).lock_holder)
    return child


def test_a_stopped_reader_loses_its_element_and_gets_the_next_once_it_runs(kind):
    u = Uniform(kind)
    reader = stopped_in_line(u.container, u.get)
    u.put(1)
    assert u.get(timeout=SOON) == 1
    os.kill(reader.pid, signal.SIGCONT)
    u.put(2)
    assert reader.result() == 2


def test_a_stopped_writer_loses_its_room_and_its_rows_still_come_in_order():
    queue = shmstage.FIFOQueue(100, "int64", ())
    writer = stopped_in_line(queue, queue.enqueue_many, np.arange(1000))
    assert queue.dequeue_many(100).tolist() == list(range(100))
    queue.enqueue(-1, timeout=SOON)
    queue.close()
    os.kill(writer.pid, signal.SIGCONT)
    assert list(queue) == [-1, *range(100, 1000)]


def test_a_stopped_writer_that_still_lacks_room_holds_up_no_smaller_one():
    area = shmstage.StagingArea("uint8", memory_limit=100)
    area.put(np.zeros(20, np.uint8))
    stopped_in_line(area, area.put, np.zeros(90, np.uint8))
    area.put(np.zeros(20, np.uint8), timeout=SOON)


def test_a_stopped_reader_of_a_batch_gives_up_its_claim_to_the_next():
    queue = shmstage.FIFOQueue(2, "int64", ())
    queue.enqueue_many([0, 1])
    first = stopped_in_line(queue, lambda: queue.dequeue_many(100).tolist())
    second = blocked(queue, queue.dequeue_many, 5)
    queue.enqueue_many([2, 3, 4], timeout=SOON)
    assert second.result(SOON).tolist() == [0, 1, 2, 3, 4]
    os.kill(first.pid, signal.SIGCONT)
    queue.enqueue_many(np.arange(100), timeout=SOON)
    assert first.result() == list(range(100))


def test_a_signal_handler_may_put_while_the_call_that_it_interrupted_waits():
    def interrupted():
        signal.signal(signal.SIGTERM, lambda *_: (started.put(0), queue.put("handler", timeout=SOON)))
        queue.put("interrupted")

    queue, started = shmstage.Queue(1), shmstage.Queue()
    queue.put("first")
    child = Child(interrupted)
    wait_for_waiters(queue)
    os.kill(child.pid, signal.SIGTERM)
    started.get(timeout=SOON)
    assert [queue.get(timeout=SOON) for _ in range(3)] == ["first", "handler", "interrupted"]


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_task_whose_loop_does_not_run_starves_nobody(is_closed):
    area, loop = shmstage.StagingArea("int64"), asyncio.new_event_loop()
    task = loop.create_task(area.aio.get())
    task._log_destroy_pending = False
    while not waiters(area):
        loop.run_until_complete(asyncio.sleep(0.001))
    if is_closed:
        loop.close()
        wait_for_waiters(area, 0)
    area.put(7)
    assert area.get(timeout=SOON) == 7
    if not is_closed:
        area.put(8)
        assert loop.run_until_complete(asyncio.wait_for(task, SOON)) == 8
        loop.close()


def test_a_crowd_of_tasks_keeps_its_turn_for_as_long_as_its_loop_runs():
    async def crowd():
        return await asyncio.gather(*(area.aio.put(np.full(90, number, np.uint8)) for number in range(200)))

    area = shmstage.StagingArea("uint8", memory_limit=100)
    area.put(np.zeros(20, np.uint8))
    tasks = in_thread(asyncio.run, crowd())
    wait_for_waiters(area, 200)
    with pytest.raises(TimeoutError):
        area.put(np.zeros(20, np.uint8), timeout=1)
    assert [area.get(timeout=SOON)[0] for _ in range(201)] == [0, *range(200)]
    tasks.result(SOON)


def test_a_stopped_process_keeps_its_reservation():
    def reserve():
        with area.reserve() as value:
            value[...] = 5
            os.kill(os.getpid(), signal.SIGSTOP)

    area = shmstage.StagingArea("int64", (), capacity=1)
    child = Child(reserve)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
    with pytest.raises(TimeoutError):
        area.put(1, timeout=1.2)
    os.kill(child.pid, signal.SIGCONT)
    assert area.get(timeout=SOON) == 5


def test_a_reader_whose_clock_is_another_keeps_its_claim():
    queue = shmstage.FIFOQueue(2, "int64", (), shared_name="clocks")
    prefix = unshared("-T", "--monotonic", "1000", "-f")
    batch = blocked(queue, queue.dequeue_many, 6)
    run_script("shmstage.attach('clocks').enqueue_many(np.arange(6), timeout=20)", prefix=prefix)
    assert batch.result(SOON).tolist() == list(range(6))
