"""A cache's folder: later jobs, damage, kills, limits, other users, and what earlier releases have stored."""

import errno
import os
import pickle
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

from shmstage import CachedDataset, InvalidArgumentError, Loader
from shmstage._cache import disk, format_1
from shmstage._containers import codec
from tests.cache.photographs import Photographs, decoded
from tests.helpers import ROOT, Child, assert_same, die, run_script, small_shm, unshared, wait_until

DATA, ENTRY = ROOT / "tests/data", 20_480  # bytes of each of Large's files
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be several users")


class Large:
    def __init__(self, length=20, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(20_000, (self.first + index) % 256, np.uint8)


def large(folder, *arguments, disk_limit=0, **options):
    return CachedDataset(Large(*arguments), 1, path=folder, freeze=True, disk_limit=disk_limit, **options)


def misses(cache):
    """Reads and checks every sample, and returns how many were loaded."""
    before = cache.stats().misses
    assert all(np.array_equal(sample, cache.dataset[index]) for index, sample in enumerate(cache))
    return cache.stats().misses - before


def entries(folder):
    return sorted(Path(folder).glob("v2-*/*/*"))


def age(paths):
    for path in paths:
        os.utime(path, (1, path.stat().st_mtime - 1000))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_later_job_decodes_nothing_and_copies_nothing_into_memory(tmp_path, method):
    for expected in ((8, 0, 8), (0, 8, 0)):
        cache = CachedDataset(Photographs(8), 0, path=tmp_path, disk_limit=0)
        (batch,) = Loader(cache, 8, num_workers=1, multiprocessing_context=method)
        assert_same(list(batch[0]), list(map(decoded, range(8))))
        assert (cache.stats().misses, cache.stats().hits, cache.stats().samples) == expected


def test_frozen_samples_are_for_one_dataset_version_and_state_of_its_files(tmp_path):
    def job(**options):
        (dataset := Large()).source = str(tmp_path / "labels.csv")
        return misses(CachedDataset(dataset, 1, path=tmp_path / "cache", freeze=True, disk_limit=0, **options))

    (tmp_path / "labels.csv").write_text("1")
    assert [job(), job(), job(version="2"), misses(large(tmp_path / "cache", 20, 1)), job()] == [20, 0, 20, 20, 0]
    (tmp_path / "labels.csv").write_text("22")
    assert job() == 20


def test_clear_removes_only_the_caches_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    misses(large(tmp_path, 5)), misses(cache := large(tmp_path))
    cache.clear()
    assert not entries(tmp_path) and (tmp_path / "notes.txt").exists() and [misses(cache), misses(cache)] == [20, 0]


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path, _: os.truncate(path, 0),
    "lengthened": lambda path, _: os.truncate(path, 1 << 30),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another's": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
    "first byte": lambda path, _: flip(path, 0),
    "a shape": lambda path, _: flip(path, 64),
    "last byte": lambda path, _: flip(path, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_damaged_is_loaded_again_and_mended(tmp_path, damage):
    misses(large(tmp_path))
    DAMAGE[damage](*entries(tmp_path)[:2])
    flip(next(tmp_path.glob("*/usage")), 3)
    assert [misses(large(tmp_path)), misses(large(tmp_path))] == [1, 0]


def test_it_goes_on_when_its_folder_is_removed(tmp_path):
    misses(cache := large(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache")
    assert [misses(cache), misses(large(tmp_path / "cache"))] == [20, 0]


@pytest.mark.parametrize("call", ["mkdir", "open", "pwrite", "rename", "unlink"])
def test_a_kill_at_any_step_leaves_right_samples_within_the_limit(tmp_path, call):
    def job(folder, step):
        real, calls = getattr(os, call), iter(range(step, -1, -1))
        setattr(os, call, lambda *args, **kwargs: real(*args, **kwargs) if next(calls) else die())
        misses(large(folder, 3, disk_limit=3 * ENTRY))

    for step in range(100):
        misses(large(folder := tmp_path / str(step), 2, 100))
        age(entries(folder))
        code = Child(job, folder, step).wait()
        age(entries(folder))
        misses(large(folder, 3, disk_limit=3 * ENTRY))
        assert sum(path.stat().st_size for path in entries(folder)) <= 3 * ENTRY
        if code == 0:
            break
    assert 0 < step < 99


def test_jobs_fill_it_at_the_same_time_within_its_limit(tmp_path):
    kept = large(tmp_path, 200, disk_limit=50 * ENTRY)
    jobs = [
        Child(lambda first=first: misses(large(tmp_path, 200, first, disk_limit=50 * ENTRY))) for first in (0, 0, 1)
    ]
    wait_until(lambda: entries(tmp_path))
    jobs.pop(0).kill()
    assert all(job.result() for job in jobs) and misses(kept) >= 150 and 40 <= len(entries(tmp_path)) <= 50


def test_a_file_that_is_being_written_counts_for_another_jobs_eviction(tmp_path):
    def checksum(arrays, real=disk._checksum):
        monkeypatch.undo()
        misses(second)
        return real(arrays)

    first, second = (large(tmp_path, 1, number, disk_limit=ENTRY) for number in (0, 1))
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(disk, "_checksum", checksum)
    assert misses(first) == 1 == len(entries(tmp_path))


def test_the_longest_unused_entries_go_but_none_of_a_running_job(tmp_path):
    running = large(tmp_path, 5, 0)
    misses(running), misses(large(tmp_path, 5, 10)), misses(large(tmp_path, 5, 20))
    age(entries(tmp_path))
    assert misses(large(tmp_path, 5, 10)) == 0  # which makes these the newest
    assert misses(large(tmp_path, 3, 30, disk_limit=15 * ENTRY)) == 3 and len(entries(tmp_path)) <= 15
    assert [misses(running), misses(large(tmp_path, 5, 10))] == [0, 0]
    newest = large(tmp_path, 30, 40, disk_limit=15 * ENTRY)
    assert [misses(newest), misses(newest), misses(running)] == [30, 20, 0]


def test_decoded_files_that_a_running_job_has_read_stay(tmp_path):
    def job(count, first):
        list(cache := CachedDataset(Photographs(count, first), 1, path=tmp_path, disk_limit=8 * 16384))
        return cache

    job(8, 0), age(entries(tmp_path))
    running = job(4, 0)
    job(8, 100), list(running)
    assert (running.stats().hits, len(entries(tmp_path))) == (8, 8)


def test_by_default_it_leaves_a_fifth_free_and_says_so_if_that_is_all():
    code = """
        from tests.cache.test_disk import large, misses
        assert misses(cache := large("/dev/shm/a", 500, disk_limit=None)) == 500 and 160 < misses(cache) < 190
        disk = os.statvfs("/dev/shm")
        assert 0.2 <= disk.f_bavail / disk.f_blocks < 0.21
        with pytest.warns(RuntimeWarning, match="less than a fifth"):
            misses(large("/dev/shm/b", disk_limit=None))
    """
    run_script(code, prefix=small_shm(8))


def test_a_full_disk_stops_its_growth_and_gets_room_back():
    code = """
        from tests.cache.test_disk import large, misses
        with pytest.warns(RuntimeWarning, match="stops growing: No space left"):
            assert misses(cache := large("/dev/shm/a", 500)) == 500
        assert 160 < misses(cache) < 190 and os.statvfs("/dev/shm").f_bavail > 350
    """
    run_script(code, prefix=small_shm(8))


def test_so_does_a_quota_also_in_later_workers(tmp_path, monkeypatch):
    def rename(*args, real=os.rename, **kwargs):
        if len(entries(tmp_path)) > 10:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        real(*args, **kwargs)

    monkeypatch.setattr(os, "rename", rename)
    cache = large(tmp_path)
    assert [Child(misses, cache).result() for _ in range(2)] == [20, 13] and len(entries(tmp_path)) == 7


def test_a_read_only_volume_is_served_unless_it_is_empty(tmp_path):
    misses(large(tmp_path / "full")), (tmp_path / "empty").mkdir()
    code = """
        from tests.cache.test_disk import large, misses
        os.system("mount --bind {0} {0} && mount -o remount,ro,bind {0}".format(sys.argv[1]))
        assert misses(cache := large(sys.argv[1] + "/full")) == 0
        cache.first = 3
        assert misses(cache) == 20
        with pytest.raises(shmstage.InvalidArgumentError, match="cannot be written: Read-only"):
            large(sys.argv[1] + "/empty")
    """
    run_script(code, tmp_path, prefix=unshared("-m"))


def test_a_folder_may_be_open_to_its_group_but_for_pickles_not_to_all(tmp_path):
    misses(large(tmp_path))
    for path in [tmp_path, *tmp_path.rglob("*")]:  # as Kubernetes does for fsGroup
        path.chmod(path.stat().st_mode | 0o660 | (0o110 | stat.S_ISGID) * path.is_dir())
    assert misses(large(tmp_path)) == 0
    entries(tmp_path)[0].chmod(0o666)
    assert misses(large(tmp_path)) == 1
    tmp_path.chmod(0o1777)
    with pytest.raises(InvalidArgumentError, match="open to all users"):
        large(tmp_path)
    assert len(list(CachedDataset(Photographs(2), 0, path=tmp_path, disk_limit=0))) == 2


@as_root
def test_a_team_shares_decoded_files_but_no_pickles_and_nobody_removes_anothers():
    def job(user, limit):
        os.setgroups([]), os.setgid(4000), os.setuid(user), os.umask(0o022)
        list(cache := CachedDataset(Photographs(4), 1, path=folder, disk_limit=limit))
        found = cache.stats().misses, misses(large(folder, disk_limit=limit)), misses(large(folder, disk_limit=limit))
        if user == 4002:
            cache.clear()
        return found

    with tempfile.TemporaryDirectory() as folder:
        misses(warm := large(folder)), list(CachedDataset(Photographs(1), 0)), warm.clear()  # for the imports
        os.chown(folder, 0, 4000), os.chmod(folder, 0o2770)
        assert Child(job, 4001, 0).result() == (4, 20, 0)
        age(firsts := entries(folder))
        assert Child(job, 4002, 4 * 16384 + 25 * ENTRY).result() == (0, 20, 15) and entries(folder) == firsts


def test_a_pickle_keeps_its_folder(tmp_path):
    pickled = Child(lambda: pickle.dumps(misses(cache := large(tmp_path)) and cache)).result()
    assert misses(pickle.loads(pickled)) == 0


STORED_SAMPLES = [
    {"image": np.arange(12, dtype="f2").reshape(3, 4).T, "name": "a.jpg", "label": 3},
    (np.array(["ab", "c"]), np.zeros((0, 2)), np.array(5, "M8[s]")),
]


def extract(name, folder):
    with tarfile.open(DATA / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


def test_a_stored_cache_of_format_1_opens_and_its_files_go_once_they_are_superseded(tmp_path):
    """It was filled by reading CachedDataset(range(5), 0, path=...), and by keeping STORED_SAMPLES as dataset 1."""
    extract("cache-on-disk-1", tmp_path)
    stem, folder = f"{1:016x}-{1:016x}-", disk.Disk(str(tmp_path), 0, "decoded", holds_pickles=True)
    stem = next(tmp_path.glob(f"{stem}*")).stem
    assert_same([codec.unpack(format_1.read(folder, stem, index)) for index in range(2)], STORED_SAMPLES)
    assert list(CachedDataset(range(5), 0, path=tmp_path)) == list(range(5))
    assert {path.stem for path in tmp_path.glob("*.v1.*")} <= {stem}


def test_frozen_samples_of_format_1_are_served_until_they_are_cleared(tmp_path):
    """Release 0.3 filled it by reading these two caches."""
    extract("cache-on-disk-1-frozen", tmp_path)
    samples = [STORED_SAMPLES[0] | {"name": "a"}, (*STORED_SAMPLES[1][:2], 5)]
    list(CachedDataset(range(5), 0, path=tmp_path))
    for dataset, version, loaded in ((range(5), "", 0), (samples, "2", 0), (samples, "", 2), (range(1, 6), "", 5)):
        cache = CachedDataset(dataset, 0, path=tmp_path, freeze=True, version=version, disk_limit=0)
        assert_same(list(cache), list(dataset))
        assert cache.stats().misses == loaded
    (cache := CachedDataset(range(5), 0, path=tmp_path, freeze=True, disk_limit=0)).clear()
    assert list(cache) == list(range(5)) and cache.stats().misses == 5
