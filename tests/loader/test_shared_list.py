import collections.abc
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError, SharedList
from tests.helpers import START_METHODS, Child, assert_same, run_script, segments, small_shm, wait_until

ITEMS = [("a.jpg", 1), {"boxes": np.arange(6.0).reshape(2, 3).T}, None, "", [np.zeros(30_000, "u1")], b"x"]


def test_it_reads_as_the_list_does():
    shared = SharedList(iter(ITEMS))
    assert isinstance(shared, collections.abc.Sequence) and not isinstance(shared, collections.abc.MutableSequence)
    for index in (0, -1, np.int64(1), True, slice(1, None, 2), slice(None, None, -1), slice(9, 20)):
        assert_same(shared[index], ITEMS[index])
    assert_same(list(shared), ITEMS)
    assert (len(shared), shared.index(None), list(SharedList([]))) == (6, 2, [])
    for index, error in ((6, IndexError), (-7, IndexError), (2**70, IndexError), ("0", TypeError), ((0, 1), TypeError)):
        with pytest.raises(error):
            shared[index]


def test_items_are_private():
    shared = SharedList(ITEMS)
    shared[4][0][:] = 1
    shared[1].clear()
    assert_same(list(shared), ITEMS)


def test_a_slice_of_a_tensor_is_stored_without_the_rest():
    torch = pytest.importorskip("torch")
    whole = torch.arange(1_000_000).reshape(1000, 1000)
    shared = SharedList(whole, shared_name="rows")
    assert shmstage.list_containers()[0].nbytes < 1.1 * whole.nbytes and torch.equal(shared[7], whole[7])


@pytest.mark.parametrize(("method", "name"), list(zip(START_METHODS, ["", "", "records"], strict=True)))
@pytest.mark.parametrize("loader", ["ours", "torch's"])
def test_workers_get_a_handle_and_not_the_items(method, name, loader):
    kind = shmstage.Loader if loader == "ours" else pytest.importorskip("torch").utils.data.DataLoader
    shared = SharedList(range(20_000), shared_name=name)
    assert len(ForkingPickler.dumps(shared)) < 1000
    loader = kind(shared, 5000, num_workers=1, multiprocessing_context=method)
    assert [index for batch in loader for index in batch.tolist()] == list(range(20_000))
    del shared, loader
    wait_until(lambda: not segments())


def test_one_process_builds_it_and_another_takes_over_from_a_builder_that_is_killed():
    calls, gate = shmstage.Queue(), shmstage.Queue()

    def items():
        calls.put(os.getpid())
        yield os.getpid()
        if calls.size() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        yield from range(9)

    def read():
        shared = SharedList(items, shared_name="a")
        return gate.get() and list(shared)

    first = Child(read)
    wait_until(calls.size)
    others = [Child(read) for _ in range(3)]
    wait_until(lambda: len(shmstage.list_containers()[0].peers) == 4)
    first.kill()
    for _ in others:
        gate.put(True)
    results = [other.result() for other in others]
    assert calls.get() == first.pid and results == [[calls.get(), *range(9)]] * 3 and calls.empty()


def test_bad_input_is_named_and_leaves_nothing():
    with pytest.raises(InvalidArgumentError, match="item 2 cannot be pickled"):
        SharedList([1, 2, lambda: 3], shared_name="a")
    with pytest.raises(InvalidArgumentError, match="an iterable"):
        SharedList(5, shared_name="a")
    assert not segments()
    kept = SharedList([1], shared_name="a"), shmstage.Queue(shared_name="b")
    for call in (shmstage.attach, lambda name: shmstage.Queue(shared_name=name)):
        with pytest.raises(InvalidArgumentError, match="is a SharedList"):
            call("a")
    with pytest.raises(InvalidArgumentError, match="is a Queue"):
        SharedList([1], shared_name="b")
    assert list(kept[0]) == [1]


def test_full_shared_memory_gives_the_sizes_and_the_remedy():
    code = """
        with pytest.raises(shmstage.ResourceExhaustedError, match=r"needs 20.0 MB.* of 8.4 MB free.*shared_name"):
            shmstage.SharedList([bytes(10**6)] * 20, shared_name="a")
        assert not os.listdir("/dev/shm") and len(shmstage.SharedList([bytes(10**6)] * 20)) == 20
    """
    run_script(code, prefix=small_shm(8))


class Labelled(SharedList):
    label = "none"


def test_a_subclass_keeps_its_attributes_through_a_pickle():
    (items := Labelled("ab")).label = "letters"
    clone = pickle.loads(pickle.dumps(items))
    assert (clone.label, list(clone)) == ("letters", ["a", "b"])


def test_a_dataset_is_read_to_its_length():
    class Endless:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 100
            return index

    assert list(SharedList(Endless())) == [0, 1, 2]


@pytest.mark.parametrize("other", [["a", "c"], ["a"]])
def test_a_named_list_refuses_other_items(other):
    first = shmstage.SharedList(["a", "b"], shared_name="a")
    with pytest.raises(shmstage.InvalidArgumentError, match="its own shared_name"):
        shmstage.SharedList(other, shared_name="a")
    assert list(shmstage.SharedList(("a", "b"), shared_name="a")) == list(first)
