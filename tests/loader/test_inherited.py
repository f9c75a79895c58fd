"""What a worker inherits from the program and passes on: files, signals, generators. And how both end."""

import fcntl
import multiprocessing
import os
import signal
import tempfile
import threading
import zipfile

import numpy as np
import psutil
import pytest

import shmstage
from shmstage import Loader
from shmstage._loader.workers import recovery
from tests.helpers import PATIENCE, is_gone, run_script, start_script, wait_until
from tests.loader.datasets import Noisy

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


class SeeksTogether(Noisy):
    """Both workers seek before either reads."""

    def __init__(self, file):
        super().__init__()
        self.file, self.barrier = file, multiprocessing.get_context("fork").Barrier(2)

    def __getitem__(self, index):
        self.file.seek(index)
        self.barrier.wait(PATIENCE)
        byte = self.file.read(1)[0]
        self.barrier.wait(PATIENCE)
        return byte


@pytest.mark.parametrize("is_deleted", [False, True])
def test_each_worker_has_its_own_offset_in_a_file_that_was_open_at_the_fork(tmp_path, is_deleted):
    (path := tmp_path / "bytes").write_bytes(bytes(range(100)))
    with open(path, "rb", buffering=0) as file:
        file.seek(77)
        if is_deleted:
            path.unlink()
        assert [batch.item() for batch in Loader(SeeksTogether(file), **FORKED)] == list(range(24))
        assert file.tell() == 77


@pytest.mark.parametrize("make", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_so_it_has_in_a_file_of_the_datasets_that_can_be_written_too(make):
    with make(buffering=0) as file:
        file.write(bytes(range(100)))
        assert [batch.item() for batch in Loader(SeeksTogether(file), **FORKED)] == list(range(24))


class Calls(Noisy):
    def __init__(self, function, length=24):
        super().__init__(length)
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


def test_a_worker_goes_on_from_where_the_program_was_in_a_file(tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(range(100)))
    with open(path, "rb", buffering=0) as file:
        file.seek(10)
        assert [batch.item() for batch in Loader(Calls(lambda _: file.read(1)[0], 4), **FORKED)] == [10, 10, 11, 11]


def test_a_zip_archive_that_was_open_at_the_fork_reads_rightly(tmp_path):
    members = np.random.default_rng(0).integers(0, 256, (200, 20_000), np.uint8)
    with zipfile.ZipFile(path := tmp_path / "images.zip", "w") as archive:
        for index, member in enumerate(members):
            archive.writestr(str(index), member.tobytes())
    with zipfile.ZipFile(path) as archive:
        dataset = Calls(lambda index: np.frombuffer(archive.read(str(index)), np.uint8), 200)
        assert np.array_equal(np.concatenate(list(Loader(dataset, 4, **FORKED))), members)


def test_a_worker_shares_the_programs_lock_on_a_file(tmp_path):
    (path := tmp_path / "lock").touch()
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert len(list(Loader(Calls(lambda _: not fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)), **FORKED))) == 24


def test_workers_that_write_to_one_of_the_programs_files_overwrite_none_of_it(tmp_path):
    with open(path := tmp_path / "log", "w+b", buffering=0) as log:
        list(Loader(Calls(lambda index: log.write(bytes([index]))), **FORKED))
    assert sorted(path.read_bytes()) == list(range(24))


def test_a_generator_of_the_datasets_own_draws_alike_in_every_seeded_run():
    def run(slow):
        generator, pause = np.random.default_rng(0), threading.Event()
        dataset = Calls(lambda index: pause.wait(0.02 * (index == slow)) + generator.random())
        return [batch.item() for batch in Loader(dataset, seed=0, **FORKED)]

    assert run(slow=0) == run(slow=1)


def test_ctrl_c_ends_the_programs_that_workers_have_started():
    code = """
        import signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)
        decode = lambda samples: subprocess.run(["sh", "-c", "echo $$; exec sleep 100"])
        list(shmstage.Loader([0], num_workers=1, collate_fn=decode, multiprocessing_context="fork"))
    """
    training = start_script(code, start_new_session=True)
    decoder = int(training.stdout.readline())
    wait_until(lambda: psutil.Process(decoder).name() == "sleep")
    os.killpg(training.pid, signal.SIGINT)
    wait_until(lambda: is_gone(decoder))
    assert "KeyboardInterrupt" in training.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_program_that_ends_within_an_epoch_says_nothing(persistent):
    code = f"""
        loader = shmstage.Loader(range(100), 2, num_workers=1, persistent_workers={persistent})
        epoch = iter(loader)
        print(next(epoch))
    """
    assert run_script(code) == "[0 1]\n"


def test_a_child_that_is_forked_within_an_epoch_exits_without_a_word_and_leaves_the_workers():
    code = """
        loader = shmstage.Loader(range(8), 2, num_workers=2, multiprocessing_context="fork")
        for batch in loader:
            if not os.fork():
                sys.exit(0)
            assert os.wait()[1] == 0
        print(loader.stats().batches, loader.stats().restarts)
    """
    assert run_script(code, env=os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}) == "4 0\n"


def test_a_worker_that_hangs_is_reported_once_with_its_stack_and_its_sample(monkeypatch, tmp_path):
    def wait_for_a_lost_thread(index):
        return index != 1 or wait_until((tmp_path / "go on").exists)

    def warn(text):
        warned.append(text)
        (tmp_path / "go on").touch()

    warned, done = [], threading.Event()
    monkeypatch.setattr(recovery, "SILENT_SECONDS", 2)
    monkeypatch.setattr(recovery, "warn_caller", warn)
    threading.Thread(target=done.wait, daemon=True).start()
    assert len(list(Loader(Calls(wait_for_a_lost_thread, 4), **FORKED))) == 4
    done.set()
    (text,) = warned
    assert "samples [1]" in text and "wait_for_a_lost_thread" in text and '"spawn"' in text


def test_a_loader_refuses_a_context_that_is_not_multiprocessings():
    with pytest.raises(shmstage.InvalidArgumentError, match="multiprocessing_context"):
        Loader(range(4), num_workers=1, multiprocessing_context=threading)


def test_workers_keep_every_line_of_a_log_that_could_be_read_too():
    with tempfile.NamedTemporaryFile("w+") as log:
        dataset = Calls(lambda index: print(index, file=log, flush=True) or index, 40)
        dataset.log = log
        list(Loader(dataset, 4, num_workers=2, multiprocessing_context="fork"))
        log.seek(0)
        assert sorted(map(int, log)) == list(range(40))


def test_the_seed_reaches_a_gpu_that_starts_inside_a_workers_load(monkeypatch):
    cuda, seeds = pytest.importorskip("torch").cuda, []
    monkeypatch.setattr(cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(cuda, "manual_seed_all", seeds.append)
    dataset, options = Calls(lambda _: seeds[-1], 4), {"seed": 1, "multiprocessing_context": "fork"}
    one, two = (list(Loader(dataset, None, num_workers=count, **options)) for count in (1, 2))
    assert one == two and len(set(one)) == 4 and not seeds
