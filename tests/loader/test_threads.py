"""`num_threads`, and the advice of `str(stats)`."""

import os
import random
import threading

import numpy as np
import pytest

from shmstage import CachedDataset, InvalidArgumentError, Loader
from shmstage._loader.stats import LoaderStats, Setup
from tests.helpers import PATIENCE, run_script
from tests.loader.test_inherited import Calls

WORKERS = pytest.mark.parametrize("workers", [0, 2])
_barrier = threading.Barrier(4)


class Meets:
    """A thread gets its sample only when three others load theirs."""

    def __init__(self, transform=int):
        self.transform = transform

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if threading.current_thread() is not threading.main_thread():
            _barrier.wait(PATIENCE)
        return self.transform(index)


def noisy(index):
    return index + random.random()


def epoch(dataset, **options):
    return np.concatenate(list(Loader(dataset, 8, **options))).tolist()


def thread_name(_):
    return int(threading.current_thread().name.startswith("shmstage"))


@WORKERS
def test_a_batchs_samples_are_loaded_at_once_and_come_in_order(workers):
    assert epoch(Meets(), num_workers=workers, num_threads=4, seed=1) == list(range(32))
    assert epoch(Meets(thread_name), num_workers=workers, num_threads=4) == [1] * 32


def test_threads_reach_through_subsets_and_concatenations():
    data = pytest.importorskip("torch").utils.data
    both = data.ConcatDataset([Meets(), data.Subset(Meets(thread_name), range(8))])
    assert epoch(data.Subset(both, range(24, 40)), num_threads=4) == [*range(24, 32), *[1] * 8]


@WORKERS
@pytest.mark.parametrize("errors", [0, 99])
def test_with_a_seed_a_dataset_that_draws_is_refused(workers, errors):
    assert len(epoch(Meets(noisy), num_workers=workers, num_threads=4)) == 32
    with pytest.raises(InvalidArgumentError, match="seed= could not hold"):
        epoch(Meets(noisy), num_workers=workers, num_threads=4, seed=0, max_errors=errors)


@WORKERS
def test_a_frozen_cache_loads_in_the_threads_and_draws_in_order(workers):
    loaded = CachedDataset(Meets(thread_name), 0, freeze=True)
    assert epoch(loaded, num_workers=workers, num_threads=4) == [1] * 32
    cached, options = CachedDataset(Meets(), 0, transform=noisy, freeze=True), {"num_workers": workers, "seed": 0}
    for _ in range(2):
        assert epoch(cached, num_threads=4, **options) == epoch(Meets(noisy), **options)
    assert (cached.stats().misses, cached.stats().hits) == (32, 32)


class Seldom:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.transform(index)

    def __init__(self, transform=lambda index: noisy(index) if index > 20 else float(index)):
        self.transform = transform


@pytest.mark.parametrize("freeze", [False, True])
def test_with_a_seed_a_cache_does_not_hide_a_draw_in_a_thread(freeze):
    with pytest.raises(InvalidArgumentError, match="seed= could not hold"):
        epoch(CachedDataset(Seldom(), 0, freeze=freeze), num_threads=4, seed=0)


@WORKERS
def test_an_error_names_its_sample_or_is_left_out(workers, forking):
    dataset, options = Seldom(lambda index: 1 // (index != 11) * index), {"num_workers": workers, "num_threads": 4}
    with pytest.raises(ZeroDivisionError) as raised:
        epoch(dataset, **options)
    assert "sample 11." in str(raised.value) + "".join(getattr(raised.value, "__notes__", ()))
    with pytest.warns(RuntimeWarning, match="sample 11 is left out"):
        assert epoch(dataset, max_errors=1, **options) == [*range(11), *range(12, 32)]


def test_threads_that_would_share_a_files_offset_are_refused(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(32)))
    with open(tmp_path / "data", "rb") as file:
        dataset = Seldom(lambda index: os.pread(file.fileno(), 1, index)[0])
        dataset.file = file
        assert epoch(dataset, num_threads=4) == list(range(32))
        dataset.transform = lambda index: file.seek(index + 1) and file.read(1)
        with pytest.raises(InvalidArgumentError, match="one open file, its attribute 'file'"):
            epoch(dataset, num_threads=4)


def test_where_threads_cannot_help_they_are_refused_or_warned_of():
    for dataset, options in ((iter([1]), {}), ([1], {"batch_size": None})):
        with pytest.raises(InvalidArgumentError, match="excludes num_threads"):
            Loader(dataset, num_threads=2, **options)
    (dataset := Seldom()).__getitems__ = list
    with pytest.warns(UserWarning, match="num_threads has no effect"):
        assert epoch(dataset, num_threads=2) == list(range(32))


@WORKERS
def test_stats_count_the_reads_of_a_cache_and_the_time_that_the_dataset_is_blocked(workers, forking):
    def slow(index):
        threading.Event().wait(0.002)
        return index

    loader = Loader(CachedDataset(Seldom(slow), 0, freeze=True), 8, num_workers=workers)
    assert str(loader.stats()) == "No batch has been loaded in this epoch."
    first, second = (list(loader) and loader.stats() for _ in range(2))
    assert (first.cache_misses, first.cache_hits, second.cache_misses, second.cache_hits) == (32, 0, 0, 32)
    assert "The cache had 32 of 32 reads (100%)" in str(second)
    assert 0 <= first.waiting_for_storage_seconds <= first.loading_seconds


@pytest.mark.parametrize(
    ("fields", "setup", "advice"),
    [
        ({"training_seconds": 100}, {}, "nothing to change"),
        ({"first_batch_seconds": 20}, {}, "persistent_workers=True"),
        ({"waiting_for_room_seconds": 20}, {"has_memory_limit": True}, "memory_limit"),
        ({"waiting_for_storage_seconds": 8}, {"could_add_threads": True}, "num_threads"),
        ({}, {"num_workers": 0}, "Pass num_workers="),
        (
            {"cache_misses": 5, "cache_hits": 5, "cache_refused_bytes": 2000},
            {},
            "more memory: it had no room for 2.0 KB",
        ),
        ({"cache_misses": 5}, {}, "need not be decoded again"),
        ({"collating_seconds": 20}, {}, "cheaper to collate"),
        ({"cache_hits": 5}, {}, "memoize"),
        ({}, {}, "CachedDataset"),
        ({}, {"has_cache": True}, "memoize"),
    ],
)
def test_the_summary_ends_with_the_change_that_would_help_most(fields, setup, advice):
    figures = {"batches": 10, "waited_seconds": 5, "training_seconds": 1, "loading_seconds": 10} | fields
    assert advice in str(LoaderStats(**figures, _setup=Setup(**{"num_workers": 1024} | setup))).splitlines()[-1]


def test_a_cache_does_not_hide_a_shared_file_that_is_opened_late(tmp_path):
    class OpensLate(Seldom):
        file = None

        def __getitem__(self, index):
            self.file = self.file or open(tmp_path / "data", "rb")  # noqa: SIM115
            return self.transform(self.file.seek(index + 1))

    (tmp_path / "data").write_bytes(bytes(32))
    with pytest.raises(InvalidArgumentError, match="one open file"):
        epoch(CachedDataset(OpensLate(int), 0), num_threads=4)


def test_with_a_seed_a_dataset_that_draws_from_its_own_generator_is_refused_too():
    (dataset := Seldom(lambda index: dataset.generator.random())).generator = np.random.default_rng(0)
    with pytest.raises(InvalidArgumentError, match="seed= could not hold"):
        epoch(dataset, num_threads=4, seed=0)


def test_threads_have_the_callers_settings():
    torch = pytest.importorskip("torch")

    def settings(_):
        return torch.is_grad_enabled(), torch.ones(1).device.type, torch.is_autocast_enabled("cpu"), np.geterr()["over"]

    loader = Loader(Calls(settings, 4), 2, collate_fn=set, num_threads=2)
    batches, plain = iter(loader), settings(0)
    with torch.no_grad(), torch.device("meta"), torch.autocast("cpu"), np.errstate(over="raise"):
        assert next(batches) == {(False, "meta", True, "raise")}
    assert next(batches) == {plain}


def test_threads_go_on_once_the_main_thread_has_ended():
    code = """
        import threading
        def train():
            for batch in shmstage.Loader(range(8), 4, num_threads=2):
                print(batch), has_begun.set(), threading.main_thread().join()
        has_begun = threading.Event()
        threading.Thread(target=train).start()
        has_begun.wait()
    """
    assert run_script(code) == "[0 1 2 3]\n[4 5 6 7]\n"
