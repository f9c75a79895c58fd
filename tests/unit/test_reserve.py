"""A reservation publishes what its writer wrote and nothing else, and a published element never changes."""

import asyncio
import pickle

import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError
from tests.helpers import Child, assert_same

every_size = pytest.mark.parametrize("size", [1, 7, 4096, 20_000, 300_001])
DTYPES = {"image": "uint8", "meta": {"label": "int32", "boxes": ["float32", "float32"]}}
SHAPES = {"image": (2, 2), "meta": {"label": (), "boxes": [(2,), ()]}}


def used_area(size):
    """Its free memory is full of an earlier element."""
    area = shmstage.StagingArea("uint8", (size,))
    area.put(np.full(size, 255, np.uint8))
    area.get()
    return area


@every_size
@pytest.mark.parametrize("reads", [False, True])
def test_a_reservation_that_nobody_wrote_to_is_not_published(size, reads):
    area = used_area(size)
    with pytest.raises(InvalidArgumentError, match=r"nothing was written.*abort\(\)"), area.reserve() as frame:
        assert not (reads and frame.any())
    assert (area.size(), area.stats().nbytes) == (0, 0)


def test_an_asyncio_reservation_that_nobody_wrote_to_is_not_published():
    async def leave_it():
        async with area.aio.reserve():
            pass

    area = used_area(100)
    with pytest.raises(InvalidArgumentError, match="nothing was written"):
        asyncio.run(leave_it())
    assert area.stats().nbytes == 0


@every_size
@pytest.mark.parametrize("part", [slice(1), slice(-1, None), slice(None, None, 3), slice(None)])
@pytest.mark.parametrize("adds", [False, True])
def test_what_was_not_written_arrives_as_zeros(size, part, adds):
    area, expected = used_area(size), np.zeros(size, np.uint8)
    with area.reserve() as frame:
        frame[part] = frame[part] + 5 if adds else 5
    expected[part] = 5
    assert np.array_equal(area.get(), expected)


@every_size
def test_zeros_that_were_written_are_published_also_when_the_kernel_wrote_them(size):
    area = used_area(size)
    with area.reserve() as frame:
        frame[:] = 0
    with area.reserve() as frame, open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(frame)
    assert not area.get().any() and not area.get().any()


def test_an_element_with_no_bytes_is_published():
    area = shmstage.StagingArea("uint8", (-1,))
    with area.reserve((0,)):
        pass
    assert area.get().shape == (0,)


@every_size
def test_nothing_that_the_writer_kept_changes_the_element_or_is_changed_by_its_reader(size):
    area = used_area(size)
    with area.reserve() as frame:
        flat, buffer = frame.reshape(-1), memoryview(frame)
        flat[:] = 1
    flat[0], buffer[size // 2] = 8, 8
    found = area.get(copy=False)
    assert (found == 1).all()
    found[:] = 5
    assert set(frame.tolist()) == ({1, 8} if size > 2 else {8})


@every_size
def test_a_forked_child_cannot_change_its_parents_reservation(size):
    def scribble():
        gate.get()
        frame[:] = 9

    area, gate = used_area(size), shmstage.Queue()
    with area.reserve() as frame:
        frame[:] = 1
        child = Child(scribble)
    gate.put(None), child.result()
    assert (area.get() == 1).all()


def test_assigning_at_any_depth_writes_into_the_element():
    area = shmstage.StagingArea(DTYPES, SHAPES)
    with area.reserve() as element:
        element["image"] = [[1, 2], [3, 4]]
        element["image"] += 1
        element["meta"] = {"label": 3, "boxes": ([1, 2], 0.5)}
        element["meta"].update(label=5)
        element["meta"]["boxes"][-1] = 7
        assert type(pickle.loads(pickle.dumps(element))["meta"]["boxes"]) is list
    boxes = [np.array([1, 2], "f4"), np.array(7, "f4")]
    expected = {"image": np.array([[2, 3], [4, 5]], "u1"), "meta": {"label": np.array(5, "i4"), "boxes": boxes}}
    assert_same(area.get(), expected)


def test_assigning_a_zero_to_a_later_component_counts_as_writing():
    area = shmstage.StagingArea({"image": "uint8", "label": "int64"}, {"image": (300_000,), "label": ()})
    with area.reserve() as element:
        element["label"] = 0
    assert area.get()["label"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda element: element["meta"].update(label=1.5), r"'meta'\['label'\] is 1.5"),
        (lambda element: element.update(image=np.ones((2, 2))), "'image' has dtype float64"),
        (lambda element: element.update(image=1), r"'image' has shape \(\), expected \(2, 2\)"),
        (lambda element: element.update(meta={"label": 1, "boxes": ([1], 2)}), "has shape"),
        (lambda element: element.setdefault("lable", 1), "no key 'lable'"),
        (lambda element: element.pop("image"), "is fixed"),
        (lambda element: element["meta"]["boxes"].append(1), "is fixed"),
    ],
)
def test_an_assignment_that_put_would_refuse_changes_nothing(change, message):
    area = shmstage.StagingArea(DTYPES, SHAPES)
    with pytest.raises(InvalidArgumentError, match="nothing was written"), area.reserve() as element:  # noqa: SIM117
        with pytest.raises(InvalidArgumentError, match=message):
            change(element)


def test_assigning_after_the_block_is_refused():
    area = shmstage.StagingArea({"label": "int64"}, {"label": ()})
    with area.reserve() as element:
        element["label"] = 1
    with pytest.raises(InvalidArgumentError, match="is over"):
        element["label"] = 2
    assert area.get()["label"] == 1
