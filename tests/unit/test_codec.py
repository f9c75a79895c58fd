"""An object arrives as it was sent, by every way of sending one, and sending never changes it."""

import dataclasses
import errno
import json
import pickle
import sys
import types

import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError
from shmstage._containers import codec
from tests.helpers import assert_same, blocked

torch = pytest.importorskip("torch")


def through_a_queue(value):
    queue = shmstage.Queue()
    queue.put(value)
    return queue.get()


def through_a_cache(value):
    cache = shmstage.CachedDataset([value], "64MiB", freeze=True)
    return [cache[0], cache[0]][1]


def through_a_loader(value):
    (found,) = shmstage.Loader([value], 1, collate_fn=lambda samples: samples[0], num_workers=1)
    return found


@pytest.fixture(
    params=[through_a_queue, through_a_cache, lambda value: shmstage.SharedList([value])[0], through_a_loader],
    ids=["Queue", "cache", "SharedList", "loader"],
)
def send(request, forking):
    return request.param


def nbytes(value):
    return sum(array.nbytes for array in codec.pack(value))


def test_tensors_keep_their_strides(send):
    cube = torch.rand(4, 3, 5, 6)
    sent = [
        cube.contiguous(memory_format=torch.channels_last),
        torch.rand(4, 1, 5, 6).to(memory_format=torch.channels_last),
        torch.rand(5, 6, 1).permute(2, 0, 1),
        torch.rand(3, 4).bfloat16().T,
        torch.rand(3, 1).expand(3, 1000),
        torch.rand(100).unfold(0, 10, 1),
        torch.rand(3, 0).T,
        torch.rand(0, 4),
        torch.rand(2, 0, 5).bfloat16().permute(2, 0, 1),
        torch.rand(5, 4)[:0, ::2],
        torch.from_numpy(np.zeros((0, 4))),
    ]
    for found, tensor in zip(send(sent), sent, strict=True):
        assert torch.equal(found, tensor) and found.stride() == tensor.stride()


def test_views_that_torch_resolves_late_keep_their_values(send):
    numbers = torch.randn(3, 4, dtype=torch.complex64)
    sent = [numbers.conj(), numbers.conj().imag, numbers.T.conj(), numbers]
    assert all(map(torch.equal, send(sent), sent))


def test_arrays_keep_the_order_of_their_axes_and_arrive_writable(send):
    cube = np.arange(24.0).reshape(2, 3, 4)
    sent = [
        cube.transpose(2, 0, 1),
        cube.T,
        cube[::-1],
        np.broadcast_to(cube, (2, 2, 3, 4)),
        np.frombuffer(b"abcd", "u1"),
    ]
    found = send(sent)
    assert_same(found, sent)
    assert [array.strides for array in found[:2]] == [array.strides for array in sent[:2]]
    assert all(array.flags.writeable for array in found)


def test_a_slice_brings_only_its_own_bytes():
    matrix = torch.rand(1000, 1000)
    for value in (
        matrix[5],
        matrix[:, 5],
        [matrix[:, 1], matrix[:, 2]],
        [matrix[0], matrix[-1]],
        [matrix[3], matrix[3, :9]],
        matrix[:, :1].expand(1000, 5000),
        matrix.numpy()[:, 5],
    ):
        assert nbytes(value) < 9000
        assert_same(through_a_queue(value), value)


def test_a_slice_of_an_arrow_table_brings_only_its_own_rows():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"n": np.arange(100_000), "text": ["word"] * 100_000, "list": [[1, None]] * 100_000})
    part = table.replace_schema_metadata({"a": "b"}).slice(1001, 10)
    for value in (part, part.to_batches()[0], part["text"], part["list"].chunk(0)):
        assert nbytes(value) < 3000 and through_a_queue(value).equals(value)
    assert through_a_queue(part).schema.metadata == {b"a": b"b"}


def test_tensors_that_share_memory_still_do_and_no_others(send):
    def views(flat):
        matrix = flat[4:16].view(3, 4)
        return [flat[1:], flat[1:].detach(), matrix.T, matrix[:, 1], flat.view(torch.uint8)[5:9], torch.ones(3)]

    sent = views(torch.arange(20.0))
    found = send(sent)
    for tensors in (sent, found):
        tensors[3].mul_(-1), tensors[1].add_(0.3)
    assert all(map(torch.equal, found, sent))
    assert [tensor.stride() for tensor in found] == [tensor.stride() for tensor in sent]


def test_tied_weights_stay_tied_among_more_tensors_than_an_element_has_components(send):
    weight = torch.nn.Parameter(torch.ones(5))
    found = send([weight, *(torch.full((2,), number) for number in range(1100)), weight.detach()])
    found[-1].add_(1)
    assert type(found[0]) is torch.nn.Parameter and found[0].tolist() == [2] * 5 and found[-2].tolist() == [1099] * 2


class Labelled(np.ndarray):
    pass


def test_dtypes_and_subclasses_of_arrays_arrive_whole(send):
    labelled = np.arange(6).reshape(2, 3).T.view(Labelled)
    labelled.unit = "m"
    record = np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")]).view(np.recarray)
    coded = np.ones(3, np.dtype("i1", metadata={"enum": {"cat": 1}}))
    sent = [
        labelled,
        coded,
        record,
        np.ones(2, ">i4"),
        np.ones(2, "M8[s]"),
        np.ma.array([1, 2], mask=[0, 1]),
        np.array(5, "m8[D]"),
    ]
    found = send(sent)
    assert_same(found, sent)
    assert (found[0].unit, found[0].strides, found[1].dtype.metadata) == ("m", labelled.strides, coded.dtype.metadata)


class TwoArguments(Exception):
    def __init__(self, path, *, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


class Prefixed(ValueError):
    __slots__ = ("code",)

    def __init__(self, code):
        super().__init__(f"error {code}")
        self.code = code


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    index: int


def test_exceptions_arrive_whatever_their_constructor_takes(send):
    sent = [
        TwoArguments("a.jpg", reason="cut"),
        Prefixed(7),
        Missing("b.jpg"),
        Frozen(index=3),
        OSError(errno.EACCES, "no", "c.jpg"),
        ImportError("no", name="cv2"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "{", 1),
        shmstage.PeerLostError("lost", 5),
    ]
    found = send(sent)
    assert [(type(e), str(e), e.args, vars(e)) for e in found] == [(type(e), str(e), e.args, vars(e)) for e in sent]
    assert (found[1].code, found[2].filename, found[2].errno, found[5].name) == (7, "b.jpg", errno.ENOENT, "cv2")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups")
def test_an_exception_group_with_its_own_constructor_arrives(monkeypatch):
    class Exited(ExceptionGroup):  # noqa: F821
        __qualname__ = "Exited"

        def __new__(cls, errors, code):
            return super().__new__(cls, f"exit {code}", errors)

    monkeypatch.setattr(sys.modules[__name__], "Exited", Exited, raising=False)
    found = through_a_queue(Exited([KeyError(1)], 3))
    assert (type(found), found.message, found.exceptions[0].args, found.args[1]) == (Exited, "exit 3", (1,), 3)


def test_a_sparse_tensor_still_requires_grad():
    assert through_a_queue(torch.eye(3).to_sparse().requires_grad_()).requires_grad


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: tensor.as_subclass(torch.nn.Parameter)])
def test_a_tensor_inside_an_autograd_graph_is_refused(send, wrap):
    with pytest.raises(InvalidArgumentError, match=r"autograd graph.*detach\(\)"):
        send({"loss": wrap(torch.ones(3, requires_grad=True) * 2)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sending_leaves_a_tensor_able_to_grow(dtype):
    name = str(dtype).removeprefix("torch.")
    area, queue, tensor = shmstage.StagingArea(name), shmstage.FIFOQueue(-1, name), torch.ones(4, dtype=dtype)
    area.put(tensor), area.put(tensor), area.put([tensor]), queue.enqueue_many(tensor)
    through_a_queue(tensor), through_a_cache(tensor), shmstage.SharedList([tensor])
    assert tensor.resize_(1000).shape == (1000,)


@pytest.mark.parametrize("size", [100, 5_000_000])
@pytest.mark.parametrize("kind", ["StagingArea", "Queue"])
def test_a_tensor_that_is_resized_while_its_put_waits_arrives_as_it_was_or_not_at_all(kind, size):
    box = shmstage.Queue(1) if kind == "Queue" else shmstage.StagingArea("float32", capacity=1)
    box.put(tensor := torch.ones(size))
    putting = blocked(box, box.put, tensor)
    tensor.resize_(20 * size).fill_(2)
    box.get()
    if size == 100:
        assert putting.result() is None and box.get().sum() == size
    else:
        assert "was resized" in str(putting.exception()) and box.stats().nbytes == 0


def test_an_object_that_cannot_be_unpickled_is_kept_by_its_error(monkeypatch):
    module = types.ModuleType("later")
    module.Job = type("Job", (), {"__module__": "later"})
    job, queue = module.Job(), shmstage.Queue()
    job.weights = np.arange(50_000)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "later", module)
        queue.put(job)
    with pytest.raises(ModuleNotFoundError) as first:
        queue.get()
    with pytest.raises(ModuleNotFoundError) as second:
        first.value.retry()
    monkeypatch.setitem(sys.modules, "later", module)
    assert np.array_equal(second.value.retry().weights, job.weights)


class Results(shmstage.Queue):
    def __init__(self, label):
        super().__init__(on_peer_lost="wait")
        self.label = label


def test_a_subclass_of_a_container_unpickles_with_its_attributes():
    results = Results("validation")
    restored = pickle.loads(pickle.dumps(results))
    restored.put(1)
    assert (type(restored), restored.label, restored._core.is_patient, results.get()) == (
        Results,
        "validation",
        True,
        1,
    )


def test_a_plain_objects_arrays_travel_beside_a_pickle_that_needs_no_code_of_ours():
    row, queue = np.arange(3.0), shmstage.Queue()
    sent = {"a": [1, (row, "x")], 2: np.array(5, "i1"), "f": abs, "empty": np.zeros((0, 2), "c8")}
    pickled, *arrays = codec.pack(sent)
    assert b"shmstage" not in pickled.tobytes() and arrays[0] is row is sent["a"][1][0]
    queue.put(sent)
    assert_same(queue.get(), sent)


def test_what_occurs_twice_in_a_plain_object_arrives_as_one():
    queue, row, numbers, loop = shmstage.Queue(), np.arange(3), [1], [np.arange(2)]
    loop.append(loop)
    for part in (row, numbers, [row], {"a": (row,)}):
        queue.put([part, np.ones(1), part])
        first, _, second = queue.get()
        assert first is second
    queue.put(loop)
    assert (found := queue.get())[1] is found


@pytest.mark.parametrize("count", [32, 33, 2000])
def test_a_plain_object_may_have_any_number_of_arrays(count):
    (queue := shmstage.Queue()).put(rows := [np.full(2, number) for number in range(count)])
    assert_same(queue.get(), rows)
    assert_same(pickle.loads(codec.dumps(rows)), rows)
