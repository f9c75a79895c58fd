"""`enable(cache=)` and `shmstage run --cache --report`: an unchanged program gets the same batches."""

import os
import pickle
import random
import subprocess
import sys
import warnings

import pytest

import shmstage
from shmstage._cache import run
from tests.cache.photographs import NBYTES, Photographs, Stream, decoded
from tests.helpers import assert_same, finish, segments, shmstage_command, small_shm, start
from tests.loader.test_inherited import Calls

torch = pytest.importorskip("torch")
data = torch.utils.data


@pytest.fixture
def caching(monkeypatch):
    monkeypatch.setenv(run.ID_VARIABLE, os.urandom(8).hex())
    yield lambda limit="1MB", **options: shmstage.torch.enable(cache=limit, **options)
    shmstage.torch.disable()


class Iterable(Stream, data.IterableDataset):
    pass


def epochs(dataset, count=3, **options):
    torch.manual_seed(0), random.seed(0)
    loader = data.DataLoader(dataset, **{"batch_size": 4} | options)
    return [[list(loader) for _ in range(count)], random.random()], loader


@pytest.mark.parametrize("dataset", [lambda: Photographs(8), Iterable])
@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"num_workers": 1}], ids=str)
def test_epochs_are_torchs_and_later_ones_decode_nothing(dataset, options, caching):
    expected, _ = epochs(dataset(), **options)
    caching()
    found, loader = epochs(dataset(), **options)
    assert_same(found, expected)
    assert (loader._shmstage.stats.cache_hits, loader._shmstage.stats.cache_misses) == (8, 0)


@pytest.mark.parametrize("options", [{"num_threads": 4}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_it_serves_our_own_loader_its_threads_and_spawned_workers(options, caching):
    caching()
    epochs(Calls(decoded, 8), 1)
    list(loader := shmstage.Loader(Calls(decoded, 8), 4, **options))
    assert loader.stats().cache_hits == 8


def test_datasets_share_one_limit_and_a_loader_still_pickles(caching):
    caching(9.5 * NBYTES)
    stats = [epochs(Photographs(8, first), 2)[1]._shmstage.stats for first in (0, 100)]
    assert [each.cache_hits for each in stats] == [8, 1] and 0 < stats[1].cache_refused_bytes - 7 * NBYTES < 700
    assert len(list(pickle.loads(pickle.dumps(epochs(Photographs(8), 1)[1])))) == 2


def test_it_warns_once_of_a_loader_that_decodes_nothing(caching):
    caching()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epochs(range(40), 4), epochs(Photographs(40))
    assert ["this range have called no decoder" in str(each.message) for each in caught] == [True]


def test_a_folder_alone_serves_a_later_run_and_disable_ends_it(caching, tmp_path):
    for hits in (0, 8):
        caching(None, cache_path=tmp_path, cache_disk_limit="1MB")
        assert epochs(Photographs(8), 1)[1]._shmstage.stats.cache_hits == hits and not run.store().memory.size()
        shmstage.torch.disable()
    assert run.store() is None


PROGRAM = """
import multiprocessing; multiprocessing.set_start_method("fork")
import os, random, torch
from tests.cache.photographs import decoded

class Photographs:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(int(decoded(index).sum()))

class Noisy(Photographs):
    def __getitem__(self, index):
        return random.random()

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
loaders += [torch.utils.data.DataLoader(dataset, 4) for dataset in (Noisy(None),)] + [Own([1])]
total = 0
for epoch in range(4):
    sampler.set_epoch(epoch)
    total += sum(float(batch.sum()) for loader in loaders for batch in loader)
    if ranks > 1:
        torch.distributed.barrier()
os.write(1, f"{total}\\n".encode())
"""


def test_the_report_has_each_loader_with_its_hit_rate(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = *small_shm(), sys.executable, "-m", "shmstage", "run", "--cache", "1GiB", "--report", "train.py"
    out, err = start(*command, cwd=tmp_path).communicate(timeout=100)
    assert out == finish(start(sys.executable, "train.py", cwd=tmp_path))
    first, second, third = err.split("shmstage: the loader of ")[1:]
    assert first.startswith("Photographs (16 samples) at train.py:") and "hit rate: 75% of 64" in first
    assert "Served by shmstage. Epochs: 4." in first and "4 batches in" in first
    assert second.startswith("Noisy\\x1b[2J (16") and "hit rate" not in second and "\x1b" not in err
    assert "nothing to keep" in err and "Not served" in third


def test_under_torchrun_the_ranks_share_the_cache_and_each_reports(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"
    options = {"cwd": tmp_path, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    out, err = shmstage_command("run", "--cache", "1MB", "--report", *torchrun, **options).communicate(timeout=100)
    expected = start(sys.executable, *torchrun, **options).communicate(timeout=100)[0]
    assert sorted(out.split()) == sorted(expected.split()) and len(out.split()) == 2, err
    assert err.count("hit rate: 75% of 32") == 2 and "shmstage, rank 1: " in err and not segments()


RANK = """
import os, sys, shmstage
from tests.cache.photographs import Photographs
list(loader := shmstage.Loader(Photographs(8), 4))
print(loader.stats().cache_hits, flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.parametrize(("ports", "hits"), [("11", "8"), ("12", "0")])
def test_ranks_that_each_have_their_own_run_share_one_cache_and_leave_nothing(ports, hits, monkeypatch):
    monkeypatch.delenv(run.ID_VARIABLE, raising=False)
    found, ranks = [], []
    for port in ports:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": str(os.getpid()), "MASTER_PORT": port}
        ranks.append(shmstage_command("run", "--cache", "1MB", "-c", RANK, env=os.environ | job, stdin=subprocess.PIPE))
        found.append(ranks[-1].stdout.readline().strip())
    assert found == ["0", hits] and list(map(finish, ranks)) == ["", ""] and not segments()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--cache", "train.py"], "--cache is 'train.py', expected a number of bytes"),
        (["--cache", "8"], "--cache is 8, expected enough bytes"),
        (["--cache-disk-limit", "1GB"], "--cache-disk-limit needs --cache-path"),
        (["--cache-path", "/dev/null/a"], "a folder that can be read or made"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_starts(options, text):
    out, err = shmstage_command("run", *options, "-c", "print(1)").communicate(timeout=60)
    assert not out and text in err
