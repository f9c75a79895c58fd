"""Dtypes, kinds of input, and the casts that are and are not made."""

import array

import ml_dtypes
import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError, PaddingFIFOQueue, ResourceExhaustedError, StagingArea
from tests.helpers import assert_same

RECORD = np.dtype([("x", "f4", (2,)), ("tag", "S3"), ("inner", [("n", "i2")])], align=True)
ARRAYS = [
    *(np.arange(6).reshape(2, 3).astype(code) for code in "?bBhHiIlLefdgFDG"),
    *(np.arange(3).astype(name) for name in ("M8[ns]", "m8[s]", "S4", "U4")),
    *(np.arange(3).astype(dtype) for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
    np.ones(2, RECORD),
    np.array([b"", b"a\0", b"\xff" * 20_000], object),
    np.array([["é\0", ""], ["\U0001f600", "x" * 99]], np.dtypes.StringDType()),
    np.array(3.5),
    np.empty((0, 3), "f4"),
    np.ones((1,) * 32),
]


@pytest.mark.parametrize("copy", [None, True, False])
@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("value", ARRAYS, ids=lambda value: f"{value.dtype.name}-{value.ndim}")
def test_every_dtype_comes_back_as_it_went_in(value, typed, copy):
    area = StagingArea(value.dtype if typed else None)
    area.put(value)
    found = area.get(copy)
    assert_same(found, value)
    assert found.flags.writeable
    assert found.flags.c_contiguous


@pytest.mark.parametrize("value", ARRAYS[:-1], ids=lambda value: f"{value.dtype.name}-{value.ndim}")
def test_every_dtype_is_batched(value):
    queue = PaddingFIFOQueue(-1, value.dtype, (-1,) * value.ndim)
    queue.enqueue(value)
    queue.enqueue_many(value[None])
    assert_same(queue.dequeue_many(2), np.stack([value, value]))


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


@pytest.mark.parametrize("rows", [4, 4000])
@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">i8"),
        lambda x: x.astype("i4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.tolist(),
        memoryview,
        OnlyDLPack,
    ],
)
def test_any_layout_and_protocol_is_accepted(disguise, rows):
    value, area = np.arange(rows * 3).reshape(rows, 3), StagingArea("int64", (-1, 3))
    area.put(disguise(value))
    assert_same(area.get(), value)


def test_torch_tensors_go_in_and_arrays_can_be_shared_with_torch():
    torch = pytest.importorskip("torch")
    area = StagingArea(["float32", "bfloat16"])
    area.put((torch.ones(2, 3, requires_grad=True).T, torch.full((2,), 1.5, dtype=torch.bfloat16)))
    plain, short = area.get(copy=False)
    assert torch.from_numpy(plain).data_ptr() == plain.ctypes.data
    assert_same((plain, short), (np.ones((3, 2), "f4"), np.full(2, 1.5, ml_dtypes.bfloat16)))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("f4", 0.1), ("u1", 255), ("i4", 2.0), ("f8", 2**53), ("?", True), ("c8", 1j), ("i2", array.array("b", [1]))],
)
def test_values_that_fit_are_converted(dtype, value):
    area = StagingArea(dtype)
    area.put(value)
    assert_same(area.get(), np.array(value, dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("i4", 1.5),
        ("u1", 300),
        ("u1", -1),
        ("i8", 2**63),
        ("f8", 2**53 + 1),
        ("f4", 1e300),
        ("f4", 1j),
        ("f4", "1"),
        ("i4", float("nan")),
        ("?", 2),
        ("S2", b"abc"),
        ("f8", np.ones(2, "i8")),
        ("f4", np.ones(2, "f8")),
        ("i4", [np.ones(2, "i8")]),
        ("u8", np.ones(2, "i1")),
        ("bfloat16", np.ones(2, "f2")),
        ("M8[s]", np.ones(2, "M8[ns]")),
        ("f4", np.ma.ones(2, "f4")),
        ("i4", [[1], [1, 2]]),
        ("i4", None),
        (bytes, ["text"]),
        (str, ["\ud800"]),
        (None, np.array([object()])),
        (None, {"a": 1}),
        (None, []),
    ],
)
def test_anything_that_could_change_a_value_is_refused(dtype, value):
    area = StagingArea(dtype, shared_name="a")
    with pytest.raises(InvalidArgumentError, match="'a'"):
        area.put(value)
    assert area.stats().total_in == 0


def test_a_bad_last_component_uses_no_room():
    area = StagingArea()
    with pytest.raises(InvalidArgumentError, match="component 1"):
        area.put((np.ones(100_000), np.array([{}, None])))
    assert area.stats().nbytes == 0


def test_elements_come_back_in_the_structure_of_the_dtypes():
    one, two = np.array(1), np.array([2.0])
    for dtypes, given, expected in [
        (["i8"], [one], (one,)),
        ({"a": "i8", "b": "f8"}, {"b": two, "a": one}, {"a": one, "b": two}),
        (None, [one, two], (one, two)),
    ]:
        area = StagingArea(dtypes)
        area.put(given)
        assert_same(area.get(), expected)


def test_a_wrong_shape_names_the_component_and_both_shapes():
    area = StagingArea({"image": "u1"}, {"image": (2, None, 3)})
    with pytest.raises(InvalidArgumentError, match=r"component 'image' has shape \(2, 2\), expected \(2, -1, 3\)"):
        area.put({"image": np.ones((2, 2), "u1")})
    with pytest.raises(InvalidArgumentError, match=r"keys \['picture'\]"):
        area.put({"picture": np.ones((2, 2, 3), "u1")})


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": "float33"},
        {"dtypes": []},
        {"dtypes": {1: "i4"}},
        {"dtypes": np.dtype([("a", object)])},
        {"dtypes": "i4", "shapes": (-2,)},
        {"dtypes": "i4", "shapes": 3},
        {"dtypes": ["i4", "i4"], "shapes": [()]},
        {"shapes": (1,)},
        {"capacity": -1},
        {"capacity": 1.5},
        {"capacity": 2**64},
        {"memory_limit": "lots"},
        {"memory_limit": -1},
        {"producers": 0},
        {"mode": 0o400},
        {"if_exists": "ignore"},
        {"temporary": "yes"},
        {"container": None},
        {"container": "é" * 513},
    ],
    ids=str,
)
def test_a_bad_option_creates_nothing(options):
    with pytest.raises(InvalidArgumentError):
        StagingArea(shared_name="a", **options)
    assert StagingArea(shared_name="a", if_exists="error").size() == 0


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(InvalidArgumentError, match="timeout"):
        StagingArea().get(timeout=timeout)


def test_the_limits_on_components_and_rank_are_reached_and_then_refused():
    area = StagingArea()
    area.put([np.array(n) for n in range(1024)])
    assert area.get() == tuple(range(1024))
    for call in (
        lambda: area.put([np.array(0)] * 1025),
        lambda: area.put(np.ones((1,) * 33)),
        lambda: StagingArea(["i1"] * 1025),
        lambda: area.put(np.broadcast_to(np.uint8(0), 2**60)),
    ):
        with pytest.raises(ResourceExhaustedError):
            call()


@pytest.mark.parametrize("value", [5, [1, 2], [[1, 2], [3, 4]], [(1, 2), 3], [np.arange(2)], range(2)])
def test_a_number_is_not_copied_into_every_field_of_a_record(value):
    area = shmstage.StagingArea(np.dtype([("x", "f4"), ("y", "f4")]))
    with pytest.raises(shmstage.InvalidArgumentError, match="must be a tuple"):
        area.put(value)
    area.put([(1, 2), (3, 4)])
    assert area.get().tolist() == [(1, 2), (3, 4)]


def test_one_padding_value_fills_every_field_of_a_record():
    queue = shmstage.PaddingFIFOQueue(2, np.dtype([("x", "i4"), ("y", "f4")]), (-1,), padding_values=-1)
    queue.enqueue([(1, 2)]), queue.enqueue([(3, 4), (5, 6)])
    assert queue.dequeue_many(2).tolist() == [[(1, 2), (-1, -1)], [(3, 4), (5, 6)]]


def test_numpys_double_goes_by_its_value_as_the_python_float_that_it_is():
    (area := shmstage.StagingArea("float32")).put(np.float64(0.1))
    assert area.get() == np.float32(0.1)
    with pytest.raises(shmstage.InvalidArgumentError, match="out of range"):
        area.put(np.float64(1e300))
