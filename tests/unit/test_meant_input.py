"""Input is taken as the user meant it, or refused at once."""

import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmstage
from tests.helpers import assert_same, segments


@pytest.mark.parametrize("second", ["int32", np.int32, np.dtype("i4"), ("int32", "float32")])
def test_a_pair_of_dtypes_is_not_taken_for_its_first(second):
    for dtypes, key in (({"obs": ("float32", second)}, "obs"), ([("float32", second), "int8"], 0)):
        first, found = shmstage.StagingArea(dtypes).stats().dtypes[key]
        assert (first, found) == ("float32", second if isinstance(second, tuple) else "int32")


def test_numpys_own_pairs_keep_their_meaning():
    dtypes = [("U", 5), ("int32", [("low", "i2"), ("high", "i2")])]
    assert [dtype.itemsize for dtype in shmstage.StagingArea(dtypes).stats().dtypes] == [20, 4]


def test_a_record_array_may_have_a_field_named_mask():
    given = np.rec.fromarrays([[1, 2], [True, False]], names="x,mask")
    area = shmstage.StagingArea()
    area.put(given)
    assert area.get().tolist() == given.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: shmstage.Queue(dtypes="int8", **options),
        lambda **options: shmstage.Queue(ordered=True, **options),
        lambda **options: shmstage.FIFOQueue(1, "int8", padding_values=1, **options),
        lambda **options: shmstage.MapStagingArea("int8", padding_values=1, **options),
        lambda **options: shmstage.StagingArea(ordered=True, **options),
    ],
)
def test_an_option_of_another_kind_is_refused(make):
    with pytest.raises(TypeError, match="has no option"):
        make(shared_name="refused")
    assert not segments()


class Locked:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


ForkingPickler.register(Locked, lambda locked: (Locked, (locked.number,)))


def test_a_queue_pickles_as_multiprocessings_does():
    queue, fortran = shmstage.Queue(), np.arange(6).reshape(2, 3, order="F")
    queue.put([Locked(3), fortran])
    locked, array = queue.get()
    assert locked.number == 3 and array.flags.f_contiguous
    assert_same(array, fortran)
    assert shmstage.Queue[int].__origin__ is shmstage.Queue


def test_a_sequence_or_string_that_misstates_its_length_is_not_believed():
    class Short(list):
        def __len__(self):
            return 2

    class Misstated(bytes):
        def __len__(self):
            return 99

    area = shmstage.StagingArea(["int8", bytes])
    with pytest.raises(shmstage.InvalidArgumentError, match="has length 1"):
        area.put(Short([1]))
    strings = np.empty(1, object)
    strings[0] = Misstated(b"ab")
    area.put((1, strings))
    assert area.get()[1].tolist() == [b"ab"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shmstage.StagingArea(capcity=3), "StagingArea has no option 'capcity'.* capacity, shared_name"),
        (lambda: shmstage.MapStagingArea("int8", orderd=True), "no option 'orderd'.* ordered, "),
        (lambda: shmstage.ops.unstage(["int8"], timeout_ms=10), "no option 'timeout_ms'.* timeout in seconds"),
        (lambda: shmstage.ops.stage([1], dtypes=["int8"]), "no option 'dtypes'.* shared_name"),
        (lambda: shmstage.ops.map_size(["int8"], name="a"), "no option 'name'.* shared_name"),
    ],
)
def test_an_unknown_option_is_answered_with_the_known_ones(call, message):
    with pytest.raises(TypeError, match=message):
        call()
