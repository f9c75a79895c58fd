import numpy as np
import pytest

import shmstage
from shmstage import DeadlineExceededError, InvalidArgumentError, ops
from tests.helpers import Child, assert_same, in_thread, run_script, segments

X, Y = np.arange(3, dtype="i4"), np.array(2.5)
DTYPES = ["int32", "float64"]


def test_staging_ops_and_the_class_reach_one_area():
    ops.stage([X, Y], shared_name="a", container="c", capacity=2)
    area = shmstage.attach("a", "c")
    area.put((X + 1, Y))
    where = {"shared_name": "a", "container": "c"}
    assert (area.stats().capacity, ops.stage_size(DTYPES, **where)) == (2, 2)
    assert_same(ops.stage_peek(1, DTYPES, **where), [X + 1, Y])
    assert_same(ops.unstage(DTYPES, **where), [X, Y])
    ops.stage_clear(DTYPES, **where)
    assert area.size() == 0


@pytest.mark.parametrize("dtypes", [None, DTYPES, {"x": "int32", "y": "float64"}])
def test_a_read_checks_dtypes_before_it_removes_anything(dtypes):
    shmstage.StagingArea(dtypes, shared_name="a")
    ops.stage([X, Y], shared_name="a")
    for wrong in (["int32"], ["int32", "float32"]):
        with pytest.raises(InvalidArgumentError, match=r"int32.*float64.*int32"):
            ops.unstage(wrong, shared_name="a")
    assert_same(ops.unstage(DTYPES, shared_name="a"), [X, Y])


def test_a_reader_waits_for_the_writer_to_create_it():
    assert ops.stage_size(DTYPES, shared_name="a") == ops.map_size(DTYPES) == 0
    with pytest.raises(DeadlineExceededError, match="to be created"):
        ops.unstage(DTYPES, shared_name="a", timeout=0.01)
    assert not segments()
    reader = in_thread(ops.unstage, DTYPES, shared_name="a")
    Child(lambda: ops.stage([X, Y], shared_name="a", memory_limit=99)).result()
    assert_same(reader.result(), [X, Y])
    assert shmstage.attach("a").stats().memory_limit == 99


def test_other_limits_are_an_error_even_with_a_cached_handle():
    ops.stage([X], shared_name="a", capacity=2)
    with pytest.raises(InvalidArgumentError, match=r"capacity 2 \(asked for 3\)"):
        ops.stage([X], shared_name="a", capacity=3)


def test_a_handle_is_looked_up_again_after_an_unlink():
    ops.stage([X], shared_name="a")
    shmstage.unlink("a")
    ops.stage([Y], shared_name="a")
    assert_same(ops.unstage(["float64"], shared_name="a"), [Y])


@pytest.mark.parametrize("prefix", ["map", "ordered_map"])
def test_map_ops(prefix):
    def op(name, *args):
        return getattr(ops, f"{prefix}_{name}")(*args, DTYPES, shared_name="m")

    op("stage", 5, [0, 1], [X, Y])
    op("stage", np.int64(3), [1], [Y])
    assert (op("size"), op("incomplete_size")) == (1, 1)
    assert shmstage.attach("m").stats().ordered == (prefix == "ordered_map")
    assert_same(op("peek", 5, [1]), [Y])
    assert_same(op("unstage", 5, [0]), [X])
    assert_same(op("unstage_no_key", [1]), (5, [Y]))
    op("clear")
    assert op("incomplete_size") == 0


def test_bad_arguments_neither_wait_nor_create():
    for call in (
        lambda: ops.stage(X),
        lambda: ops.stage([object()]),
        lambda: ops.stage([X], capacity=-1),
        lambda: ops.unstage("int32"),
        lambda: ops.unstage(None),
        lambda: ops.unstage(DTYPES, memory_limit="x"),
        lambda: ops.stage_peek(-1, DTYPES),
        lambda: ops.map_stage(0, [0], [Y], DTYPES),
        lambda: ops.map_unstage(0.5, [0], DTYPES),
        lambda: ops.ordered_map_peek(0, [2], DTYPES),
    ):
        with pytest.raises(InvalidArgumentError):
            call()
    assert not segments()


def test_queue_ops_return_the_queue():
    ops.fifo_queue(["int32"], [(3,)], 4, shared_name="q").enqueue([X])
    assert_same(shmstage.attach("q").dequeue_many(1), (X[None],))
    assert isinstance(ops.padding_fifo_queue(["int32"], [(-1,)], shared_name="p"), shmstage.PaddingFIFOQueue)


def test_default_containers_are_one_per_kind_and_temporary():
    run_script("""
        ops = shmstage.ops
        ops.stage([1])
        ops.map_stage(1, [0], [1], ["int64"])
        ops.ordered_map_stage(1, [0], [1.5], ["float64"])
        assert len(shmstage.list_containers()) == 3 and ops.unstage(["int64"]) == [1]
    """)
    assert not segments()


@pytest.mark.parametrize("make", [ops.fifo_queue, ops.padding_fifo_queue])
def test_each_unnamed_queue_is_its_own(make):
    train, test = (make(["int32"], [(3,)]) for _ in range(2))
    train.enqueue([X])
    assert (train.size(), test.size()) == (1, 0)


@pytest.mark.parametrize("prefix", ["map", "ordered_map"])
def test_a_partial_read_may_give_the_dtypes_of_just_its_components(prefix):
    def op(name, *args):
        return getattr(ops, f"{prefix}_{name}")(*args, shared_name="m", timeout=20)

    reader = in_thread(op, "peek", 7, [1, 2], ["float64", "int32"])
    op("stage", 7, [0, 1, 2], [X, Y, X + 1], [*DTYPES, "int32"])
    assert_same(reader.result(), [Y, X + 1])
    with pytest.raises(InvalidArgumentError, match=r"expected \[float64\], which components \[1\]"):
        op("unstage", 7, [1], ["int32"])
    with pytest.raises(InvalidArgumentError, match="index is 3"):
        op("unstage", 7, [3], ["int32"])
    assert_same(op("unstage", 7, np.array([1]), ["float64"]), [Y])
    assert_same(op("unstage_no_key", [0, 2], ["int32", "int32"]), (7, [X, X + 1]))
