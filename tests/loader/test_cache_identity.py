"""A cache gives what its dataset would give, whatever that draws and however it changes, or else it refuses."""

import multiprocessing
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import shmstage
from shmstage import CachedDataset, InvalidArgumentError, Loader
from shmstage._datasets.digest import Digester
from shmstage._datasets.fingerprint import EpochWatch

MODULES_GENERATOR = np.random.default_rng(0)
WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Rows:
    scale = 1

    def __init__(self, transform=float, after=None, before=None):
        self.rows, self.transform, self.after, self.before = list(range(8)), transform, after, before

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] * self.scale
        sample = self.transform(self.before(row) if self.before else row)
        return self.after(sample) if self.after else sample

    def set_epoch(self, epoch):
        self.scale = 10**epoch


class Jitter:
    """It has a generator of its own, and notes what it did, as MONAI's transforms do."""

    def __init__(self):
        self.generator, self.latest = np.random.RandomState(0), None

    def __call__(self, row):
        self.latest = self.generator.random()
        return row + self.latest


def seldom(row):
    return row + (random.random() < 1e-9)


def noisy(row):
    return row + random.random()


def epochs(dataset, workers, count=3, **options):
    loader = Loader(dataset, 4, True, num_workers=workers, seed=0, **options)
    return [np.concatenate(list(loader)).tolist() for _ in range(count)]


@WORKERS
@pytest.mark.parametrize("make", [lambda: float, lambda: noisy, Jitter, lambda: lambda row: row > 5 and noisy(row)])
def test_a_transform_draws_at_each_read_as_it_would_without_the_cache(make, workers):
    cached = CachedDataset(rows := Rows(transform := make()), 0)
    assert epochs(cached, workers) == epochs(Rows(make()), workers)
    assert (cached.stats().misses, cached.stats().hits) == (8, 16) and rows.transform is transform


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (Rows(before=seldom), "draws random numbers outside"),
        (Rows(after=seldom), "draws random numbers outside"),
        (Rows(before=Jitter()), "draws random numbers outside"),
        (Rows(before=lambda row: row + (MODULES_GENERATOR.random() < 1e-9)), "draws random numbers outside"),
        (Rows(before=lambda row: row + np.random.default_rng().random()), "another sample 3 each time"),
        (Rows(noisy, after=abs), "goes on to use the result"),
        (Rows(noisy, after=lambda sample: 1 if sample else 0), "goes on to use the result"),
        (Rows(noisy, after=lambda sample: isinstance(sample, float)), "depends on the result"),
    ],
)
def test_what_cannot_be_split_is_refused_unless_it_is_frozen(dataset, cause):
    with pytest.raises(InvalidArgumentError, match=f"{cause}.*freeze=True"):
        CachedDataset(dataset, 0)[3]
    frozen = CachedDataset(dataset, 0, freeze=True)
    assert list(frozen) == list(frozen) and frozen.stats().hits == 8


def test_the_datasets_own_error_is_passed_on():
    with pytest.raises(ZeroDivisionError):
        CachedDataset(Rows(noisy, after=lambda sample: 1 / 0), 0)[0]


CHANGES = {
    "length": lambda rows: rows.rows.extend([20, 21, 22, 23]),
    "item": lambda rows: rows.rows.__setitem__(3, 99),
    "setting": lambda rows: setattr(rows, "scale", 3),
    "kept transform": lambda rows: setattr(rows, "before", lambda row: -row),
}


@WORKERS
@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_the_next_epoch_starts_afresh(change, workers):
    cached = CachedDataset(rows := Rows(noisy), 0)
    epochs(cached, workers, 1)
    CHANGES[change](rows)
    assert epochs(cached, workers, 2) == epochs(rows, workers, 2)
    assert (cached.stats().samples, cached.stats().hits) == (len(rows), len(rows))


def test_a_change_is_noticed_where_nobody_asks_for_the_length():
    cached = CachedDataset(rows := Rows(), 0)
    for rows.scale in (1, 2, 1):
        assert [cached[index] for index in range(8)] == [rows.scale * index for index in range(8)]


def test_what_is_assigned_to_the_cache_reaches_the_dataset():
    cached = CachedDataset(rows := Rows(), 0)
    assert cached[2] == 2
    cached.scale, cached.transform = 3, str
    assert (cached[2], rows.scale, cached.transform) == ("6", 3, str)


def test_a_setting_is_seen_to_change_when_there_is_no_time_for_a_fingerprint(monkeypatch):
    monkeypatch.setattr(EpochWatch, "has_time", lambda watch: False)
    cached = CachedDataset(rows := Rows(), 0)
    for rows.scale in (1, 2, 3):
        assert cached[1] == rows.scale


@WORKERS
def test_a_change_that_no_fingerprint_covers_is_found_by_comparing(workers, monkeypatch):
    epochs(cached := CachedDataset(Rows(), 0), workers)
    monkeypatch.setattr(Rows, "scale", 5)
    assert epochs(cached, workers) == epochs(Rows(), workers)


def test_a_dataset_whose_samples_depend_on_their_batch_is_refused():
    class Padded(Rows):
        def __getitems__(self, indices):
            return [max(indices)] * len(indices)

    with pytest.raises(InvalidArgumentError, match="other samples in a batch than one by one"):
        epochs(CachedDataset(Padded(), 0), 0)


def test_set_epoch_reaches_the_dataset_in_persistent_workers():
    loader = Loader(CachedDataset(Rows(), 0), 4, num_workers=2, persistent_workers=True)
    for epoch in (0, 1, 2):
        loader.set_epoch(epoch)
        assert np.concatenate(list(loader)).tolist() == [10**epoch * index for index in range(8)]


class OpensLate(Rows):
    file = None

    def __getitem__(self, index):
        self.file = self.file or os.urandom(8)
        return index


@WORKERS
def test_what_loading_itself_changes_does_not_empty_the_cache(workers):
    epochs(cached := CachedDataset(OpensLate(), 0), workers)
    assert cached.stats().misses == 8


def test_nor_does_a_count_of_loads_in_shared_memory():
    count = multiprocessing.Value("i")

    def counted(row):
        with count.get_lock():
            count.value += 1
        return row

    epochs(cached := CachedDataset(Rows(before=counted), 0), 2)
    assert cached.stats().misses == 8 <= count.value


def test_two_folds_under_one_name_each_get_their_own_samples():
    first, second, third = (CachedDataset(list(fold), 0, shared_name="a") for fold in ("abc", "abd", "abc"))
    assert ["".join(cache) for cache in (first, second, first, third)] == ["abc", "abd", "abc", "abc"]
    assert first.stats().misses == 6


def test_a_name_whose_files_have_changed_is_refused_until_it_is_cleared(tmp_path):
    def job():
        return CachedDataset(Rows(before=lambda _: (tmp_path / "file").read_text()), 0, shared_name="a")

    (tmp_path / "file").write_text("1")
    first = job()
    assert first[0] == 1
    (tmp_path / "file").write_text("2")
    with pytest.raises(InvalidArgumentError, match=r"another sample 0.*clear\(\)"):
        job()[0]
    first.clear()
    assert (job()[0], first[0]) == (2, 2)


def test_it_has_the_datasets_attributes_and_takes_what_that_takes():
    cached = CachedDataset(array := np.arange(12).reshape(6, 2), 0)
    assert cached.shape == (6, 2) and cached[[1, 3]].tolist() == array[[1, 3]].tolist()


@pytest.mark.parametrize("other", [["a", "c"], ["a"]])
def test_a_named_list_refuses_other_items(other):
    first = shmstage.SharedList(["a", "b"], shared_name="a")
    with pytest.raises(InvalidArgumentError, match="its own shared_name"):
        shmstage.SharedList(other, shared_name="a")
    assert list(shmstage.SharedList(("a", "b"), shared_name="a")) == list(first)


def test_a_digest_tells_values_apart_and_is_the_same_in_every_process():
    many = [(f"{index}.jpg", index) for index in range(1000)]
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, np.ones(2), np.ones(2, "f4"), np.ones((2, 1)), many]
    values += [[*many[:700], ("x", 1), *many[701:]], lambda: 1, lambda: 2, range(3), range(4), Rows(int), Rows(float)]
    assert len({Digester()(value) for value in values}) == len(values)
    code = "from shmstage._datasets.digest import *; print(Digester()([set('abcdef'), lambda x: x in {'a', 'b'}]))"
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in seeds}) == 1
