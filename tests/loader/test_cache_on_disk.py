"""A cache with `path=` outlives its job, and whatever happens to its files, each sample is right or is loaded again."""

import os
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from shmstage import CachedDataset, InvalidArgumentError, Loader
from shmstage._containers import codec
from shmstage._datasets import disk
from shmstage._datasets.split import Call, Placeholder, Unfinished
from tests.helpers import DATA, Child, assert_same, run_script, small_shm, wait_until

COUNT, SIZE = 40, 3000


def noisy(array):
    return array + random.random()


class Files:
    def __init__(self, root, names="paths", transform=np.asarray):
        stems = [f"s{index:02}" for index in range(COUNT)]
        self.root, self.transform = root, transform
        self.names = {
            "paths": [root / f"{stem}.bin" for stem in stems],
            "pairs": [(f"{root}/{stem}.bin", 0) for stem in stems],
            "within the root": {stem: {"file": f"{stem}.bin"} for stem in stems},
            "an array": np.array([f"{stem}.bin" for stem in stems]),
            "stems": stems,
            "bytes": np.array([f"{stem}.bin" for stem in stems], "S"),
            "many records": [{"file": f"{stem}.bin", "box": [1.0, 2.0]} for stem in stems * 20][:512],
        }[names]

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(np.fromfile(self.root / f"s{index:02}.bin", np.uint8))


@pytest.fixture
def root(tmp_path):
    for index in range(COUNT):
        (tmp_path / f"s{index:02}.bin").write_bytes(bytes([index]) * SIZE)
    return tmp_path


def job(root, limit=0, workers=0, version="", **options):
    """Two epochs, which must be the dataset's. It returns how many samples were loaded."""

    def epochs(dataset):
        loader = Loader(dataset, 4, True, num_workers=workers, seed=0)
        return [list(loader) for _ in range(2)]

    cached = CachedDataset(dataset := Files(root, **options), limit, path=root / "cache", version=version)
    assert_same(epochs(cached), epochs(dataset))
    return cached.stats().misses


def stored(root, suffix="samples"):
    (path,) = (root / "cache").glob(f"*.{suffix}")
    return path


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_later_job_loads_nothing_even_with_room_for_few_in_memory(root, method):
    assert Child(job, root, 4 * SIZE, 2, method=method).result() == COUNT
    assert job(root, 1) == job(root, 4 * SIZE, 2) == 0


def test_a_random_transform_goes_on_drawing(root):
    assert [job(root, transform=noisy) for _ in range(2)] == [COUNT, 0]


@pytest.mark.parametrize("names", ["paths", "pairs", "within the root", "an array", "stems", "bytes", "many records"])
def test_after_a_change_to_one_source_file_it_starts_afresh_and_removes_the_former_samples(root, names):
    assert [job(root, names=names) for _ in range(2)] == [COUNT, 0]
    (changed := root / "s17.bin").write_bytes(b"x" * SIZE)
    for path in (changed, *(root / "cache").iterdir()):
        os.utime(path, (1, 1))
    assert job(root, names=names) == COUNT and stored(root).stat().st_size < 1.1 * COUNT * SIZE


@pytest.mark.parametrize("path", [None, "cache"])
def test_a_change_to_a_file_between_epochs_is_seen(root, path):
    cached = CachedDataset(Files(root), 0, path=path and root / path)
    list(cached)
    (root / "s17.bin").write_bytes(b"x")
    assert list(cached)[17].tobytes() == b"x" and len(list(root.glob("cache/*"))) == (2 if path else 0)


class InSubfolder:
    def __init__(self, root):
        self.root, self.names, self.file = root, ["a.txt", "b.txt", "c.txt"], None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return (
            os.pread(self.file.fileno(), 1, index)
            if self.file
            else (self.root / "texts" / self.names[index]).read_bytes()
        )


@pytest.mark.parametrize("is_open", [False, True])
def test_a_file_in_a_subfolder_that_the_code_names_or_one_that_is_open_counts_too(tmp_path, is_open, monkeypatch):
    monkeypatch.setattr("shmstage._datasets.checks.COMPARED", 0)
    (tmp_path / "texts").mkdir()
    for time, last in enumerate((b"c", b"d")):
        for name, content in {
            "texts/a.txt": b"a",
            "texts/b.txt": b"b",
            "texts/c.txt": last,
            "all": b"ab" + last,
        }.items():
            (tmp_path / name).write_bytes(content), os.utime(tmp_path / name, (time, time))
        with open(tmp_path / "all", "rb") as file:
            dataset = InSubfolder(tmp_path / "elsewhere" if is_open else tmp_path)
            dataset.file = file if is_open else None
            assert list(CachedDataset(dataset, 0, path=tmp_path / "cache")) == [b"a", b"b", last]


def test_files_that_are_slow_to_look_at_count_when_a_job_begins(root, monkeypatch):
    monkeypatch.setattr("shmstage._datasets.files.QUICK_SECONDS", -1)
    assert [job(root, workers=2) for _ in range(2)] == [COUNT, 0]
    (root / "s17.bin").write_bytes(b"x" * SIZE)
    os.utime(root / "s17.bin", (1, 1))
    assert job(root, workers=2) == COUNT


def test_other_datasets_and_versions_have_their_own_samples_and_clear_removes_only_the_caches(root):
    assert [job(root), job(root, transform=np.negative), job(root), job(root, version="2")] == [COUNT, COUNT, 0, COUNT]
    (root / "cache" / "notes.txt").touch()
    CachedDataset([1], 0, path=root / "cache").clear()
    assert os.listdir(root / "cache") == ["notes.txt"]


class Logs(Files):
    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write("x")
        return index


def test_a_log_that_loading_writes_is_not_taken_for_a_source(root):
    def misses():
        (dataset := Logs(root)).log = root / "log.txt"
        cached = CachedDataset(dataset, 0, path=root / "cache")
        assert list(cached) == list(range(COUNT))
        return cached.stats().misses

    assert [misses(), misses()] == [COUNT, 0]


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset % len(content)] ^= 0x10
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size * 2 // 3 + 1),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": Path.unlink,
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "shifted": lambda path: path.write_bytes(path.read_bytes()[24:]),
    "first byte": lambda path: flip(path, 0),
    "a length": lambda path: flip(path, 14),
    "last byte": lambda path: flip(path, -1),
}


@pytest.mark.parametrize("suffix", ["samples", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_damaged_is_loaded_again_and_mended(root, damage, suffix):
    job(root)
    DAMAGE[damage](stored(root, suffix))
    assert job(root) in ([1] if damage in ("first byte", "a length", "last byte") else range(COUNT // 3, COUNT + 1))
    assert job(root) == 0


def test_it_goes_on_when_its_folder_is_removed(root):
    cached = CachedDataset(Files(root), 1, path=root / "cache")
    list(cached)
    shutil.rmtree(root / "cache")
    assert [sample[0] for sample in cached] == list(range(COUNT)) and job(root) == 0


def large(folder):
    return CachedDataset(Large(), 1, path=folder)


class Large:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return np.full(200_000, index, np.uint8)


def is_whole(cached):
    return all((sample == index).all() and len(sample) == 200_000 for index, sample in enumerate(cached))


def test_killed_jobs_leave_only_right_samples(tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("*.samples"))

    for wanted in range(1, 30_000_000, 3_000_000):
        child = Child(lambda: list(large(tmp_path)))
        wait_until(lambda wanted=wanted: size() >= wanted)
        child.kill()
    assert is_whole(cached := large(tmp_path)) and cached.stats().hits > 120 and size() < 211 * 200_200


def test_jobs_fill_it_at_the_same_time(tmp_path):
    assert all(child.result() for child in [Child(lambda: is_whole(large(tmp_path))) for _ in range(3)])
    assert is_whole(cached := large(tmp_path)) and cached.stats().misses == 0


@pytest.mark.parametrize("spared", [disk.SPARED_SHARE, -1])
def test_a_full_disk_only_stops_its_growth(spared):
    code = f"""
        from shmstage._datasets import disk
        from tests.loader.test_cache_on_disk import is_whole, large
        disk.SPARED_SHARE = {spared}
        assert is_whole(large("/dev/shm/cache")) and is_whole(cached := large("/dev/shm/cache"))
        assert 30 < cached.stats().hits < 42 and (os.statvfs("/dev/shm").f_bavail > 100) == ({spared} > 0)
    """
    run_script(code, prefix=small_shm(8))


def test_only_its_owner_may_write_to_it(root):
    former = os.umask(0)
    try:
        job(root)
    finally:
        os.umask(former)
    assert [path.stat().st_mode & 0o777 for path in (root / "cache", stored(root))] == [0o700, 0o600]
    stored(root).chmod(0o620)
    with pytest.raises(InvalidArgumentError, match="can be written by other users"):
        job(root)
    (root / "cache").chmod(0o777)
    with pytest.raises(InvalidArgumentError, match="open to all users"):
        job(root)


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_another_users_file_is_not_read(root):
    job(root)
    os.chown(stored(root), 12345, -1)
    with pytest.raises(InvalidArgumentError, match="belongs to user 12345"):
        job(root)


@pytest.mark.parametrize("path", ["", 3, "s00.bin", "s00.bin/cache", "a\0"])
def test_a_path_that_is_no_folder_is_refused(root, path, monkeypatch):
    monkeypatch.chdir(root)
    with pytest.raises(InvalidArgumentError, match=r"path is .*folder"):
        CachedDataset([1], 0, path=path)


def test_a_pickle_keeps_its_folder(root):
    pickled = Child(lambda: pickle.dumps(list(cache := large(root / "cache")) and cache)).result()
    assert is_whole(cached := pickle.loads(pickled)) and cached.stats().misses == 0


STORED_SAMPLES = [
    {"image": np.arange(12, dtype="f2").reshape(3, 4).T, "name": "a.jpg", "label": 3},
    (np.array(["ab", "c"]), np.zeros((0, 2)), np.array(5, "M8[s]")),
    Unfinished((Placeholder(0), 1), [Call(("transform",), 0, (np.ones(2),), {})]),
]


def test_a_stored_cache_of_format_1_opens_whole(tmp_path):
    """It was filled by reading CachedDataset(range(5), 0, path=...), and by keeping STORED_SAMPLES as dataset 1."""
    with tarfile.open(DATA / "cache-on-disk-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert list(cached := CachedDataset(range(5), 0, path=tmp_path)) == list(range(5)) and not cached.stats().misses
    (store := disk.DiskStore(tmp_path, "")).select(1, 1)
    *whole, unfinished = (codec.unpack(store.get(index)) for index in range(3))
    assert_same(whole, STORED_SAMPLES[:2])
    assert vars(unfinished.sample[0]) == vars(Placeholder(0))
    assert_same(unfinished.calls, STORED_SAMPLES[2].calls)
