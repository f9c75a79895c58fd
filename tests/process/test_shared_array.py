"""SharedArray, across real processes."""

import copy
import gc
import io
import multiprocessing
import operator
import os
import pickle
import sysconfig

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shmstage
from shmstage import SharedArray
from shmstage._broker.names import Address
from shmstage._containers import array_memory, transit
from tests.helpers import (
    START_METHODS,
    Child,
    assert_same,
    die,
    finish,
    run_script,
    segments,
    shmstage_command,
    small_shm,
    wait_until,
)


def mapped(array_id):
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        gc.collect()  # such a Python frees a sleeping thread's objects only when it wakes, or in a collection
    with open("/proc/self/maps") as maps:
        return array_id in maps.read()


def id_of(array):
    return shmstage._containers.shared_array._use_behind(array).memory.id


@pytest.mark.parametrize("method", START_METHODS)
def test_tasks_and_children_write_to_its_views(method):
    out, context = (
        SharedArray.zeros((4, 3), "int32", shared_name="out" * (method == "spawn")),
        multiprocessing.get_context(method),
    )
    with shmstage.ProcessPoolExecutor(1, context) as executor:
        list(executor.map(operator.setitem, [out[0], out[::-1, 2]], [..., 0], [1, 2]))
    Child(operator.setitem, out.T[0], 1, 3, method=method).result()
    assert out.tolist() == [[1, 1, 1], [3, 0, 0], [0, 0, 0], [0, 0, 2]]


@given(st.data(), arrays.scalar_dtypes() | st.just(np.dtype("u1,f8")), arrays.array_shapes(min_dims=0, min_side=0))
def test_any_view_arrives_through_a_container_as_it_was_sent(data, dtype, shape):
    values = np.arange(int(np.prod(shape)) * dtype.itemsize, dtype="u1") % 2
    view = (shared := SharedArray(values.view(dtype.newbyteorder("=")).reshape(shape)))[
        data.draw(arrays.basic_indices(shape))
    ]
    (queue := shmstage.Queue()).put(view)
    found = queue.get()
    assert (found.shape, found.dtype, found.tobytes()) == (view.shape, view.dtype, view.tobytes())
    assert np.shares_memory(found, shared) == (isinstance(view, np.ndarray) and np.shares_memory(view, shared))


def test_copies_pickles_and_arithmetic_are_plain_values():
    shared, file = SharedArray(values := np.arange(6.0).reshape(2, 3)), io.BytesIO()
    np.save(file, shared), file.seek(0)
    copies = [pickle.loads(pickle.dumps(shared, protocol)) for protocol in (2, 5)]
    copies += [copy.deepcopy(shared), copy.copy(shared), np.load(file), shared + 0, shared.copy(), shared[[0, 1]]]
    copies += [
        shared.astype("f8"),
        np.sort(shared),
        shmstage.SharedList([shared])[0],
        shmstage.memoize(0)(lambda: shared)(),
    ]
    shared += 1
    assert_same(copies, [values] * len(copies))
    assert type(shared) is type(shared[0]) is SharedArray and type(shared.sum()) is np.float64 and shared[0, 0] == 1


def test_a_view_that_is_read_only_stays_so_and_torch_shares():
    (view := (shared := SharedArray.zeros(3))[:]).flags.writeable = False
    (stream := shmstage.Broadcast(object)).put(view)
    assert not stream.subscribe(latest=True).get().flags.writeable
    pytest.importorskip("torch").from_numpy(shared).fill_(2)
    assert view.tolist() == [2, 2, 2]


def test_a_loaders_workers_write_to_it_and_its_batches_are_copies():
    class Marking:
        rows = SharedArray.zeros((2, 2))

        def __len__(self):
            return 2

        def __getitem__(self, index):
            self.rows[index] = 1
            return self.rows[index]

    for batch_size in (2, None):
        for batch in shmstage.Loader(Marking(), batch_size, num_workers=1, multiprocessing_context="fork"):
            assert type(batch) is np.ndarray and not batch.fill(0)
        assert Marking.rows.all()


def test_one_that_its_sender_has_dropped_arrives_and_then_goes():
    with shmstage.ProcessPoolExecutor(1) as executor:
        result = executor.submit(SharedArray, [1, 2]).result()
        assert result.tolist() == [1, 2] and executor.submit(sum, result).result() == 3
        identity, result = id_of(result), None
        wait_until(lambda: not mapped(identity) and not executor.submit(mapped, identity).result())
    (queue := shmstage.Queue()).put([SharedArray([3]), shmstage.SharedList("ab")])
    assert list(map(list, queue.get())) == [[3], ["a", "b"]]


def test_its_sender_keeps_it_for_as_long_as_its_element_may_be_read(monkeypatch):
    monkeypatch.setattr(transit, "UNPICKLING_SECONDS", 0)
    queue, stream = shmstage.Queue(1, on_full="drop_oldest"), shmstage.Broadcast(object)
    slow, names = stream.subscribe(), []
    for put in (queue.put, queue.put, stream.put, stream.put):
        names.append(id_of(array := SharedArray([len(names)])))
        put(array)
    del array
    wait_until(lambda: not mapped(names[0]))  # first, since a lease that comes back may be of any earlier element
    Child(lambda: die(lease := queue.lease(), lease.element, stream.subscribe(latest=True).get())).wait()
    assert [queue.get()[0], slow.get()[0], slow.get()[0]] == [1, 2, 3]
    stream.unlink()
    wait_until(lambda: not any(map(mapped, names)))


def test_it_outlasts_a_worker_that_retires_and_a_child_that_has_passed_it_on():
    with shmstage.Pool(2, maxtasksperchild=1) as pool:
        assert [array[0] for array in pool.map(SharedArray, [[0], [1], [2], [3]], 1)] == [0, 1, 2, 3]
    queue, shared = shmstage.Queue(), SharedArray([1, 2])
    Child(queue.put, shared[1:]).result()
    assert Child(take_first, queue, method="spawn").result() == 2


def take_first(queue):
    return int(queue.get()[0])


def test_a_handle_whose_array_has_gone_says_so():
    queue = shmstage.Queue()
    Child(lambda: die(queue.put(SharedArray([1])))).wait()
    with pytest.raises(shmstage.NotFoundError, match="gone with its last process"):
        queue.get()


def test_a_worker_that_has_had_it_does_not_keep_its_name(monkeypatch):
    monkeypatch.setattr(array_memory, "KEPT_SECONDS", 600)
    with shmstage.Pool(1, context=multiprocessing.get_context("fork")) as pool:
        for _ in range(2):
            out = SharedArray.zeros(1, shared_name="out")
            pool.apply(np.add, (out, 1, out)), pool.apply(np.add, (out, 1, out))
            assert out[0] == 2
            monkeypatch.setattr(array_memory, "KEPT_SECONDS", 0)
            del out
            wait_until(lambda: not segments())


@pytest.mark.parametrize("temporary", [None, False])
def test_it_goes_with_its_last_process_even_a_killed_one(temporary):
    Child(lambda: die(SharedArray([7], shared_name="out", temporary=temporary))).wait()
    assert SharedArray.zeros(1, "int64", shared_name="out")[0] == 7 * (temporary is False)
    assert len(segments()) == (temporary is False)


def test_a_name_in_use_is_attached_if_it_matches_and_is_listed():
    first = SharedArray([1.0, np.nan], shared_name="table")
    others = SharedArray([1.0, np.nan], shared_name="table"), SharedArray.zeros(2, shared_name="table")
    first[0] = 5
    assert [each[0] for each in (*others, shmstage.attach("table", kind=SharedArray))] == [5, 5, 5]
    assert "SharedArray" in (listed := finish(shmstage_command("ls"))) and "16 B" in listed
    for text, call in {
        "other values": lambda: SharedArray([1.0, 2.0], shared_name="table"),
        "shapes": lambda: SharedArray.zeros(3, shared_name="table"),
        "dtypes": lambda: SharedArray.zeros(2, "f4", shared_name="table"),
        "kind": lambda: shmstage.Queue(shared_name="table"),
        "already exists": lambda: SharedArray.zeros(2, shared_name="table", if_exists="error"),
        "is a SharedArray": lambda: shmstage.ops.stage([1], shared_name="table"),
        "every dimension": lambda: SharedArray.zeros((-1, 2)),
        "fixed size": lambda: SharedArray(["text"]),
        "Make it smaller": lambda: SharedArray.zeros(1 << 60),
    }.items():
        with pytest.raises(shmstage.Error, match=text):
            call()
    assert not SharedArray.zeros(2, shared_name="table", if_exists="replace").any() and first[0] == 5


def test_a_name_appears_only_once_its_array_is_whole(monkeypatch):
    def create():
        monkeypatch.setattr(shmstage._broker.array_file, "mapped", die)
        SharedArray([1], shared_name="out", temporary=False)

    assert Child(create).wait() == -9 and not shmstage.list_containers() and not shmstage.gc() and not segments()


def test_a_truncated_file_is_refused():
    SharedArray.zeros(9999, shared_name="out", temporary=False)
    os.truncate(path := Address.of("", "out").path, os.path.getsize(path) - 1)
    with pytest.raises(shmstage.DataLossError, match="truncated"):
        shmstage.attach("out")
    shmstage.unlink("out")


def test_full_shared_memory_is_an_error_at_creation_and_a_private_one_needs_none():
    code = """
        with pytest.raises(shmstage.ResourceExhaustedError, match="--shm-size"):
            shmstage.SharedArray.zeros(9 << 20, "u1", shared_name="large")
        shmstage.SharedArray.zeros(9 << 20, "u1").fill(1)
        assert not os.listdir("/dev/shm")
    """
    run_script(code, prefix=small_shm(4))
