import asyncio
import contextlib
import time

import numpy as np
import pytest

import shmstage
from shmstage import DeadlineExceededError, FIFOQueue, InvalidArgumentError, PaddingFIFOQueue, PeerLostError
from tests.helpers import Child, assert_same, blocked, in_thread, wait_for_waiters, wait_until


def ragged(**options):
    queue = PaddingFIFOQueue(-1, "int32", (-1,), **options)
    for length in range(1, 6):
        queue.enqueue([length] * length)
    return queue


def test_each_batch_is_padded_to_its_own_largest():
    queue = ragged()
    queue.close()
    assert [batch.tolist() for batch in queue.batches(2)] == [[[1, 0], [2, 2]], [[3, 3, 3, 0], [4] * 4], [[5] * 5]]


def test_a_dropped_remainder_stays():
    queue = ragged()
    queue.close()
    assert [len(batch) for batch in queue.batches(4, drop_remainder=True)] == [4]
    assert queue.size() == 1


def test_a_failed_producer_ends_batches_with_its_traceback():
    queue = ragged(producers=1)
    with pytest.raises(ZeroDivisionError), queue.producing():
        print(1 / 0)
    batches = queue.batches(4)
    assert [len(next(batches)), len(next(batches))] == [4, 1]
    with pytest.raises(PeerLostError, match="ZeroDivisionError") as failure:
        next(batches)
    assert "1 / 0" in failure.value.traceback


def test_padding_values_and_true_shapes_follow_the_structure():
    queue = PaddingFIFOQueue(
        -1,
        {"x": "f4", "s": bytes, "n": "i8"},
        {"x": (-1, -1), "s": (-1,), "n": ()},
        padding_values={"x": -1, "s": b"?"},
    )
    queue.enqueue({"x": [[1, 2]], "s": [b"a", b"b"], "n": 0})
    queue.enqueue({"x": [[3], [4]], "s": [b"c"], "n": 1})
    batch, shapes = queue.dequeue_many(2, return_shapes=True)
    assert batch["x"].tolist() == [[[1, 2], [-1, -1]], [[3, -1], [4, -1]]]
    assert batch["s"].tolist() == [[b"a", b"b"], [b"c", b"?"]]
    assert_same(shapes, {"x": np.array([[1, 2], [2, 1]]), "s": np.array([[2], [1]]), "n": np.empty((2, 0), "i8")})


def test_a_batch_may_be_larger_than_both_limits():
    queue = FIFOQueue(2, "int64", (5000,), memory_limit=40_000)
    rows = np.arange(50 * 5000).reshape(50, 5000)
    producer = Child(queue.enqueue_many, rows)
    assert np.array_equal(queue.dequeue_many(50), rows)
    producer.result()


def test_a_waiting_batch_hides_its_claim_and_holds_up_later_reads():
    queue = FIFOQueue(-1, "int64", ())
    batch = blocked(queue, queue.dequeue_many, 3)
    single = blocked(queue, queue.dequeue)
    queue.enqueue_many([0, 1])
    assert queue.size() == 0
    queue.enqueue(2)
    assert batch.result().tolist() == [0, 1, 2]
    queue.enqueue(3)
    assert single.result() == 3


def test_a_killed_batch_reader_releases_its_claim_in_order():
    queue = FIFOQueue(2, "int64", ())
    reader = Child(queue.dequeue_many, 9)
    wait_for_waiters(queue)
    queue.enqueue_many([0, 1, 2, 3])
    later = blocked(queue, queue.dequeue_many, 3)
    reader.kill()
    assert later.result().tolist() == [0, 1, 2]
    assert queue.dequeue() == 3


def test_dequeue_up_to_waits_for_all_until_the_close():
    queue = FIFOQueue(-1, "int64", ())
    queue.enqueue(1)
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_up_to(2, timeout=0)
    reader = blocked(queue, queue.dequeue_up_to, 2)
    queue.close()
    assert reader.result().tolist() == [1]


def test_a_cancelled_enqueue_many_reports_its_prefix():
    queue = FIFOQueue(2, "int64", ())
    writer = in_thread(queue.enqueue_many, [1, 2, 3])
    wait_until(lambda: queue.size() == 2)
    queue.close(cancel_pending_enqueues=True)
    assert writer.exception().enqueued == 2


def test_without_shapes_ranks_may_differ_and_there_are_no_batches():
    queue = PaddingFIFOQueue(-1, ["int64"], [])
    queue.enqueue([1])
    queue.enqueue([[[2]]])
    with pytest.raises(InvalidArgumentError, match="no shapes"):
        queue.dequeue_many(0)
    assert [queue.dequeue()[0].ndim, queue.dequeue()[0].ndim] == [0, 2]


def test_bad_counts_rows_and_padding_are_refused_before_any_wait():
    queue = FIFOQueue(1, ["int64"] * 2, [(), ()])
    queue.enqueue([0, 0])
    for call in (
        lambda: queue.dequeue_many(-1),
        lambda: queue.dequeue_up_to(2.0),
        lambda: queue.batches(0),
        lambda: queue.enqueue_many([[1], [1, 2]]),
        lambda: queue.enqueue_many([1, 1]),
        lambda: FIFOQueue(1, "int64", (-1,)),
        lambda: PaddingFIFOQueue(1, "uint8", (-1,), padding_values=-1),
    ):
        with pytest.raises(InvalidArgumentError):
            call()
    assert queue.size() == 1


def test_a_batch_too_large_for_memory_loses_nothing():
    queue = PaddingFIFOQueue(-1, "uint8", (-1, -1, -1))
    for shape in ((2**20, 1, 1), (1, 2**20, 1), (1, 1, 2**20)):
        queue.enqueue(np.ones(shape, "u1"))
    with pytest.raises(MemoryError):
        queue.dequeue_many(3)
    assert queue.size() == 3


def test_a_batch_that_times_out_gives_its_claim_back():
    queue = FIFOQueue(2, "int64", ())
    queue.enqueue_many([1, 2])
    with pytest.raises(TimeoutError):
        queue.dequeue_many(3, timeout=0.05)
    assert queue.size() == 2
    with pytest.raises(TimeoutError):
        queue.enqueue(3, timeout=0)


def test_max_wait_runs_from_the_first_element_and_a_full_batch_does_not_wait_for_it():
    queue = FIFOQueue(2, "int64", ())
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_up_to(4, max_wait=0, timeout=0.01)
    reader = blocked(queue, queue.dequeue_up_to, 4, max_wait=3600)
    queue.enqueue_many([1, 2, 3])
    wait_until(lambda: queue.size() == 0)
    queue.enqueue_many([4, 5])
    assert reader.result().tolist() == [1, 2, 3, 4]
    start = time.monotonic()
    assert next(queue.batches(4, max_wait=0.05)).tolist() == [5] and time.monotonic() - start >= 0.05


def test_a_batch_with_max_wait_goes_as_it_is_at_its_timeout_a_close_or_a_lost_producer():
    queue = FIFOQueue(-1, "int64", ())
    for timeout in (0, 0.01):
        queue.enqueue(1)
        assert queue.dequeue_up_to(4, max_wait=3600, timeout=timeout).tolist() == [1]
    with queue.producing():
        queue.enqueue(2)
        reader = blocked(queue, queue.dequeue_up_to, 4, max_wait=3600)
        with contextlib.suppress(KeyError), queue.producing():
            raise KeyError
        assert reader.result().tolist() == [2]
    with queue.producing():
        queue.enqueue(3)
        reader = blocked(queue, queue.dequeue_up_to, 4, max_wait=3600)
        queue.close()
    assert reader.result().tolist() == [3]


def test_readers_with_max_wait_share_a_trickle_and_leave_nothing_hidden():
    queue = FIFOQueue(-1, "int64", ())
    results = shmstage.Queue()

    async def serve():
        async for batch in queue.aio.batches(8, max_wait=0.002):
            results.put(batch.tolist())

    readers = [Child(lambda: [results.put(each.tolist()) for each in queue.batches(8, max_wait=0.002)]) for _ in "ab"]
    readers.append(Child(lambda: asyncio.run(serve())))
    for first in range(0, 60, 3):
        queue.enqueue_many(range(first, first + 3))
        got = []
        while len(got) < 3:
            got += results.get(timeout=30)
        assert sorted(got) == [first, first + 1, first + 2]
    queue.close()
    assert [reader.wait() for reader in readers] == [0] * 3


def test_a_bad_max_wait_is_refused_at_once():
    queue = FIFOQueue(-1, "int64", ())
    for batches in (queue.batches, queue.aio.batches):
        with pytest.raises(InvalidArgumentError, match="drop_remainder"):
            batches(2, True, max_wait=1)
    for read in (queue.batches, queue.dequeue_up_to, queue.lease_up_to):
        with pytest.raises(InvalidArgumentError, match="max_wait is -1"):
            read(2, max_wait=-1)


def test_the_end_of_a_stream_says_what_is_left():
    queue = shmstage.FIFOQueue(4, "int64", ())
    queue.enqueue(1)
    queue.close()
    with pytest.raises(shmstage.OutOfRangeError, match="holds only an element, so it cannot give 2 elements"):
        queue.dequeue_many(2)
    queue.dequeue()
    with pytest.raises(shmstage.OutOfRangeError, match="is empty, so it cannot give an element"):
        queue.dequeue()
