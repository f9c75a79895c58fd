"""A call that raises has changed nothing, and its timeout bounds it."""

import os
import signal

import numpy as np
import pytest

import shmstage
from shmstage import _core
from shmstage._broker import files
from tests.helpers import Child, no_sanitizer, path_of, run_script


@no_sanitizer
def test_a_read_that_runs_out_of_memory_leaves_the_element_in_its_place():
    run_script("""
        import psutil, resource
        area, queue = shmstage.StagingArea(bytes), shmstage.FIFOQueue(-1, bytes, ())
        table = shmstage.MapStagingArea([bytes, "int8"])
        large = b"x" * (80 << 20)
        area.put(large), area.put(b"next"), queue.enqueue_many([b"a", large]), table.put(4, (large, 1))
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (30 << 20), limits[1]))
        ballast = []
        with pytest.raises(MemoryError):  # the allocator may have room in reserve, as mimalloc does
            while True:
                ballast.append(bytes(len(large)))
        for read in (area.get, lambda: queue.dequeue_many(2), table.get, lambda: table.get(4, [0])):
            with pytest.raises(MemoryError):
                read()
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert [each._core.check() for each in (area, queue, table)] == [None] * 3
        assert [area.get().item(), area.get().item()] == [large, b"next"]
        assert queue.dequeue_many(2).tolist() == [b"a", large]
        assert [array.item() for array in table.get(4)[1]] == [large, 1]
    """)


def test_a_batch_of_an_impossible_shape_stays_queued():
    queue, shapes = shmstage.PaddingFIFOQueue(9, "uint8", (-1, -1, -1)), [(0, 2**40, 1), (0, 1, 2**40)]
    for shape in shapes:
        queue.enqueue(np.empty(shape, "u1"))
    with pytest.raises(shmstage.InvalidArgumentError, match="one by one"):
        queue.dequeue_many(2)
    assert [queue.dequeue().shape for _ in shapes] == shapes


def test_an_attach_does_not_outwait_its_timeout_behind_a_stopped_remover():
    def begin_removing():
        with open(path, "r+b") as file, files.exclusively(file.fileno(), _core.BYTE_ATTACHED) as is_ours:
            assert is_ours
            os.kill(os.getpid(), signal.SIGSTOP)

    with shmstage.StagingArea(shared_name="going") as area:
        path = path_of(area)
    remover = Child(begin_removing)
    os.waitid(os.P_PID, remover.pid, os.WSTOPPED | os.WNOWAIT)
    with pytest.raises(shmstage.NotFoundError):
        shmstage.attach("going", timeout=0.01)


@pytest.mark.parametrize("vast", ["range(10**12)", "range(10**30)", "[[0] * 10**6] * 10**6", "[[1], range(10**12)]"])
@pytest.mark.parametrize("schema", [(), ("int64",), ("float32", (3,))])
def test_a_vast_sequence_is_refused_before_it_is_converted(vast, schema):
    with pytest.raises(shmstage.InvalidArgumentError, match=r"more items than there is memory|has shape"):
        shmstage.StagingArea(*schema).put((eval(vast),) if not schema else eval(vast))


@pytest.mark.parametrize("given", [range(5), range(9, -9, -4), range(0), range(2**62, 2**62 + 2), range(250, 260)])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_a_range_is_taken_as_its_list_is(given, dtype):
    def outcome(value):
        try:
            area.put(value)
        except shmstage.InvalidArgumentError:
            return None
        return area.get().tolist()

    area = shmstage.StagingArea(dtype)
    assert outcome(given) == outcome(list(given))


def fail_after(container, meanwhile):
    """Makes its next read of a vector of strings fail, once something else has happened."""

    def decode(*_):
        del container._callbacks.decode
        meanwhile()
        raise MemoryError

    container._callbacks.decode = decode
    return pytest.raises(MemoryError)


def test_a_component_is_put_back_though_another_reader_has_taken_most_of_its_key():
    table = shmstage.MapStagingArea([str, "uint8", "uint8"])
    table.put(4, (["name"], np.ones(100_000, "u1"), 7))
    with fail_after(table, lambda: table.get(4, [1])):
        table.get(4, [0])
    assert [array.item() for array in table.get(4, [0, 2])[1]] == ["name", 7]


def test_a_failed_read_brings_back_nothing_that_a_clear_would_have_dropped():
    area = shmstage.StagingArea(str)
    area.put(["old"])
    with fail_after(area, lambda: (area.clear(), area.put(["new"]))):
        area.get()
    assert (area.get(), area.size()) == ("new", 0)


def test_a_failed_read_that_cannot_put_its_key_back_says_so():
    table = shmstage.MapStagingArea(str)
    table.put(1, ["old"])
    with pytest.warns(RuntimeWarning, match="is lost"), fail_after(table, lambda: table.put(1, ["new"])):
        table.get(1)
    assert table.get(1) == (1, "new")


def test_a_descriptor_that_the_program_has_closed_is_named():
    code = """
        queue = shmstage.Queue()
        os.close(queue._core.fd)
        with pytest.raises(shmstage.CancelledError, match="closed this handle's file descriptor"):
            queue.stats()
        os._exit(0)
    """
    run_script(code)
