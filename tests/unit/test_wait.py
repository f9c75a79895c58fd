import asyncio
import os
import signal
import threading

import pytest

import shmstage
from tests.helpers import (
    Child,
    Uniform,
    blocked,
    die,
    element,
    keep_checking,
    stopped_lock_holder,
    wait_for_waiters,
    wait_until,
    waiters,
)


def test_it_gives_those_that_are_ready_and_takes_nothing(kind):
    boxes = [Uniform(kind) for _ in range(3)]
    containers = [box.container for box in boxes]
    assert shmstage.wait(containers, 0) == [] == shmstage.wait(iter(containers), timeout=0.01)
    waiting = blocked(containers[2], shmstage.wait, containers)
    Child(boxes[1].put, 5).result()
    assert waiting.result() == [containers[1]]
    boxes[0].put(4)
    assert shmstage.wait(containers) == containers[:2] == shmstage.wait(containers, 0)
    assert [box.drain() for box in boxes] == [[4], [5], []] and not any(map(waiters, containers))


@pytest.mark.parametrize("ending", ["close", "unlink", "detach", "producer"])
def test_a_read_that_would_raise_would_not_block(kind, ending):
    container, idle = Uniform(kind, shared_name="a").container, shmstage.Queue()
    waiting = blocked(container, shmstage.wait, [idle, container])
    if ending == "producer":
        Child(lambda: die(block := container.producing(), block.__enter__())).wait()
    else:
        getattr(container, ending)()
    assert waiting.result() == [container] == shmstage.wait([idle, container])


def test_what_a_read_could_not_have_does_not_count():
    table, queue = shmstage.MapStagingArea(["int64"] * 2), shmstage.FIFOQueue(-1, "int64", ())
    area = shmstage.StagingArea("int64")
    table.put(7, [1], [0])
    batch = blocked(queue, queue.dequeue_many, 2)
    queue.enqueue(1), area.put(1), area.close()
    lease = area.lease()
    waiting = blocked(area, shmstage.wait, [table, queue, area])
    lease.abort()
    assert waiting.result() == [area]
    queue.enqueue(2)
    assert batch.result().tolist() == [1, 2]


def test_subscriptions_are_ready_each_for_itself():
    stream = shmstage.Broadcast()
    ahead, behind, latest = stream.subscribe(), stream.subscribe(), stream.subscribe(latest=True)
    waiting = blocked(stream, shmstage.wait, [ahead])
    stream.put(element(1)[1])
    assert waiting.result() == [ahead]
    ahead.get()
    assert shmstage.wait([ahead, behind, latest]) == [behind, latest]


def test_it_answers_ctrl_c_and_works_in_a_child_of_a_process_that_waits():
    queue = shmstage.Queue()
    ours = blocked(queue, shmstage.wait, [queue])
    interrupted, woken = (Child(lambda: len(shmstage.wait([queue]))) for _ in range(2))
    wait_for_waiters(queue, 3)
    os.kill(interrupted.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        interrupted.result()
    queue.put(1)
    assert woken.result() == 1 == len(ours.result())


def test_its_threads_go_with_their_containers():
    before, queues = set(threading.enumerate()), [shmstage.Queue() for _ in range(64)]
    assert shmstage.wait(queues, 0.01) == []
    del queues
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_the_coroutine_can_be_cancelled():
    async def main(queues):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(shmstage.aio.wait(queues), 0.01)
        assert not waiters(queues[0]) and await shmstage.aio.wait(queues, 0.01) == []
        asyncio.get_running_loop().call_later(0.01, queues[1].put, 1)
        return await shmstage.aio.wait(queues) == queues[1:]

    assert asyncio.run(main([shmstage.Queue(), shmstage.Queue()]))


def test_bad_arguments_are_named():
    queue = shmstage.Queue()
    for readables, timeout, text in [
        (queue, 0, "a list"),
        ([1], 0, "a readable"),
        ([], None, "ever"),
        ([], -1, "timeout"),
    ]:
        with pytest.raises(shmstage.InvalidArgumentError, match=text):
            shmstage.wait(readables, timeout)
    assert shmstage.wait([], 0.001) == []


def test_the_coroutine_lets_the_loop_run_when_it_is_woken_while_a_stopped_process_has_the_lock():
    async def main():
        waiting = asyncio.create_task(shmstage.aio.wait([box.container]))
        await asyncio.sleep(0)
        box.put(1)
        holder = stopped_lock_holder(box, keep_checking)
        await asyncio.sleep(0.05)
        holder.kill()
        return await waiting

    box = Uniform("StagingArea")
    assert asyncio.run(main()) == [box.container]


def test_a_signal_handler_may_wait_inside_a_wait(monkeypatch):
    def start_with_a_signal(thread, start=threading.Thread.start):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        start(thread)

    def main():
        queue, inner = shmstage.Queue(), []
        signal.signal(signal.SIGUSR1, lambda *_: inner.append(shmstage.wait([queue], 0.01)))
        monkeypatch.setattr(threading.Thread, "start", start_with_a_signal)
        return shmstage.wait([queue], 0.5), inner

    assert Child(main).result() == ([], [[]])
