import asyncio
import random
import threading

import pytest

import shmstage
from tests.helpers import Child, assert_sound, waiters


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_a_hundred_awaits_share_one_thread_and_keep_their_order():
    area = shmstage.StagingArea("int64", capacity=1)  # with more, a stall of the loop lets later waiters overtake

    async def main():
        threads = threading.active_count()
        reads = [asyncio.create_task(area.aio.get()) for _ in range(100)]
        await until(lambda: waiters(area) == 100)
        assert threading.active_count() <= threads + 1
        Child(lambda: [area.put(n) for n in range(100)])
        return await asyncio.gather(*reads)

    assert asyncio.run(main()) == list(range(100))


def test_cancelling_at_any_moment_loses_no_element():
    queue, rng = shmstage.FIFOQueue(2, "int64", ()), random.Random(0)

    async def main():
        Child(queue.enqueue_many, range(600))
        seen = []
        while len(seen) < 600:
            read = asyncio.create_task(queue.aio.dequeue_many(3))
            await asyncio.sleep(rng.choice([0, 0, 0.0002]))
            read.cancel()
            await asyncio.wait([read])
            seen += [] if read.cancelled() else read.result().tolist()
        return seen

    assert asyncio.run(main()) == list(range(600))
    assert_sound(queue)


def test_every_coroutine_waits_without_blocking_the_loop():
    area = shmstage.StagingArea("int64", (), capacity=1)
    queue = shmstage.PaddingFIFOQueue(1, "int64", (-1,))
    keyed = shmstage.MapStagingArea("int64", (), capacity=1)
    objects = shmstage.Queue(1, shared_name="q")

    async def produce():
        await area.aio.put(1)
        async with area.aio.reserve() as x:
            x[...] = 2
        await queue.aio.enqueue([1])
        await queue.aio.enqueue_many([[2, 2], [3, 3]])
        await keyed.aio.put(1, 1)
        async with keyed.aio.reserve(2) as x:
            x[...] = 2
        await objects.aio.put("a")
        await objects.aio.put("b")
        for container in (area, queue, keyed, objects):
            await container.aio.close()

    async def main():
        producer = asyncio.create_task(produce())
        assert (await area.aio.peek(0), await area.aio.get(), await area.aio.get()) == (1, 1, 2)
        assert (await queue.aio.dequeue_up_to(2)).tolist() == [[1, 0], [2, 2]]
        await until(lambda: keyed.size())
        assert (await keyed.aio.peek(1), await keyed.aio.get(1), await objects.aio.get()) == (1, (1, 1), "a")
        await producer
        assert [x async for x in area.aio] + [x async for x in keyed.aio] == [(2, 2)]
        assert [batch.tolist() async for batch in queue.aio.batches(2)] == [[[3, 3]]]
        assert [x async for x in objects.aio] == ["b"]

    asyncio.run(main())


def test_timeouts_and_unlinking_reach_an_await():
    area = shmstage.StagingArea(shared_name="a")

    async def main():
        with pytest.raises(shmstage.DeadlineExceededError):
            await area.aio.get(timeout=0.02)
        read = asyncio.create_task(area.aio.get())
        await until(lambda: waiters(area))
        shmstage.unlink("a")
        with pytest.raises(shmstage.CancelledError):
            await read

    asyncio.run(main())
