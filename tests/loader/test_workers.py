"""Workers' seeds, start-up, signals and errors. None of it needs torch."""

import multiprocessing
import os
import signal
import sys
import threading
import types
import urllib.error

import numpy as np
import pytest

import shmstage
from shmstage import Loader
from shmstage._containers.array_map import ArrayMap
from tests.helpers import START_METHODS, assert_sound, finish, is_gone, run_script, start, unshared, wait_until
from tests.loader.datasets import Counting, Cursed, Noisy, Pids, plain


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 2}, {"seed": 0}, {"seed": 0, "num_workers": 2}]
)
def test_random_and_numpy_draw_different_numbers(options):
    drawn = np.concatenate([rows[:, :2] for _, rows in Loader(Noisy(), 4, **options)])
    assert len(np.unique(drawn)) == 48


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_workers_take_turns(options):
    pids = [batch.item() for batch in Loader(Pids(), num_workers=3, **options)]
    assert pids == pids[:3] * 8 and len(set(pids)) == 3


class WaitsForLaterSamples(Noisy):
    def __init__(self):
        super().__init__(4)
        self.last_is_loaded = multiprocessing.Event()

    def __getitem__(self, index):
        if index == 2:
            self.last_is_loaded.set()
        return index == 1 or self.last_is_loaded.wait(30)


def test_out_of_order_a_free_worker_takes_the_next_batch():
    assert all(Loader(WaitsForLaterSamples(), num_workers=2, in_order=False))


@pytest.mark.filterwarnings("ignore:.*replaced")
@pytest.mark.parametrize("worker_init_fn", [None, np.random.seed])
def test_a_replaced_worker_repeats_no_draws(worker_init_fn, tmp_path):
    (tmp_path / "once").touch()
    loader = Loader(Cursed("kill", tmp_path), 2, num_workers=2, worker_init_fn=worker_init_fn)
    batches = plain(loader)
    assert [index for indices, _ in batches for index in indices] == list(range(24)) and loader.stats().restarts == 1
    assert len({value for _, rows in batches for row in rows for value in row[:2]}) == 48


class Refills:
    def __init__(self, batch):
        self.batch = batch

    def __iter__(self):
        for first in range(0, 24, 2):
            self.batch[:] = first, first + 1
            yield self.batch


@pytest.mark.filterwarnings("ignore:.*replaced")
@pytest.mark.parametrize("batch", [[0, 0], np.zeros(2, int)], ids=["list", "array"])
def test_a_batch_sampler_may_refill_one_list(batch, tmp_path):
    def make(dataset):
        return Loader(dataset, batch_sampler=Refills(batch), num_workers=2)

    (tmp_path / "once").touch()
    expected = [[first, first + 1] for first in range(0, 24, 2)]
    assert [indices for indices, _ in plain(make(Cursed("kill", tmp_path)))] == expected
    loader, resumed = make(Noisy()), make(Noisy())
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [indices for indices, _ in plain(resumed)] == expected[1:]


class Dated:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_set_epoch_reaches_the_dataset_and_is_saved(options):
    loader, resumed = Loader(Dated(), **options), Loader(Dated(), **options)
    for epoch in (3, 5, 0, 4):
        loader.set_epoch(epoch)
        assert {batch.item() for batch in loader} == {epoch}
    resumed.load_state_dict(loader.state_dict())
    assert {batch.item() for batch in resumed} == {4}


def test_an_epoch_that_persistent_workers_cannot_see_is_warned_of():
    loader = Loader(Dated(), num_workers=1, persistent_workers=True)
    list(loader), loader.dataset.set_epoch(1)
    with pytest.warns(RuntimeWarning, match="loader's set_epoch"):
        list(loader)


@pytest.mark.parametrize("name", ["sampler", "batch_size", "batch_sampler", "dataset", "drop_last", "seed", "pad"])
def test_an_assignment_that_would_be_ignored_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} attribute should not be set"):
        setattr(Loader(range(4)), name, 2)


def test_a_subclass_may_repeat_its_arguments_and_have_a_seed_of_its_own():
    class Mine(Loader):
        def __init__(self, dataset):
            super().__init__(dataset, 300)
            self.dataset, self.batch_size, self.seed = dataset, 300, "mine"

    assert (len(Mine(range(600))), Mine(range(600)).seed) == (2, "mine")


def test_max_restarts_may_be_assigned():
    loader = Loader(Cursed("kill"), num_workers=1)
    loader.max_restarts = 0
    with pytest.raises(shmstage.PeerLostError, match="max_restarts=0"):
        list(loader)


class ShardsAsWebdataset:
    def __getitem__(self, column):
        raise NotImplementedError

    def __iter__(self):
        return iter(range(int(os.environ["WORKER"]), 8, int(os.environ["NUM_WORKERS"])))


def test_a_stream_with_a_getitem_but_no_length_is_iterated_and_told_its_worker():
    assert [batch.item() for batch in Loader(ShardsAsWebdataset(), num_workers=2)] == list(range(8))


TRAINER = """
import os, signal, sys, time, shmstage
from tests.loader.datasets import Counting

if __name__ == "__main__":
    os.setsid()
    epoch = iter(loader := shmstage.Loader(Counting(40), num_workers=2, multiprocessing_context=sys.argv[1]))
    found = [next(epoch), next(epoch)]
    signal.signal(signal.SIGTERM, lambda *_: print("asked"))
    os.killpg(0, signal.SIGTERM)
    time.sleep(0.3)  # past the next look at the workers
    print(len(found + list(epoch)))
    left_running = iter(shmstage.Loader(range(40), num_workers=1))
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_a_trainer_that_handles_sigterm_to_its_whole_job_gets_more_batches(method, tmp_path):
    (script := tmp_path / "trainer.py").write_text(TRAINER)
    assert finish(start(sys.executable, script, method)).split() == ["asked", "40"]


def test_otherwise_sigterm_ends_a_worker():
    epoch = iter(Loader(Pids(), num_workers=1))
    os.kill(pid := next(epoch).item(), signal.SIGTERM)
    wait_until(lambda: is_gone(pid))


def test_a_child_process_that_handles_sigterm_exits_with_workers_running():
    run_script("""
        import multiprocessing, signal

        def train():
            global epoch
            signal.signal(signal.SIGTERM, lambda *_: None)
            next(epoch := iter(shmstage.Loader(range(40), num_workers=1)))

        (child := multiprocessing.get_context("fork").Process(target=train)).start()
        child.join()
    """)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_large_dataset_that_a_worker_cannot_unpickle_is_an_error_with_the_cause(method):
    run_script(f"""
        class Cell(list):
            pass

        with pytest.raises(AttributeError, match="(?s)Cell.*could not unpickle"):
            list(shmstage.Loader(Cell([np.zeros(1 << 20)]), num_workers=1, multiprocessing_context={method!r}))
    """)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_job_that_cannot_be_pickled_is_an_error_with_the_remedy(method):
    with pytest.raises(TypeError, match=r"(?s)lock.*set_start_method"):
        list(Loader([threading.Lock()], num_workers=1, multiprocessing_context=method))
    with pytest.raises(TypeError, match=r"(?s)lock.*set_start_method"):
        shmstage.Pool(1, id, [threading.Lock()], context=multiprocessing.get_context(method))


def test_a_script_without_a_main_guard_is_an_error_with_the_remedy(tmp_path):
    code = "import shmstage; list(shmstage.Loader([bytes(1 << 20)], num_workers=1, multiprocessing_context='spawn'))"
    (script := tmp_path / "unguarded.py").write_text(code)
    assert "as it started" in start(sys.executable, script).communicate(timeout=60)[1].splitlines()[-1]


class Counts(Noisy):
    def __init__(self, counter):
        super().__init__(6)
        self.counter = counter

    def __getitem__(self, index):
        with self.counter.get_lock():
            self.counter.value += 1
        return index


def test_a_spawned_workers_dataset_may_hold_locks_and_shared_values():
    context = multiprocessing.get_context("spawn")
    dataset = Counts(context.Value("i"))
    list(Loader(dataset, num_workers=2, multiprocessing_context=context))
    assert dataset.counter.value == 6


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_it_works_with_no_dev_shm(method):
    hide = 'mount -t tmpfs -o ro tmpfs /dev/shm && exec env -u SHMSTAGE_DIR "$@"'
    code = f"assert len(list(shmstage.Loader(range(4), num_workers=1, multiprocessing_context={method!r}))) == 4"
    run_script(code, prefix=[*unshared("-m"), "sh", "-c", hide, "sh"])


class HoldsALock(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.lock, self.line = threading.Lock(), line


class Raises(Noisy):
    def __getitem__(self, index):
        raise urllib.error.HTTPError("file:x", 503, "busy", {}, None) if index else HoldsALock("a", 7)


def test_an_error_that_cannot_be_pickled_keeps_its_type_and_attributes():
    epoch = iter(Loader(Raises(), num_workers=1))
    with pytest.raises(HoldsALock, match="a:7") as locked:
        next(epoch)
    with pytest.raises(urllib.error.HTTPError) as refused:
        next(epoch)
    assert (locked.value.line, refused.value.code) == (7, 503) and "__getitem__" in str(refused.value.__cause__)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_error_names_its_sample(workers):
    with pytest.raises(KeyError) as raised:
        list(Loader(Cursed("raise"), 4, num_workers=workers))
    assert "loading sample 9." in (str(raised.value) if workers else raised.value.__notes__[0])


@pytest.mark.parametrize("limit", [1, 100])
def test_a_batch_above_the_memory_limit_is_an_error_that_says_so(limit):
    with pytest.raises(shmstage.ResourceExhaustedError, match="never fit the loader's memory_limit"):
        list(Loader([np.zeros(1000)], num_workers=1, memory_limit=limit))


def test_a_streams_state_does_not_count_against_the_memory_limit():
    assert len(list(Loader(Counting(8), num_workers=2, memory_limit=600))) == 8


def test_a_worker_reports_a_refused_batch_and_does_not_try_it_for_ever(monkeypatch):
    reserve_like = ArrayMap.reserve_like

    def refuse_batches(results, key, models):
        if len(models) > 1:
            raise shmstage.InvalidArgumentError("no batches today")
        return reserve_like(results, key, models)

    monkeypatch.setattr(ArrayMap, "reserve_like", refuse_batches)
    with pytest.raises(shmstage.InvalidArgumentError, match="no batches today"):
        list(shmstage.Loader(range(4), num_workers=1, timeout=20, multiprocessing_context="fork"))


@pytest.mark.parametrize("sample", [[np.arange(3)] * 1100, [np.ones((1,) * 32, np.int64)]])
def test_a_batch_may_have_more_arrays_or_axes_than_an_element(sample):
    epoch = iter(shmstage.Loader([sample] * 2, 2, num_workers=1))
    wait_until(epoch.pool._results.size)
    assert_sound(epoch.pool._results)
    (batch,) = epoch
    assert [field.tolist() for field in batch] == [[field.tolist()] * 2 for field in sample]
    assert all(field.flags.writeable for field in batch)


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_what_a_killed_worker_had_finished_is_not_loaded_again(tmp_path):
    (tmp_path / "once").touch()
    dataset, log = Cursed("kill", tmp_path), shmstage.Queue()
    dataset.loaded = types.SimpleNamespace(append=log.put)
    epoch = iter(shmstage.Loader(dataset, 1, num_workers=1, prefetch_factor=12))
    wait_until(epoch.pool.supervisor.dead)
    assert [index.item() for index, _ in epoch] == list(range(24))
    assert [log.get() for _ in range(log.qsize())] == list(range(24))
