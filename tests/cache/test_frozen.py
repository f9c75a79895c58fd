"""CachedDataset with `freeze=True`: whole samples by their index."""

import copy
import functools
import io
import os
import random
import signal
import types

import numpy as np
import pytest
from PIL import Image

import shmstage
from shmstage import CachedDataset, InvalidArgumentError
from shmstage._cache import results
from shmstage._containers import cache_memory
from tests.helpers import (
    START_METHODS,
    Child,
    assert_same,
    die,
    in_thread,
    keep_checking,
    run_script,
    segments,
    small_shm,
    stopped_lock_holder,
    wait_until,
)

SIZE = 20_000


frozen = functools.partial(CachedDataset, freeze=True)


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
    dataset = frozen(logged := Logged(), "1MB", transform=brighten)
    batches = kind(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    rows = [
        (image.tolist(), float(drawn))
        for _ in range(2)
        for batch in batches
        for image, drawn in zip(*batch, strict=True)
    ]
    assert sorted(image for image, _ in rows) == sorted([[index + 1] * 2 for index in range(24)] * 2)
    assert len({drawn for _, drawn in rows}) == 48 and logged.loaded() == list(range(24))
    stats = dataset.stats()
    assert (stats.hits, stats.misses, stats.samples) == (24, 24, 24) and 0 < stats.nbytes - 24 * SIZE < 24 * 200


def test_a_sample_is_the_same_and_private_whether_or_not_it_was_kept():
    samples = [(np.arange(6).reshape(2, 3).T, [1], np.broadcast_to(np.int8(3), SIZE))]
    for limit in (SIZE // 2, 0):
        dataset = frozen([*samples * 99], limit)
        for _ in range(3):
            assert_same(found := dataset[np.int64(-1)], samples[0])
            found[0][:], found[2][:] = 0, 0
            found[1].clear()
    assert samples[0][0].sum() == 15 and dataset.stats().samples == 1


def test_at_the_limit_it_keeps_what_it_has():
    dataset = frozen(logged := Logged(), 10.5 * SIZE)
    for _ in range(3):
        assert [sample["image"][0] for sample in dataset] == list(range(24))
    assert logged.loaded() == sorted([*range(10), *list(range(10, 24)) * 3]) and dataset.stats().nbytes < 10.5 * SIZE


def test_full_shared_memory_makes_it_load_again_and_it_leaves_some_for_others():
    code = """
        samples = [np.full(200_000, index, "u1") for index in range(80)]
        dataset = shmstage.CachedDataset(samples, "1GB", shared_name="a", freeze=True)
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
    job = Child(lambda: os.environ.update(STOPS="1") or frozen(logged, 0, shared_name="a")[1]["name"])
    os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WNOWAIT)
    return job


def waiting_for(seconds, monkeypatch):
    monkeypatch.setattr(results, "result_of", functools.partial(results.result_of, patience=seconds))


@pytest.mark.parametrize("outcome", [signal.SIGCONT, signal.SIGKILL])
def test_a_job_waits_for_a_sample_that_another_is_loading(outcome, monkeypatch):
    waiting_for(3600, monkeypatch)
    kept = frozen(logged := Logged(before=stop), 0, shared_name="a")
    first = stopped_while_loading(logged)
    second = Child(lambda: [each["name"] for each in frozen(logged, 0, shared_name="a").__getitems__(range(4))])
    wait_until(lambda: kept.stats().samples == 1)
    os.kill(first.pid, outcome)
    assert second.result() == [f"{index}.jpg" for index in range(4)]
    assert logged.loaded() == sorted([0, 1, 2, 3] + [1] * (outcome == signal.SIGKILL))


def test_a_job_that_is_stopped_holds_nobody_up_for_long(monkeypatch):
    waiting_for(0.01, monkeypatch)
    dataset = frozen(logged := Logged(before=stop), 0, shared_name="a")
    first = stopped_while_loading(logged)
    assert dataset[1]["name"] == "1.jpg"
    os.kill(first.pid, signal.SIGCONT)
    assert first.result() == "1.jpg" and dataset.stats().samples == 1


def test_datasets_and_versions_under_one_name_never_mix_and_the_name_goes_with_its_last_job():
    first = frozen([1, 2], 1000, shared_name="a", version="v1")
    with pytest.warns(RuntimeWarning, match="first job's memory_limit: 1.0 KB"):
        assert (first[0], frozen([5, 6], 2000, shared_name="a", version="v1")[0]) == (1, 5)
    assert [frozen([1, 2], 1000, shared_name="a", version=version)[0] for version in ("v1", "v2")] == [1, 1]
    assert (first.stats().misses, first.stats().hits) == (3, 1)
    del first
    wait_until(lambda: not segments())


class Limits:
    ceiling = 3


class Table:
    def __init__(self, rows, limits=None):
        self.rows, self.limits, self.scale = rows, limits, 1

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return min(self.rows[index] * self.scale, self.limits.ceiling if self.limits else 99)


def test_a_fingerprint_has_all_of_a_large_array_and_the_constants_of_a_helpers_class(monkeypatch):
    kept, rows = frozen([0], 0, shared_name="a"), np.zeros(65 << 20, np.uint8)
    for value in (1, 2):
        rows[10_000] = value
        assert frozen(Table(rows), 0, shared_name="a")[10_000] == value
        monkeypatch.setattr(Limits, "ceiling", value)
        assert frozen(Table([9], Limits()), 0, shared_name="a")[0] == value
    assert kept.stats().samples == 4


@pytest.mark.parametrize("name", ["", "a"])
def test_samples_stay_until_clear_an_assignment_or_a_change_of_length(name):
    cache = frozen(table := Table([1, 2]), 0, shared_name=name)
    assert list(cache) == [1, 2]
    table.rows[0], table.scale = 3, 2
    cache.set_epoch(1)
    assert list(cache) == [1, 2]
    cache.clear()
    assert list(cache) == [6, 4]
    cache.scale = 3
    assert list(cache) == [9, 6]
    table.rows[:] = 1, 1, 1
    assert list(cache) == [3, 3, 3] and cache.stats().samples == (7 if name else 3)


def test_after_clear_a_changed_dataset_is_not_taken_for_the_former(tmp_path):
    options = {"path": tmp_path, "disk_limit": 0}
    cache = frozen(table := Table([1]), 0, **options)
    table.scale = 2
    cache.clear()
    assert (cache[0], frozen(Table([1]), 0, **options)[0]) == (2, 1)


@pytest.mark.parametrize("sampler", [None, [0, 1]])
def test_a_length_that_comes_back_does_not_bring_its_samples_back_in_workers(sampler):
    cache = frozen(table := Table([0, 0]), 0)
    for table.rows in ([1] * 3, [2] * 4, [3] * 3):
        assert set(shmstage.Loader(cache, None, sampler=sampler, num_workers=1)) == set(table.rows)


def test_a_load_that_an_assignment_overtakes_is_not_kept(tmp_path):
    class Overtaken(Table):
        def __getitem__(self, index):
            for cache in iter(overtaking.pop, None):
                cache.scale = 2
            overtaking.append(None)
            return self.scale

    overtaking = [None]
    first, second = (frozen(Overtaken([1]), 1, path=tmp_path, disk_limit=0) for _ in range(2))
    overtaking.append(first)
    assert (first[0], second[0]) == (2, 1)


def test_an_assignment_to_a_copy_leaves_the_originals_samples():
    list(cache := frozen(table := Table([1, 2]), 0))
    (other := copy.copy(cache)).scale = 2
    table.rows[0] = 5
    assert (list(cache), list(other)) == ([1, 2], [10, 4])


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_sample_that_was_being_loaded_during_clear_is_not_kept(is_on_disk, tmp_path):
    began, go_on, labels = shmstage.Queue(), shmstage.Queue(), shmstage.Queue()

    class Slow(Table):
        def __getitem__(self, index):
            began.put(label := labels.get())
            go_on.get()
            return label

    cache = frozen(Slow([0]), 0, **{"path": tmp_path, "disk_limit": 0} if is_on_disk else {})
    labels.put("old"), labels.put("new")
    first = in_thread(cache.__getitem__, 0)
    began.get(), cache.clear(), go_on.put(1), go_on.put(1)
    assert (first.result(), cache[0], cache[0]) == ("old", "new", "new")


def test_an_image_comes_back_decoded_with_its_palette_and_info_and_an_animation_is_refused():
    sprite = Image.new("RGBA", (4, 4), (200, 10, 10, 30)).quantize(4)
    sprite.info["dpi"] = 72, 72
    sprite.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[Image.new("P", (4, 4), "blue")])
    cache = frozen([sprite, Image.open(file)], 0)
    for _ in range(2):
        assert cache[0].convert("RGBA").getpixel((0, 0)) == (200, 10, 10, 30) and cache[0].info == sprite.info
    with pytest.raises(InvalidArgumentError, match="several frames"):
        cache[1]


def test_a_named_cache_that_a_killed_job_has_left_is_reclaimed_by_the_next():
    Child(lambda: die(list(cache := frozen([7], 0, shared_name="a")), cache)).wait()
    assert len(segments()) == 1
    assert list(other := frozen(range(3), 0, shared_name="a")) == [0, 1, 2] == list(other) and len(segments()) == 1


def test_an_unlinked_cache_goes_on_loading():
    dataset = frozen([1, 2], 0, shared_name="a")
    shmstage.unlink("a")
    assert list(dataset) == [1, 2]


def test_a_subclass_is_not_bypassed():
    class Doubled(CachedDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert next(iter(shmstage.Loader(Doubled([1, 2], 0, freeze=True), 2))).tolist() == [2, 4]


def test_a_sample_that_cannot_be_pickled_is_named():
    with pytest.raises(InvalidArgumentError, match="sample 1 cannot be pickled"):
        frozen([1, lambda: 2], 0).__getitems__([0, 1])


def test_a_deep_copy_has_a_cache_of_its_own_and_the_dataset_cannot_be_replaced():
    first = frozen([1, 2], 0, shared_name="copied")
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

    assert frozen(Together(before=list), 0)[3] == 3
    with pytest.raises(InvalidArgumentError, match="a list of one sample"):
        frozen(Together(before=lambda indices: (indices, indices)), 0)[3]


def test_a_job_that_is_stopped_with_the_lock_is_not_waited_for_at_each_sample(monkeypatch):
    monkeypatch.setattr(cache_memory, "SHUNNING_SECONDS", 3600)
    dataset = frozen(range(10_000), 0)
    holder = stopped_lock_holder(types.SimpleNamespace(container=dataset._store.memory), keep_checking)
    assert list(dataset) == list(range(10_000))  # which would take half an hour
    holder.kill()


def test_a_limit_that_fits_no_sample_is_refused():
    with pytest.raises(InvalidArgumentError, match="no sample fits the cache's memory_limit of 8 B"):
        list(frozen(Logged(), 8))


def test_the_limit_counts_what_many_small_arrays_take():
    dataset = frozen([[np.full(4, number, np.float32) for number in range(24)]] * 5000, "4MiB")
    assert len(list(dataset)) == 5000 and dataset.stats().samples > 500
    assert os.fstat(dataset._store.memory._core.fd).st_blocks * 512 < 5 << 20
