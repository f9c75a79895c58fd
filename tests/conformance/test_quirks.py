"""Where shmstage deliberately differs from TensorFlow, and the oddities that it keeps."""

import numpy as np
import pytest
from numpy import int32

from shmstage import (
    CancelledError,
    DeadlineExceededError,
    FIFOQueue,
    InvalidArgumentError,
    MapStagingArea,
    OutOfRangeError,
    PaddingFIFOQueue,
    ResourceExhaustedError,
    StagingArea,
    ops,
)
from tests.helpers import blocked


def bytes_of(count):
    return np.zeros(count, np.uint8)


def test_a_map_put_is_charged_for_all_its_components():
    area = MapStagingArea(["uint8"] * 2, memory_limit=100)
    area.put(0, [bytes_of(60), bytes_of(1)])
    with pytest.raises(DeadlineExceededError):
        area.put(1, [bytes_of(60), bytes_of(1)], timeout=0)
    area.get(0)
    assert area.stats().nbytes == 0


def test_a_map_peek_refunds_nothing():
    area = MapStagingArea("uint8")
    area.put(0, bytes_of(60))
    area.peek(0)
    assert area.stats().nbytes == 60


def test_the_put_that_completes_a_key_waits_for_a_slot():
    area = MapStagingArea(["int32"] * 2, capacity=1)
    area.put(0, [0, 0])
    area.put(1, [1], [0])
    completing = blocked(area, area.put, 1, [1], [1])
    area.get(0)
    completing.result()
    assert (area.size(), area.incomplete_size()) == (1, 0)


@pytest.mark.parametrize(("first", "second"), [([0, 1], [0, 1]), ([0, 1], [1]), ([0], [0, 1]), ([0], [0])])
def test_a_component_cannot_be_put_twice(first, second):
    area = MapStagingArea(["int32"] * 2)
    area.put(7, first, first)
    before = area.stats()
    with pytest.raises(InvalidArgumentError, match="key 7"):
        area.put(7, second, second)
    assert area.stats() == before


def test_a_failing_partial_get_or_put_is_all_or_nothing():
    area = MapStagingArea(["int32"] * 3)
    area.put(0, [1], [1])
    with pytest.raises(InvalidArgumentError):
        area.put(0, [9, 9], [0, 1])
    area.put(0, [0, 2], [0, 2])
    area.get(0, [1])
    with pytest.raises(InvalidArgumentError):
        area.get(0, [0, 1])
    assert area.get(0, [0, 2]) == (0, (0, 2))


def test_parts_of_one_key_above_the_limit_are_refused():
    area = MapStagingArea(["uint8"] * 2, memory_limit=100)
    area.put(0, [bytes_of(60)], [0])
    with pytest.raises(ResourceExhaustedError, match=r"120.*100"):
        area.put(0, [bytes_of(60)], [1])


@pytest.mark.parametrize("indices", [[2], [-1], [1, 0], [0, 0], [], [0.0], "0", [None]])
def test_bad_indices_are_refused_before_any_wait(indices):
    area = MapStagingArea(["int32"] * 2, capacity=1)
    area.put(0, [0, 0])
    for call in (area.get, area.peek, lambda key, indices: area.put(key, [0] * len(indices), indices)):
        with pytest.raises(InvalidArgumentError):
            call(1, indices)


def test_a_read_as_the_first_op_does_not_decide_the_components():
    with pytest.raises(DeadlineExceededError):
        ops.ordered_map_unstage(0, [1], ["int32"] * 2, timeout=0)
    ops.ordered_map_stage(0, [0, 1], [1, 2], ["int32"] * 2)
    assert ops.ordered_map_unstage(0, [0, 1], ["int32"] * 2) == [1, 2]


def test_shapes_counts_and_settings_are_checked():
    area = StagingArea(["int32"] * 2, [(), (2,)], capacity=3, shared_name="a")
    for wrong in ([1], [1, [1, 2], 3], [1, [1, 2, 3]]):
        with pytest.raises(InvalidArgumentError):
            area.put(wrong)
    with pytest.raises(InvalidArgumentError, match=r"capacity 3 \(asked for 4\)"):
        StagingArea(["int32"] * 2, capacity=4, shared_name="a")


def test_a_negative_peek_is_an_error():
    with pytest.raises(InvalidArgumentError, match="index is -1"):
        StagingArea().peek(-1)


def test_a_timed_out_batch_loses_nothing():
    queue = FIFOQueue(2, "int32", ())
    queue.enqueue_many([1, 2])
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_many(3, timeout=0.02)
    assert queue.dequeue_many(2).tolist() == [1, 2]


def test_a_queue_of_capacity_zero_is_refused():
    with pytest.raises(InvalidArgumentError, match="capacity is 0"):
        FIFOQueue(0, "int32")


def test_any_rank_is_padded():
    queue = PaddingFIFOQueue(-1, "int32", (-1,) * 6)
    queue.enqueue(np.ones((1, 2, 1, 2, 1, 2), int32))
    queue.enqueue(np.ones((2, 1, 2, 1, 2, 1), int32))
    batch = queue.dequeue_many(2)
    assert batch.shape == (2,) * 7
    assert batch.sum() == 16
    assert batch[0, :1, :, :1, :, :1].all()


def test_a_mistake_is_always_both_errors():
    assert issubclass(InvalidArgumentError, ValueError)


def test_close_returns_at_once_and_may_be_repeated():
    queue = FIFOQueue(1, "int32", ())
    queue.enqueue(1)
    pending = blocked(queue, queue.enqueue, 2)
    queue.close()
    queue.close()
    assert queue.is_closed()
    with pytest.raises(CancelledError):
        queue.enqueue(3)
    assert list(queue) == [1, 2]
    pending.result()


def test_empty_batches_succeed_when_closed_and_size_may_pass_capacity():
    queue = FIFOQueue(1, "int32", ())
    reader = blocked(queue, queue.dequeue_many, 4)
    queue.enqueue_many([1, 2, 3])
    queue.close()
    assert isinstance(reader.exception(), OutOfRangeError)
    queue.enqueue_many(np.empty(0, int32))
    assert queue.dequeue_many(0).shape == (0,)
    assert queue.size() == 3


def test_a_cut_short_enqueue_many_reports_its_prefix():
    queue = FIFOQueue(2, "int32", ())
    with pytest.raises(DeadlineExceededError) as failure:
        queue.enqueue_many([1, 2, 3], timeout=0)
    assert failure.value.enqueued == queue.size() == 2


def test_a_string_costs_24_bytes_more():
    area = StagingArea(bytes)
    area.put([b"abc", b""])
    assert area.stats().nbytes == 51


def test_a_small_put_does_not_take_the_room_of_an_earlier_large_one():
    area = StagingArea("uint8", memory_limit=100)
    area.put(bytes_of(50))
    large = blocked(area, area.put, bytes_of(100))
    with pytest.raises(DeadlineExceededError):
        area.put(bytes_of(1), timeout=0)
    area.get()
    large.result()
    assert area.get().size == 100
