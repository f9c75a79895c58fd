"""Inputs that would otherwise hang a call or change a value, and errors that must name their cause."""

import asyncio
import datetime

import numpy as np
import pytest

import shmstage
from shmstage import DeadlineExceededError, InvalidArgumentError
from tests.helpers import Child, Uniform, die, keep_checking, run_script, stopped_lock_holder


@pytest.mark.parametrize("copy", [0, 1, 0.5, np.int64(1)])
def test_a_number_for_copy_is_refused_and_the_error_names_timeout(copy):
    area, stream = shmstage.StagingArea("int64"), shmstage.Broadcast("int64")
    for read in (area.get, area.lease, shmstage.Queue().lease, stream.subscribe().get, lambda copy: area.peek(0, copy)):
        with pytest.raises(InvalidArgumentError, match="timeout="):
            read(copy)


def test_a_timedelta_is_refused_as_a_timeout():
    with pytest.raises(InvalidArgumentError, match="seconds, as an int or a float"):
        shmstage.StagingArea().get(timeout=np.timedelta64(5, "ms"))


@pytest.mark.parametrize(
    ("dtype", "items"),
    [
        ("M8[ns]", [np.datetime64("9999-12-31"), np.datetime64(1, "ns")]),
        ("M8[ns]", ["9999-12-31", "2024-05-01T12:00:00.000000001"]),
        ("M8[ns]", "9999-12-31T00:00:00.000000001"),
        ("M8[ns]", [[datetime.date(1500, 1, 1)], [np.datetime64(1, "ns")]]),
        ("m8[ns]", [np.timedelta64(200_000, "D"), np.timedelta64(1, "ns")]),
        (None, [[np.datetime64("9999-12-31"), np.datetime64(1, "ns")]]),
    ],
)
def test_a_date_that_the_finest_unit_of_its_list_cannot_hold_is_refused(dtype, items):
    with pytest.raises(InvalidArgumentError, match="does not fit"):
        shmstage.StagingArea(dtype).put(items)


def test_dates_of_mixed_units_that_fit_are_taken_exactly():
    area, items = shmstage.StagingArea("M8[ns]"), ["1960-01-02", "1969-12-31T23:59:59.000000001", "NaT"]
    area.put([*map(np.datetime64, items[:2]), np.datetime64("NaT", "s")])
    assert np.array_equal(area.get(), np.array(items, "M8[ns]"), equal_nan=True)


def test_a_list_of_fields_is_one_dtype_unless_it_could_be_pairs_of_dtypes():
    fields = [("x", "f4"), ("y", "f4")]
    assert shmstage.StagingArea(fields).stats().dtypes == np.dtype(fields)
    assert shmstage.StagingArea([("int8", "uint8")]).stats().dtypes == (("int8", "uint8"),)
    with pytest.raises(InvalidArgumentError, match=r"could be the fields.*np.dtype\(\)"):
        shmstage.StagingArea([("b", "u1"), ("g", "u1")])


def test_dtypes_nest_32_deep_and_no_deeper():
    dtypes = "int8"
    for _ in range(32):
        dtypes = {"a": dtypes}
    shmstage.StagingArea(dtypes)
    with pytest.raises(InvalidArgumentError, match="at most 32 deep"):
        shmstage.StagingArea({"a": dtypes})


def test_subscribing_producing_and_consuming_take_a_timeout():
    box = Uniform("StagingArea")
    box.container = stream = shmstage.Broadcast()
    stopped_lock_holder(box, keep_checking)
    for begin in (stream.subscribe, stream.producing, stream.consuming):
        with pytest.raises(DeadlineExceededError, match="the lock"), begin(timeout=0):
            pass


def test_a_timeout_of_a_map_mentions_its_incomplete_keys():
    table = shmstage.MapStagingArea(["int64", "int64"], memory_limit=16)
    table.put(0, [1], [0]), table.put(1, [1], [0])
    with pytest.raises(DeadlineExceededError, match="2 incomplete keys"):
        table.put(2, (1, 1), timeout=0)


def test_reading_a_broadcast_directly_names_subscribe():
    with pytest.raises(AttributeError, match=r"subscribe\(\)"):
        shmstage.Broadcast().get()


def test_the_loader_names_the_field_that_is_a_masked_array():
    with pytest.raises(InvalidArgumentError, match=r"the sample\['depth'\] is a masked array"):
        list(shmstage.Loader([{"depth": np.ma.array([1, 2])}], 1))


@pytest.mark.parametrize("leave", [lambda stream: stream.subscribe().close(), lambda stream: die(stream.subscribe())])
def test_a_broadcast_waits_for_its_subscribers_at_one_time_and_then_never_again(leave):
    stream = shmstage.Broadcast("int64", subscribers=2)
    Child(leave, stream).wait()
    with stream.subscribe():
        with pytest.raises(DeadlineExceededError, match="2 subscribers"):
            stream.put(0, timeout=0)
        stream.subscribe(latest=True).close()
    stream.put(0, timeout=0)


@pytest.mark.parametrize("latest", [False, True])
def test_what_a_last_clear_dropped_counts_as_missed_once(latest):
    stream = shmstage.Broadcast("int64")
    subscription = stream.subscribe(latest)
    stream.put(0), subscription.get(), stream.put(1), stream.put(2), stream.clear(), stream.close()
    assert list(subscription) == list(subscription) == [] and subscription.missed == 2


@pytest.mark.parametrize("call", [lambda area: area.aio.peek(0), lambda area: shmstage.aio.wait([area])])
def test_calls_that_need_not_wait_let_other_tasks_run(call):
    async def spin_until_another_task_has_run():
        for _ in range(3):
            other = asyncio.create_task(asyncio.sleep(0))
            while not other.done():
                await call(area)
        return other.done()

    area = shmstage.StagingArea("int64")
    area.put(1)
    assert asyncio.run(spin_until_another_task_has_run())


def test_cancelling_a_reader_that_never_waits_loses_no_element():
    async def read_and_cancel():
        async def read():
            async for number in area.aio:
                found.append(int(number))

        while area.size():
            task = asyncio.create_task(read())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    area, found = shmstage.FIFOQueue(-1, "int64"), []
    area.enqueue_many(np.arange(5000))
    asyncio.run(read_and_cancel())
    assert found == list(range(5000))


def test_a_fork_without_the_gil_after_a_subinterpreter_touches_no_handle():
    run_script(
        """
        import ctypes
        interpreters = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
        area = shmstage.StagingArea("uint8")
        interpreters.destroy(interpreters.create())
        area.put(np.zeros(100_000, "u1"))
        view = area.get()
        if not (pid := ctypes.CDLL(None).fork()):  # ctypes lets go of the GIL
            try:
                area.size()
            except shmstage.ResourceExhaustedError:
                os._exit(0)
            os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        """
    )


@pytest.mark.filterwarnings("error")
def test_an_integer_counts_the_units_of_a_timedelta():
    area = shmstage.StagingArea("m8[ms]")
    area.put([3, -1])
    assert np.array_equal(area.get(), np.array([3, -1], "m8[ms]"))


@pytest.mark.parametrize(
    ("dtype", "item"),
    [("m8[s]", np.datetime64("2020")), ("M8[s]", np.timedelta64(1, "D")), ("uint8", np.timedelta64(1, "D"))],
)
def test_dates_durations_and_numbers_in_a_list_do_not_pass_for_each_other(dtype, item):
    with pytest.raises(InvalidArgumentError, match=f"has a {type(item).__name__}"):
        shmstage.StagingArea(dtype).put([item])


@pytest.mark.filterwarnings("ignore:The 'generic' unit")
@pytest.mark.parametrize(
    ("dtype", "items"),
    [
        ("m8[s]", [np.timedelta64(1, "D"), 3]),
        ("m8[s]", [np.timedelta64(1, "D"), "3"]),
        ("M8[ns]", [3, "2020-01-01"]),
    ],
)
def test_a_number_never_takes_the_unit_of_another_item(dtype, items):
    with pytest.raises(InvalidArgumentError, match="its unit"):
        shmstage.StagingArea(dtype).put(items)
