import copy
import os
import pickle
import random
import signal
import types

import numpy as np
import pytest

import shmstage
from shmstage import CachedDataset, InvalidArgumentError
from shmstage._containers import stores
from shmstage._datasets import checks, reader
from tests.helpers import (
    START_METHODS,
    Child,
    assert_same,
    keep_checking,
    run_script,
    segments,
    small_shm,
    stopped_lock_holder,
    wait_until,
)

SIZE = 20_000


@pytest.fixture
def unchecked(monkeypatch):
    """No sample is loaded again for a comparison."""
    monkeypatch.setattr(checks, "COMPARED", 0)


class Logged:
    """It notes each load in a queue, and first runs `before` on its index."""

    def __init__(self, length=24, before=abs):
        self.length, self.before, self.loads = length, before, shmstage.Queue()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads.put(index)
        self.before(index)
        return {"image": np.full(SIZE, index, np.uint8), "name": f"{index}.jpg"}

    def loaded(self):
        return sorted(self.loads.get() for _ in range(self.loads.size()))


def brighten(sample):
    sample["image"] += 1
    return sample["image"][:2], random.random()


@pytest.mark.parametrize(("method", "loader"), [("fork", "ours"), *((method, "torch's") for method in START_METHODS)])
def test_each_sample_is_loaded_once_for_all_workers_and_epochs_and_transformed_each_time(method, loader):
    kind = shmstage.Loader if loader == "ours" else pytest.importorskip("torch").utils.data.DataLoader
    dataset = CachedDataset(logged := Logged(), "1MB", transform=brighten)
    batches = kind(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    rows = [
        (image.tolist(), float(drawn))
        for _ in range(2)
        for batch in batches
        for image, drawn in zip(*batch, strict=True)
    ]
    assert sorted(image for image, _ in rows) == sorted([[index + 1] * 2 for index in range(24)] * 2)
    assert len({drawn for _, drawn in rows}) == 48 and 24 <= len(logged.loaded()) < 48
    stats = dataset.stats()
    assert (stats.hits, stats.misses, stats.samples) == (24, 24, 24) and 0 < stats.nbytes - 24 * SIZE < 24 * 200


def test_a_sample_is_the_same_and_private_whether_or_not_it_was_kept():
    samples = [(np.arange(6).reshape(2, 3).T, [1], np.broadcast_to(np.int8(3), SIZE))]
    for limit in (SIZE // 2, 0):
        dataset = CachedDataset([*samples * 99], limit)
        for _ in range(3):
            assert_same(found := dataset[np.int64(-1)], samples[0])
            found[0][:], found[2][:] = 0, 0
            found[1].clear()
    assert samples[0][0].sum() == 15 and dataset.stats().samples == 1


def test_at_the_limit_it_keeps_what_it_has(unchecked):
    dataset = CachedDataset(logged := Logged(), 10.5 * SIZE)
    for _ in range(3):
        assert [sample["image"][0] for sample in dataset] == list(range(24))
    assert logged.loaded() == sorted([*range(10), *list(range(10, 24)) * 3]) and dataset.stats().nbytes < 10.5 * SIZE


def test_full_shared_memory_makes_it_load_again_and_it_leaves_some_for_others():
    code = """
        dataset = shmstage.CachedDataset([np.full(200_000, index, "u1") for index in range(80)], "1GB", shared_name="a")
        for _ in range(2):
            assert [int(sample.mean()) for sample in dataset] == list(range(80))
        assert 25 < dataset.stats().hits < 40
        with open("/dev/shm/other", "wb", buffering=0) as other:
            assert other.write(bytes(10**7)) > 800_000
        assert [int(sample.mean()) for sample in dataset] == list(range(80))
    """
    run_script(code, prefix=small_shm(8))


def stop(index):
    if index == 1 and os.environ.get("STOPS"):
        os.kill(os.getpid(), signal.SIGSTOP)


def stopped_while_loading(logged):
    job = Child(lambda: os.environ.update(STOPS="1") or CachedDataset(logged, 0, shared_name="a")[1]["name"])
    os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WNOWAIT)
    return job


@pytest.mark.parametrize("outcome", [signal.SIGCONT, signal.SIGKILL])
def test_a_job_loads_other_samples_while_it_waits_for_one_that_another_is_loading(outcome, monkeypatch, unchecked):
    monkeypatch.setattr(reader, "PATIENCE", 3600)
    kept = CachedDataset(logged := Logged(before=stop), 0, shared_name="a")
    first = stopped_while_loading(logged)
    second = Child(lambda: [each["name"] for each in CachedDataset(logged, 0, shared_name="a").__getitems__(range(4))])
    wait_until(lambda: kept.stats().samples == 3)
    os.kill(first.pid, outcome)
    assert second.result() == [f"{index}.jpg" for index in range(4)]
    assert logged.loaded() == sorted([0, 1, 2, 3] + [1] * (outcome == signal.SIGKILL))


def test_a_job_that_is_stopped_holds_nobody_up_for_long(monkeypatch, unchecked):
    monkeypatch.setattr(reader, "PATIENCE", 0.01)
    dataset = CachedDataset(logged := Logged(before=stop), 0, shared_name="a")
    first = stopped_while_loading(logged)
    assert dataset[1]["name"] == "1.jpg"
    os.kill(first.pid, signal.SIGCONT)
    assert first.result() == "1.jpg" and dataset.stats().samples == 1


def test_a_name_is_for_one_length_and_version_and_goes_with_its_last_job():
    first = CachedDataset([1, 2], 100, shared_name="a", version="v1")
    for samples, version in (([1], "v1"), ([1, 2], "")):
        with pytest.raises(InvalidArgumentError, match="of length 2 and version 'v1', and this is"):
            CachedDataset(samples, 100, shared_name="a", version=version)
    with pytest.warns(RuntimeWarning, match="first job's memory_limit: 100 B"):
        assert (first[0], CachedDataset([5, 6], 200, shared_name="a", version="v1")[0]) == (1, 5)
    del first
    wait_until(lambda: not segments())


def test_an_unlinked_cache_goes_on_loading():
    dataset = CachedDataset([1, 2], 0, shared_name="a")
    shmstage.unlink("a")
    assert list(dataset) == [1, 2]


def test_a_subclass_is_not_bypassed():
    class Doubled(CachedDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert next(iter(shmstage.Loader(Doubled([1, 2], 0), 2))).tolist() == [2, 4]


def test_bad_input_is_named():
    with pytest.raises(InvalidArgumentError, match="sample 1 cannot be pickled"):
        CachedDataset([1, lambda: 2], 0).__getitems__([0, 1])
    for arguments, options, text in [
        ((iter([1]), 0), {}, "map-style"),
        (([1], "much"), {}, "memory_limit"),
        (([1], "900TiB"), {}, "this machine's memory"),
        (([1], 0), {"transform": 3}, "transform"),
        (([1], 0), {"version": 2}, "version"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            CachedDataset(*arguments, shared_name="a", **options)
    assert not segments()


def test_a_deep_copy_has_a_cache_of_its_own_and_the_dataset_cannot_be_replaced():
    first = CachedDataset([1, 2], 0, shared_name="copied")
    second = copy.deepcopy(first)
    second.dataset[:] = 10, 20
    assert [first[0], second[0], second[1], first[1]] == [1, 10, 20, 2]
    with pytest.raises(AttributeError):
        first.dataset = [3, 4]


def test_getitems_alone_serves_only_if_it_gives_a_list_of_samples():
    class Together(Logged):
        def __getitem__(self, index):
            raise NotImplementedError

        def __getitems__(self, indices):
            return self.before(indices)

    assert CachedDataset(Together(before=list), 0)[3] == 3
    with pytest.raises(InvalidArgumentError, match="a list of one sample"):
        CachedDataset(Together(before=lambda indices: (indices, indices)), 0)[3]


def test_a_job_that_is_stopped_with_the_lock_is_not_waited_for_at_each_sample(monkeypatch):
    monkeypatch.setattr(stores, "SHUNNING_SECONDS", 3600)
    dataset = CachedDataset(range(10_000), 0)
    holder = stopped_lock_holder(types.SimpleNamespace(container=dataset._store), keep_checking)
    assert list(dataset) == list(range(10_000))  # which would take half an hour
    holder.kill()


def test_a_limit_that_fits_no_sample_is_refused():
    with pytest.raises(InvalidArgumentError, match="no sample fits the cache's memory_limit of 8 B"):
        list(CachedDataset(Logged(), 8))


def test_the_limit_counts_what_many_small_arrays_take():
    dataset = CachedDataset([[np.full(4, number, np.float32) for number in range(24)]] * 5000, "4MiB")
    assert len(list(dataset)) == 5000 and dataset.stats().samples > 500
    assert os.fstat(dataset._store._core.fd).st_blocks * 512 < 5 << 20


def test_a_pickle_of_a_cache_or_a_list_loads_after_its_job_has_ended():
    def job():
        cache = CachedDataset(range(5), 0)
        return pickle.dumps((list(cache) and cache, shmstage.SharedList("abc", shared_name="a")))

    cache, items = pickle.loads(Child(job).result())
    assert (cache.stats().samples, list(cache), list(items)) == (0, [0, 1, 2, 3, 4], ["a", "b", "c"])
