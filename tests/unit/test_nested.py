import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError, ops
from tests.helpers import Child, assert_same

DTYPES = {"obs": ("float32", {"mask": "bool", "ids": ["int32", str]}), "reward": "float64"}
SHAPES = {"obs": ((-1,), {"mask": (-1,), "ids": [(), ()]}), "reward": ()}


def step(length):
    ids = [np.array(length, "int32"), np.array("a", np.dtypes.StringDType())]
    return {"obs": (np.ones(length, "f4"), {"mask": np.ones(length, bool), "ids": ids}), "reward": np.array(0.5)}


def test_elements_come_back_in_their_structure_in_a_process_that_attaches():
    area = shmstage.StagingArea(DTYPES, SHAPES, shared_name="a")
    area.put(step(2))
    area.put({"reward": 0.5, "obs": [[1.0] * 3, {"ids": (3, "a"), "mask": [True] * 3}]})
    assert_same(area.peek(1, copy=False), step(3))
    with area.lease() as found:
        assert_same(found, step(2))
    assert_same(Child(lambda: shmstage.attach("a").get()).result(), step(3))
    assert area.stats().shapes == SHAPES and shmstage.StagingArea(DTYPES, SHAPES, shared_name="a").size() == 0
    with pytest.raises(InvalidArgumentError, match="exists with dtypes"):
        shmstage.StagingArea({"obs": ("float32", "bool", "int32", str), "reward": "float64"}, shared_name="a")


def test_batches_and_padding_follow_the_structure():
    queue = shmstage.PaddingFIFOQueue(-1, DTYPES, SHAPES, padding_values={"obs": (-1, None)})
    queue.enqueue(step(1)), queue.enqueue(step(2))
    batch, shapes = queue.dequeue_many(2, return_shapes=True)
    assert batch["obs"][0].tolist() == [[1, -1], [1, 1]] and shapes["obs"][1]["mask"].tolist() == [[1], [2]]
    queue.enqueue_many(batch)
    assert queue.dequeue()["obs"][1]["mask"].tolist() == [True, False]


def test_reserve_follows_the_structure():
    stream = shmstage.Broadcast([("int8", "int16"), {"x": "float32"}], [((), ()), {"x": (-1,)}])
    subscription = stream.subscribe()
    with stream.reserve([None, {"x": (2,)}]) as ((first, second), rest):
        first[...], second[...], rest["x"][:] = 1, 2, 3
    assert_same(subscription.get(), ((np.array(1, "i1"), np.array(2, "i2")), {"x": np.full(2, 3, "f4")}))


def test_a_maps_indices_choose_whole_entries():
    table = shmstage.MapStagingArea(DTYPES)
    table.put(1, {"reward": 0.5})
    table.put(1, {"obs": step(2)["obs"]})
    assert_same(table.peek(1, [1]), {"reward": np.array(0.5)})
    assert_same(table.get(1, ["obs"]), (1, {"obs": step(2)["obs"]}))
    with pytest.raises(InvalidArgumentError, match="from 0 to 1"):
        table.get(1, [2])


@pytest.mark.parametrize(
    ("spec", "itemsize"),
    [
        ([("x", "f4"), ("y", "i2", (2,))], 8),
        ([("b", "f4"), ("i", "i4")], 8),
        ([("a1", "f4"), ("V2", "f4"), ("long", "u1")], 9),
        ([("int8", "f4", (3,))], 12),
        ({"names": ["x", "y"], "formats": ["f4", "u1"]}, 5),
        ({"x": ("f4", 0), "y": ("i4", 8)}, 12),
        (("S", 3), 3),
    ],
)
def test_numpys_spellings_of_one_dtype_do_not_nest(spec, itemsize):
    assert shmstage.StagingArea({"a": spec}).stats().dtypes["a"].itemsize == itemsize


@pytest.mark.parametrize(
    "spec",
    [
        ("f4",),
        ("f4", "i4"),
        ("f4", ["i4"]),
        ("f4", {"a": "i4"}),
        [("float32", "int32")],
        {"names": "i8"},
        ("int64", [("float32", "float32"), ("int32", "int32")]),
    ],
)
def test_a_nest_that_numpy_might_take_for_one_dtype_nests(spec):
    assert shmstage.StagingArea({"a": spec}).stats().dtypes == {"a": spec}


def test_bad_nests_are_refused_by_their_path():
    circle, doubling = [], "int8"
    circle.append(circle)
    for _ in range(30):
        doubling = {"a": doubling, "b": doubling}
    for dtypes, text in [({"a": {}}, "at least one"), ([circle], "32 deep"), ({"a": {1: "f4"}}, "strings"),
                         ({"a": ("f4", (3,))}, "shape of its own"), (doubling, "the limit is 1024")]:  # fmt: skip
        with pytest.raises(shmstage.Error, match=text):
            shmstage.StagingArea(dtypes)
    area = shmstage.StagingArea(DTYPES, shared_name="a")
    for obs, text in [
        ((1.0, {"mask": True}), r"the element\['obs'\]\[1\] has keys \['mask'\]"),
        (np.zeros(2), r"\['obs'\] has type ndarray"),
        ((1.0, {"mask": True, "ids": [0.5, "a"]}), r"component 'obs'\[1\]\['ids'\]\[0\]"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            area.put({"obs": obs, "reward": 0.5})
    with pytest.raises(InvalidArgumentError, match="nested dtypes"):
        ops.stage([np.zeros(1)] * 5, shared_name="a")
    with pytest.raises(InvalidArgumentError, match="do not nest"):
        ops.unstage([("f4", "i4")], timeout=0)
    assert area.size() == 0


def test_views_that_a_failed_get_has_left_in_its_traceback_stay_whole(monkeypatch):
    area, kept = shmstage.StagingArea([("int64",)]), []
    area.put([(np.full(10_000, 1),)])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(area._callbacks), "join", lambda self, arrays: kept.extend(arrays) or 1 / 0)
        area.get()
    area.get()[0][0][:] = 2
    area.put([(np.full(10_000, 3),)])
    assert (kept[0] == 1).all()
