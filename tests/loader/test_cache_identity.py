"""A cache gives what its dataset would give, whatever that draws and however it changes, or else it refuses."""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import shmstage
from shmstage import CachedDataset, InvalidArgumentError, Loader
from shmstage._base.generators import Generators
from shmstage._datasets import checks
from shmstage._datasets.digest import Digester
from shmstage._datasets.fingerprint import EpochWatch
from tests.helpers import Child, die, segments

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


def unseen(row):
    """No fingerprint covers the environment, and sample 0 does not show it."""
    return row * int(os.getenv("FACTOR", "1"))


@WORKERS
def test_a_change_that_no_fingerprint_covers_is_found_by_comparing(workers, monkeypatch):
    epochs(cached := CachedDataset(Rows(before=unseen), 0), workers)
    monkeypatch.setenv("FACTOR", "5")
    assert epochs(cached, workers) == epochs(Rows(before=unseen), workers)


CORRECTIONS = {}


def corrected(row):
    return CORRECTIONS.get(row, row)


class Relabelled(Rows):
    swaps = ()

    def __getitem__(self, index):
        return -1 if index in self.swaps else corrected(index)


@WORKERS
@pytest.mark.parametrize("where", ["global", "class attribute"])
def test_a_change_to_one_sample_from_outside_the_dataset_is_seen(workers, where, monkeypatch):
    monkeypatch.setattr(checks, "COMPARED", 0)
    epochs(cached := CachedDataset(Relabelled(), 0), workers)
    monkeypatch.setitem(CORRECTIONS, 5, -1) if where == "global" else monkeypatch.setattr(Relabelled, "swaps", (5,))
    assert [sorted(epoch) for epoch in epochs(cached, workers)] == [[-1, 0, 1, 2, 3, 4, 6, 7]] * 3


class Counts(Rows):
    def __init__(self, period):
        self.rows, self.loads, self.period = range(8), 0, period

    def __getitem__(self, index):
        self.loads += 1
        return index + self.loads // self.period


def test_a_dataset_may_count_its_loads_unless_its_samples_depend_on_that():
    assert list(CachedDataset(Counts(10**9), 0)) == list(range(8))
    with pytest.raises(InvalidArgumentError, match="changes its attribute 'loads' as it loads"):
        CachedDataset(Counts(1000), 0)[0]


class Ramp:
    calls = 0

    def __call__(self, row):
        self.calls += 1
        return row + self.calls * random.random()


def test_comparisons_do_not_advance_a_random_step_that_counts_its_calls():
    assert epochs(CachedDataset(Rows(Ramp()), 0), 0) == epochs(Rows(Ramp()), 0)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda generator: generator.gauss(0, 1)),
        (np.random.RandomState, np.random.RandomState.normal),
        (np.random.default_rng, lambda generator: generator.integers(9, dtype="u4")),
    ],
)
def test_every_draw_is_seen_and_undone_also_one_that_was_kept_from_the_last(make, draw):
    watched = Generators([generator := make(0)])
    for _ in range(4):
        before = watched.snapshot()
        assert not before.has_moved()
        drawn = draw(generator)
        assert before.has_moved()
        before.restore()
        assert not before.has_moved() and draw(generator) == drawn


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


def test_a_name_with_other_samples_than_its_dataset_is_refused_until_it_is_cleared(monkeypatch):
    def job():
        return CachedDataset(Rows(before=unseen), 0, shared_name="a")

    first = job()
    assert first[1] == 1
    monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(InvalidArgumentError, match=r"another sample 1.*clear\(\)"):
        job()[1]
    first.clear()
    assert (job()[1], first[1]) == (2, 2)


def test_jobs_that_differ_in_sample_0_share_nothing_and_those_that_differ_in_random_steps_share_all(monkeypatch):
    def job(transform):
        return CachedDataset(Rows(transform, before=lambda row: unseen(row + 1)), 0, shared_name="a")

    first = job(noisy)
    assert [int(row) for row in first] == [int(row) for row in job(seldom)] == list(range(1, 9))
    monkeypatch.setenv("FACTOR", "2")
    assert [int(row) for row in job(noisy)] == list(range(2, 18, 2)) and first.stats().misses == 16


def test_a_named_cache_that_a_killed_job_has_left_is_reclaimed_by_the_next():
    Child(lambda: die(list(cache := CachedDataset(Rows(), 0, shared_name="a")), cache)).wait()
    assert len(segments()) == 1
    other = CachedDataset(range(3), 0, shared_name="a")
    assert list(other) == [0, 1, 2] and len(segments()) == 1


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


@pytest.mark.parametrize("where", ["attribute", "step", "global"])
def test_a_setting_that_is_assigned_within_an_epoch_holds_at_once_and_spoils_no_later_epoch(where, monkeypatch):
    monkeypatch.setattr(checks, "COMPARED", 0)
    rows = Rows(Scale(), before=lambda row: row * SETTINGS.factor)
    holder = {"attribute": rows, "step": rows.transform, "global": SETTINGS}[where]
    name, rows.scale, cached = "factor" if where == "global" else "scale", 1, CachedDataset(rows, 0)
    for scales in ([1] * 4 + [2] * 4, [1] * 8):
        found = [setattr(holder, name, scale) or cached[index] for index, scale in enumerate(scales)]
        assert found == [index * scale for index, scale in enumerate(scales)]


SETTINGS = argparse.Namespace(factor=1, learning_rate=0.1)


class Scale:
    def __init__(self):
        self.scale = 1

    def __call__(self, row):
        return row * self.scale


def test_arguments_that_the_dataset_does_not_read_do_not_count(monkeypatch):
    list(cached := CachedDataset(Rows(before=lambda row: row * SETTINGS.factor), 0))
    monkeypatch.setattr(SETTINGS, "learning_rate", 0.2)
    assert list(cached) and cached.stats().hits == 8


def test_persistent_workers_see_a_shared_setting_change_at_once():
    factor = multiprocessing.Value("i", 1)
    (rows := Rows(before=lambda row: row * factor.value)).rows = range(64)
    loader = Loader(CachedDataset(rows, 0), 2, True, num_workers=4, persistent_workers=True)
    for factor.value in (1, 1, 2, 3):
        assert sorted(np.concatenate(list(loader))) == [factor.value * index for index in range(64)]


class HasNoAttributes:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return corrected(index)


class Lazy(HasNoAttributes):
    labels = None

    def __getitem__(self, index):
        self.labels = self.labels or list(range(8))
        return self.labels[index]


@pytest.mark.parametrize("kind", [HasNoAttributes, Lazy])
def test_an_edit_is_seen_in_a_dataset_that_began_with_no_attributes(kind, monkeypatch):
    cached = CachedDataset(dataset := kind(), 0)
    assert list(cached) == list(cached) and cached.stats().hits == 8
    for label in (50, 60):
        monkeypatch.setitem(CORRECTIONS, 5, label) if kind is HasNoAttributes else dataset.labels.__setitem__(5, label)
        assert list(cached)[5] == label


def test_two_datasets_that_clear_one_name_in_turn_keep_their_own_samples(monkeypatch):
    monkeypatch.setattr(checks, "COMPARED", 0)
    first, second = (CachedDataset([start + index for index in range(8)], 0, shared_name="a") for start in (0, 100))
    second[0]
    for clears, goes_on in ((first, second), (second, first)):
        clears.clear(), goes_on[1], clears[2]
    assert (list(second), list(first)) == (list(range(100, 108)), list(range(8)))


def test_max_errors_does_not_excuse_a_refusal():
    with pytest.raises(InvalidArgumentError, match="draws random numbers outside"):
        epochs(CachedDataset(Rows(before=lambda row: noisy(row) if row == 5 else row), 0), 0, max_errors=8)


class Sharded(HasNoAttributes):
    def __init__(self):
        self.shard = 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.shard = index // 16
        return index


def test_an_attribute_that_only_some_loads_assign_does_not_empty_the_cache():
    cached = CachedDataset(Sharded(), 0)
    assert list(cached) == list(cached) == list(cached) and cached.stats().misses == 64
