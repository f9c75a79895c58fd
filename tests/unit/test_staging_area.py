import gc
import time

import numpy as np
import pytest

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, StagingArea
from shmstage._broker import callbacks
from tests.helpers import assert_sound, blocked, snapshot


@pytest.mark.parametrize("size", [1, 100_000])
def test_put_copies_its_source(size):
    area, source = StagingArea(), np.ones(size)
    area.put(source)
    source[:] = 2
    assert (area.get() == 1).all()


def test_copy_chooses_between_aligned_views_and_private_arrays():
    area = StagingArea()
    for _ in range(3):
        area.put((np.ones(3, "u1"), np.ones(100_001, "u1")))
    views = area.get(copy=False)
    assert [(view.flags.owndata, view.ctypes.data % 64) for view in views] == [(False, 0)] * 2
    assert [array.flags.owndata for array in area.get(copy=True)] == [True, True]
    assert [array.flags.owndata for array in area.get()] == [True, False]


def test_peek_waits_for_its_position_copies_and_delays_nobody():
    area = StagingArea("int64")
    peeker = blocked(area, area.peek, 1)
    area.put(0)
    assert area.get(timeout=0) == 0
    area.put([1] * 9000)
    area.put([2] * 9000)
    peeker.result()[:] = 9
    assert [area.get()[0], area.get()[0]] == [1, 2]


def test_reservations_commit_in_the_order_that_they_end():
    area = StagingArea("int64", (2,), capacity=2)
    with area.reserve() as outer:
        with area.reserve() as inner:
            outer[:], inner[:] = 1, 2
            assert area.size() == 0
            with pytest.raises(DeadlineExceededError):
                area.put([0, 0], timeout=0)
        assert not inner.flags.writeable
    assert [area.get()[0], area.get()[0]] == [2, 1]


def test_break_commits_but_an_error_or_abort_discards():
    area = StagingArea("int64", ())
    while True:
        with area.reserve() as x:
            x[...] = 1
            break
    with pytest.raises(KeyError), area.reserve():
        raise KeyError
    with (reservation := area.reserve()):
        reservation.abort()
    area.reserve()
    assert (area.size(), area.stats().nbytes, area.get()) == (1, 8, 1)


def test_a_reservation_outlasts_clear_and_close_but_not_a_cancelling_close():
    area = StagingArea("int64", ())
    with area.reserve() as x:
        x[...] = 5
        area.clear()
        area.close()
        reader = blocked(area, list, area)
    assert reader.result() == [5]
    area = StagingArea("int64", ())
    with pytest.raises(CancelledError), area.reserve() as x:
        x[...] = 5
        area.close(cancel_pending_enqueues=True)
    assert area.stats().nbytes == 0


def test_a_writers_leftover_view_is_not_reused():
    area = StagingArea("uint8", (50_000,))
    with area.reserve() as leftover:
        leftover[:] = 1
    area.get()
    area.put(np.zeros(50_000, "u1"))
    assert leftover.all()
    with pytest.raises(ValueError, match="read-only"):
        leftover[0] = 2


def test_reserve_needs_a_full_shape_that_fits():
    area = StagingArea("uint8", (-1, 2))
    for shapes in (None, (3, 3), (-1, 2)):
        with pytest.raises(InvalidArgumentError, match="shape"):
            area.reserve(shapes)


def test_an_array_survives_the_function_that_dropped_its_handle():
    def fetch():
        area = StagingArea(shared_name="a")
        area.put(np.arange(50_000))
        return area.get(copy=False)[10:]

    kept = fetch()
    shmstage.unlink("a")
    gc.collect()
    assert np.array_equal(kept, np.arange(10, 50_000))


def test_dropped_views_give_their_blocks_back():
    area = StagingArea()
    for _ in range(300):
        area.put(np.ones(3))
    views = [area.get(copy=False) for _ in range(300)]
    assert snapshot(area).views == 300
    del views
    assert snapshot(area).views == 0
    assert_sound(area)


def test_a_rerun_on_a_closed_container_says_how_to_start_afresh():
    StagingArea(shared_name="a").close()
    again = StagingArea(shared_name="a")
    advice = r'closed by process \d+ at \d{4}-.*if_exists="replace"'
    with pytest.warns(RuntimeWarning, match=advice):
        assert list(again) == []
    with pytest.raises(CancelledError, match=advice):
        again.put(1)


def test_a_reader_warns_of_producers_that_never_came(monkeypatch):
    monkeypatch.setattr(callbacks, "ABSENT_PRODUCERS_SECONDS", 0.1)
    area = StagingArea(producers=2)
    with area.producing(), pytest.warns(RuntimeWarning, match="1 of 2"), pytest.raises(DeadlineExceededError):
        area.get(timeout=0.7)


def test_hundreds_of_open_reservations_all_arrive():
    area = StagingArea("int64", ())
    for staged in (0, 5000):  # the second time, the ring has grown and may shrink
        for number in range(staged):
            area.put(number)
        reservations = [area.reserve() for _ in range(staged + 300)]
        area.clear()
        time.sleep(0.15)  # so that the next call does the maintenance
        for number, reservation in enumerate(reservations):
            with reservation as value:
                value[...] = number
        assert [area.get() for _ in reservations] == list(range(len(reservations)))
