"""`enable(cache=)` and `shmstage run --cache --report`: an unchanged program gets the same batches, or no cache."""

import itertools
import os
import pickle
import random
import sys

import numpy as np
import pytest

import shmstage
from tests.helpers import finish, segments, shmstage_command, small_shm, start
from tests.loader.test_cache_identity import Counts, Jitter, Ramp, Rows, noisy

torch = pytest.importorskip("torch")
budget = pytest.importorskip("shmstage._torch.budget")
data = torch.utils.data


class Pops(Rows):
    def __init__(self):
        self.rows, self.left = range(8), list(range(100))

    def __getitem__(self, index):
        return self.left.pop()


class Cycles(Rows):
    def __init__(self):
        self.rows, self.numbers = range(8), itertools.count()

    def __getitem__(self, index):
        return next(self.numbers)


class Whole(Rows):
    def __getitems__(self, indices):
        return np.array(indices) - min(indices)


class Holds(Rows):
    def __init__(self):
        super().__init__()
        self.table = np.zeros(65 << 20, np.uint8)


CASES = {
    "no draws": (Rows, None),
    "random transform": (lambda: Rows(noisy), None),
    "own generator": (lambda: Rows(Jitter()), None),
    "counting step": (lambda: Rows(Ramp()), None),
    "subset": (lambda: data.Subset(Rows(noisy), [1, 2, 3, 5, 6, 7, 0, 4]), None),
    "draws outside": (lambda: Rows(before=noisy), "draws random numbers outside its transform"),
    "draws for one sample": (lambda: Rows(before=lambda row: noisy(row) if row == 5 else row), "draws random"),
    "uses the result": (lambda: Rows(noisy, after=abs), "goes on to use"),
    "counter": (lambda: Counts(5), "this Counts"),
    "list that shrinks": (Pops, "each time that it is loaded"),
    "iterator": (Cycles, "iterator, 'numbers',"),
    "whole batches": (Whole, "other samples in a batch"),
    "large array": (Holds, "above 64 MiB"),
    "tensors": (lambda: data.TensorDataset(torch.arange(8)), "in memory already"),
    "cached": (lambda: shmstage.CachedDataset(Rows(noisy), 0), "of its own"),
}


@pytest.fixture
def caching():
    yield lambda limit="1MB": shmstage.torch.enable(cache=limit)
    shmstage.torch.disable()


def epochs(dataset, count=3, **options):
    torch.manual_seed(0), random.seed(0)
    loader = data.DataLoader(dataset, **{"batch_size": 4, "shuffle": True} | options)
    return [[[np.asarray(batch).tolist() for batch in loader] for _ in range(count)], random.random()], loader


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_epochs_are_torchs_and_a_dataset_that_is_not_cached_has_a_reason(case, options, caching):
    make, refusal = CASES[case]
    expected, _ = epochs(make(), **options)
    caching()
    found, loader = epochs(make(), **options)
    stats = loader._shmstage.stats
    assert found == expected
    assert refusal in stats._cache_refusal if refusal else (stats._cache_refusal, stats.cache_hits) == (None, 8)


def own_dataset(_):
    assert type(data.get_worker_info().dataset) is Rows


@pytest.mark.parametrize("options", [{"batch_size": None}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_it_needs_no_batches_and_no_fork_and_workers_see_the_programs_dataset(options, caching):
    expected, _ = epochs(Rows(noisy), 2, **options | {"multiprocessing_context": None})
    caching()
    found, loader = epochs(Rows(noisy), 2, worker_init_fn=own_dataset, **options)
    assert found == expected and loader._shmstage.stats.cache_hits == 8


def test_an_error_of_the_dataset_is_its_own_and_leaves_the_cache_on(caching):
    caching()
    loader = data.DataLoader(Rows(before=lambda row: 1 / (row - 1)), 4)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches := iter(loader))
        assert len(next(batches)) == 4
    assert loader._shmstage.stats.cache_hits >= 4


def test_datasets_share_one_budget_and_keep_their_own_samples(caching):
    caching(100_000)
    loaders = [data.DataLoader(Rows(lambda row, n=n: np.full(10_000, n + row, "u1")), 8) for n in (0, 100)]
    for _ in range(3):
        assert [next(iter(loader))[:, 0].tolist() for loader in loaders] == [list(range(8)), list(range(100, 108))]
    assert [loader._shmstage.stats.cache_hits for loader in loaders] == [8, 1]
    assert budget._store.stats().nbytes <= 100_000


def test_a_new_loader_finds_the_samples_and_a_change_is_seen_and_a_loader_still_pickles(caching):
    caching()
    epochs(rows := Rows(), 1)
    assert (loader := epochs(rows, 1)[1])._shmstage.stats.cache_hits == 8
    rows.rows[5] = 50
    assert 50 in torch.cat(list(loader)) and 50 in torch.cat(list(pickle.loads(pickle.dumps(loader))))


PROGRAM = """
import os, random, torch

class Photographs:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(index)

class Noisy(Photographs):
    def __getitem__(self, index):
        return random.random()

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(4))

class Own(torch.utils.data.DataLoader):
    def _get_iterator(self):
        return iter([torch.ones(1)])

torch.manual_seed(0), random.seed(0)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
Noisy.__name__ = "Noisy\\x1b[2J"
photographs = Photographs(lambda index: index + random.random())
sampler = torch.utils.data.DistributedSampler(photographs, ranks, rank)
loaders = [torch.utils.data.DataLoader(photographs, 4, sampler=sampler, num_workers=1)]
loaders += [torch.utils.data.DataLoader(dataset, 4) for dataset in (Noisy(None), Stream())] + [Own([1])]
total = 0
for epoch in range(4):
    sampler.set_epoch(epoch)
    total += sum(float(batch.sum()) for loader in loaders for batch in loader)
    if ranks > 1:
        torch.distributed.barrier()
os.write(1, f"{total}\\n".encode())
"""


def test_the_report_has_each_loader_with_its_hit_rate_or_the_reason(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = *small_shm(), sys.executable, "-m", "shmstage", "run", "--cache", "1GiB", "--report", "train.py"
    out, err = start(*command, cwd=tmp_path).communicate(timeout=100)
    assert out == finish(start(sys.executable, "train.py", cwd=tmp_path))
    first, second, third, fourth = err.split("shmstage: the loader of ")[1:]
    assert first.startswith("Photographs (16 samples) at train.py:") and "hit rate: 75% of 64" in first
    assert "Served by shmstage. Epochs: 4." in first and "4 batches in" in first
    assert "Not cached: this Noisy\\x1b[2J draws random numbers" in second and "\x1b" not in err
    assert "Not cached: it is an iterable dataset" in third and "Not served" in fourth


def test_under_torchrun_the_ranks_share_the_cache_and_each_reports(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"
    options = {"cwd": tmp_path, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    out, err = shmstage_command("run", "--cache", "1MB", "--report", *torchrun, **options).communicate(timeout=100)
    expected = start(sys.executable, *torchrun, **options).communicate(timeout=100)[0]
    assert sorted(out.split()) == sorted(expected.split()) and len(out.split()) == 2, err
    assert err.count("hit rate: 75% of 32") == 2 and "shmstage, rank 1: " in err and not segments()


def test_a_size_that_is_none_is_refused_before_the_program_starts():
    out, err = shmstage_command("run", "--cache", "train.py", "-c", "print(1)").communicate(timeout=60)
    assert not out and "--cache is 'train.py', expected a number of bytes" in err


def test_a_dataset_that_changes_in_each_epoch_leaves_the_others_samples_alone(caching):
    caching()
    changing, steady = (data.DataLoader(Rows(kind), 4) for kind in (float, int))
    for epoch in range(3):
        changing.dataset.set_epoch(epoch)
        assert torch.cat(list(changing))[7] == 7 * 10**epoch and len(list(steady)) == 2
    assert steady._shmstage.stats.cache_hits == 8 and budget._store.size() == 2 * (8 + 1)
