import asyncio
import multiprocessing

import pytest

import shmstage
from tests.helpers import START_METHODS, Child, die, in_thread, wait_until


def work(queue, results):
    while (number := queue.get()) is not None:
        results.put(number)
        queue.task_done()
    queue.task_done()


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("is_ours", [True, False])
def test_join_returns_once_every_object_is_done_as_in_multiprocessing(method, is_ours):
    queue = (shmstage if is_ours else multiprocessing.get_context(method)).JoinableQueue(3)
    queue.join()
    workers = [Child(work, queue, results := shmstage.Queue(), method=method)]
    for number in [*range(50), None]:
        queue.put(number)
    queue.join()
    assert results.size() == 50 and workers[0].wait() == 0
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()
    queue.put(1), queue.get(), queue.task_done(), queue.join()


def test_join_raises_if_a_reader_has_died_before_its_task_done():
    queue, results = shmstage.JoinableQueue(shared_name="a"), shmstage.Queue()
    for number in range(5):
        queue.put(number)
    Child(lambda: die(shmstage.attach("a").get())).wait()
    Child(work, queue, results)
    with pytest.raises(shmstage.PeerLostError, match="1 objects will never be done"):
        queue.join()
    assert results.size() == 4


@pytest.mark.parametrize("where", ["child", "asyncio"])
def test_join_waits_for_a_slow_reader(where, monkeypatch):
    monkeypatch.setattr("shmstage._containers.joinable.LOST_SECONDS", 0)
    queue, gate = shmstage.JoinableQueue(), shmstage.Queue()
    queue.put(1)

    def read():
        queue.get() if where == "child" else asyncio.run(queue.aio.get())
        gate.put(1), wait_until(lambda: not gate.size())
        queue.task_done()

    child = Child(read)
    wait_until(gate.size)
    with pytest.raises(shmstage.DeadlineExceededError):
        queue.join(0.1)
    gate.get(), child.result(), in_thread(queue.join).result()


def test_what_is_cleared_is_not_waited_for():
    (queue := shmstage.JoinableQueue()).put(1)
    queue.clear(), queue.join(0)
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()
    queue.put(2)
    with pytest.raises(shmstage.DeadlineExceededError):
        queue.join(0)
    with pytest.raises(shmstage.InvalidArgumentError, match="no leases"):
        queue.lease()
