import queue
import threading

import numpy as np
import pytest

import shmstage
from tests.helpers import Child, assert_same, run_script


def test_it_has_the_interface_of_multiprocessings():
    q = shmstage.Queue(1)
    assert (q.empty(), q.full()) == (True, False)
    for call in (q.get_nowait, lambda: q.get(True, 0.01), lambda: q.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            call()
    q.put_nowait(None)
    with pytest.raises(queue.Full):
        q.put(1, False)
    assert (q.qsize(), q.empty(), q.full(), q.get()) == (1, False, True, None)


def test_closing_a_private_queue_affects_only_that_process():
    q = shmstage.Queue()

    def produce():
        q.put(1)
        q.close()
        q.join_thread()
        q.put(2)

    with pytest.raises(ValueError, match="closed"):
        Child(produce).result()
    q.put(3)
    assert [q.get(), q.get()] == [1, 3]


def test_arrays_travel_beside_the_pickle_in_one_record():
    q, image = shmstage.Queue(), np.arange(60_000.0).reshape(200, 300).T
    odd = [np.array([None, {}]), np.ones(2, ">i4"), np.ones(2, "M8[s]"), np.ones((1,) * 40)]
    sent = {"image": image, "again": image, "odd": odd, "many": [np.array(n) for n in range(1100)]}
    Child(q.put, sent).result()
    assert q.stats().total_in == 1
    found = q.get()
    assert_same(found, sent)
    assert found["image"] is found["again"]
    assert type(found["image"].base.base).__name__ == "Region"


def test_tensors_travel_beside_the_pickle():
    torch = pytest.importorskip("torch")
    q = shmstage.Queue()
    sent = [torch.ones(2, requires_grad=True), torch.ones(3, dtype=torch.bfloat16), torch.tensor(1j).conj()]
    q.put([*sent, torch.eye(2).to_sparse(), torch.nn.Parameter(torch.ones(1))])
    *found, sparse, parameter = q.get()
    assert_same(found, sent)
    assert (found[0].requires_grad, sparse.is_sparse, type(parameter)) == (True, True, torch.nn.Parameter)


def test_a_pickling_error_reaches_the_caller_and_uses_no_room():
    q = shmstage.Queue()
    with pytest.raises(TypeError, match="pickle"):
        q.put([np.ones(9), threading.Lock()])
    assert q.stats().nbytes == 0


def test_a_connection_crosses_as_it_does_in_multiprocessing():
    code = """
        import multiprocessing
        queue = shmstage.Queue()
        multiprocessing.get_context("fork").Process(target=lambda: queue.get().send("hello")).start()
        ours, theirs = multiprocessing.Pipe()
        queue.put(theirs)
        assert ours.poll(30) and ours.recv() == "hello"
    """
    run_script(code)
