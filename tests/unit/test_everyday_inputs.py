"""What the core does by itself for speed must be just what Python would do."""

import ctypes
import inspect
import math
import pickle
import signal
import weakref
from unittest import mock

import pytest

import shmstage
from shmstage import InvalidArgumentError, ops
from shmstage._schema.dtypes import parse
from shmstage._schema.values import to_array
from tests.helpers import assert_same

POWERS = [sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)]
EDGES = [power + near for power in POWERS for near in (-1, 0, 1)]
REALS = [0.0, -0.0, 0.1, 2.0, 1e-60, 3.4028234663852886e38, 3.4028235e38, 3.5e38, 1e300, math.inf, math.nan]
TEXTS = ["", "a\0", "é" * 300, "\ud800", b"", b"\0a\0"]


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefdFD", "m8[s]", "U3", "S3", str, bytes])
def test_a_scalar_is_taken_or_refused_as_python_would(dtype):
    area = shmstage.StagingArea(dtype)
    for value in [True, False, *EDGES, *REALS, *TEXTS]:
        try:
            converted = area._callbacks.convert(value, None, 0)
        except InvalidArgumentError:
            with pytest.raises(InvalidArgumentError):
                area.put(value)
            continue
        area.put(value), area.put(converted)
        assert_same(found := area.get(), area.get())
        assert_same(found, to_array(value, parse(dtype)).astype(parse(dtype)))


def test_a_scalar_is_refused_for_a_vector():
    for dtype, value in (("int32", 1), ("float32", 0.5), (str, "a")):
        with pytest.raises(InvalidArgumentError):
            shmstage.StagingArea(dtype, (1,)).put(value)


@pytest.mark.parametrize("timeout", [-1, -(2**70), True])
def test_a_bad_integer_timeout_is_refused(timeout):
    with pytest.raises(InvalidArgumentError, match="timeout"):
        shmstage.StagingArea("int8").put(1, timeout=timeout)


def test_an_integer_timeout_of_any_size_is_taken():
    area = shmstage.StagingArea("int8")
    for timeout in (0, 5, 2**62, 2**70):
        area.put(1, timeout=timeout)
        assert area.get(timeout=timeout) == 1


@pytest.mark.parametrize("dtypes", [None, "complex64"])
def test_a_tensor_arrives_with_its_values_whatever_its_memory_holds(dtypes):
    torch = pytest.importorskip("torch")
    area, plain = shmstage.StagingArea(dtypes), torch.arange(6).reshape(2, 3) * (1 + 2j)
    for tensor in (plain, plain, plain.T, plain.conj(), plain[1, 1], plain.clone().requires_grad_()):
        area.put(tensor)
        assert_same(area.get(), tensor.numpy(force=True))
    with pytest.raises(InvalidArgumentError):
        area.put(plain.to_sparse())
    with pytest.raises(InvalidArgumentError):
        shmstage.StagingArea("float32").put(plain)


def test_a_small_result_is_the_callers_alone():
    area = shmstage.StagingArea("int32", (3,))
    area.put([1, 2, 3])
    found = area.get()
    found.resize(4)
    assert found.tolist() == [1, 2, 3, 0]


def test_a_signal_is_handled_between_calls_that_no_python_code_makes():
    area, handler = shmstage.StagingArea("int8"), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signalled = map(ctypes.CDLL(None)["raise"], [0, int(signal.SIGUSR1), 0])  # which runs no handler itself
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(area.put, signalled))
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert area.size() == 1


class Counting(shmstage.StagingArea):
    def put(self, values, **options):
        super().put(values + 1, **options)


def test_the_direct_methods_behave_as_plain_ones():
    area = Counting("int8", shared_name="direct", temporary=True)
    area.put(1, timeout=1), shmstage.StagingArea.put(area, values=5), super(Counting, area).put(values=7)
    assert [area.get(copy=True, timeout=1), area.get(False), pickle.loads(pickle.dumps(area.get))()] == [2, 5, 7]
    assert (area.get.__name__, area.get.__doc__) == ("get", shmstage.StagingArea.get.__doc__)
    assert weakref.WeakMethod(area.get)() == area.get
    assert pickle.loads(pickle.dumps(area.get.__func__)) is shmstage.StagingArea.get
    assert list(inspect.signature(area.get).parameters) == ["copy", "timeout"]
    for arguments, options in (((1, 2), {}), ((), {"wait": 1})):
        with pytest.raises(TypeError):
            area.get(*arguments, **options)
    with mock.patch.object(shmstage.StagingArea, "get", return_value=9):
        assert area.get() == 9
    with pytest.raises(shmstage.DeadlineExceededError):
        area.get(timeout=0)


def test_an_op_that_is_repeated_still_follows_its_options_and_the_environment(monkeypatch):
    for namespace in ("one", "two", "one"):
        monkeypatch.setenv("SHMSTAGE_CONTAINER", namespace)
        ops.stage([namespace], shared_name="again", capacity=2)
    for options in ({"capacity": 2.0}, {"container": ["one"]}):
        with pytest.raises(InvalidArgumentError):
            ops.stage(["x"], shared_name="again", **options)
    assert [ops.unstage([str], shared_name="again") for _ in range(2)] == [["one"]] * 2
    shmstage.attach("again").unlink()
    ops.stage(["anew"], shared_name="again", capacity=2)
    assert ops.unstage([str], shared_name="again") == ["anew"]
    shmstage.reset("one"), shmstage.reset("two")
