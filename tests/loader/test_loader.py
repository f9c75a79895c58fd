"""What the loader does beyond torch's. None of it needs torch."""

import contextlib
import gc
import itertools
import json
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import shmstage
from shmstage import Loader
from shmstage._workers import supervisor
from tests.helpers import START_METHODS, is_gone, kill, run_script, start_script, wait_for_waiters, wait_until
from tests.loader.datasets import Buckets, Counting, Cursed, Noisy, Pids, plain


@pytest.fixture
def impatient(monkeypatch):
    """For tests that leave a worker hanging."""
    monkeypatch.setattr(supervisor, "TIME_TO_EXIT", 0.1)


def seeded(dataset=None, **options):
    return Loader(dataset or Noisy(), 4, shuffle=True, seed=7, **options)


def test_it_works_without_torch():
    run_script("""
        batches = list(shmstage.Loader([{"x": np.full(3, n)} for n in range(4)], 2, True, num_workers=2))
        assert sorted(np.concatenate([batch["x"][:, 0] for batch in batches])) == [0, 1, 2, 3]
        assert "torch" not in sys.modules
    """)


def test_a_seed_gives_the_same_epochs_for_any_number_of_workers():
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401
    np.random.seed(0)
    runs = [[plain(loader), plain(loader)] for loader in (seeded(num_workers=count) for count in (0, 1, 3))]
    assert runs[0] == runs[1] == runs[2] and runs[0][0] != runs[0][1]
    draws = [row[0] for _, rows in runs[0][0] for row in rows]
    assert len(set(draws)) == 24 and np.random.random() == np.random.RandomState(0).random()


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method(method):
    loader = Loader(Counting(7), 2, num_workers=2, multiprocessing_context=method)
    assert [batch.tolist() for batch in loader] == [[0, 2], [1, 3], [4, 6], [5]]


def test_batches_are_views_that_stay_valid():
    loader = Loader([np.full(50_000, n) for n in range(40)], 2, num_workers=2)
    kept = list(loader)
    del loader
    gc.collect()
    assert not any(batch.flags.owndata for batch in kept)
    assert np.concatenate(kept)[:, -1].tolist() == list(range(40))


def test_prefetch_is_bounded_in_bytes():
    epoch = iter(Loader([np.zeros(1000, "u1")] * 50, num_workers=2, prefetch_factor=20, memory_limit=5000))
    results = epoch.pool._results
    wait_for_waiters(results, 2)
    assert 3000 < results.stats().nbytes <= 5000 and len(list(epoch)) == 50


def test_other_workers_pass_a_slow_batch(impatient):
    loader = Loader(Cursed("hang"), num_workers=2, in_order=False, timeout=60)
    assert {index.item() for index, _ in itertools.islice(loader, 23)} == set(range(24)) - {9}


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_fields_are_padded_each_with_its_own_value(workers):
    samples = [{"ids": [7] * n, "image": np.ones((n, 3 - n), "f4"), "name": "x"} for n in (1, 2)]
    loader = Loader(samples, 2, num_workers=workers, pad=True, padding_values={"ids": -1}, return_shapes=True)
    ((batch, shapes),) = loader
    assert batch["ids"].tolist() == [[7, -1], [7, 7]] and batch["name"] == ["x", "x"]
    assert batch["image"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert (shapes["ids"].tolist(), shapes["image"].tolist()) == ([[1], [2]], [[1, 2], [2, 1]])
    with pytest.raises(RuntimeError, match="pad=True"):
        list(Loader(samples, 2, num_workers=workers))
    with pytest.raises(ValueError, match=r"0\.5"):
        list(Loader(samples, 2, num_workers=workers, pad=True, padding_values=0.5))


@pytest.mark.parametrize(("curse", "name"), [("kill", "SIGKILL"), ("segfault", "SIGSEGV")])
def test_a_dead_worker_is_replaced_and_the_epoch_is_unchanged(curse, name, tmp_path):
    (tmp_path / "once").touch(), (tmp_path / "twice").touch()
    loader = seeded(Cursed(curse, tmp_path), num_workers=2)
    with pytest.warns(RuntimeWarning, match=f"{name}.*replaced"):
        assert plain(loader) == plain(seeded())
    assert loader.stats().restarts == 2


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_workers_may_be_killed_at_any_moment():
    expected = plain(seeded(Noisy(2000)))
    epoch, found = iter(seeded(Noisy(2000), num_workers=3, max_restarts=100)), []
    for number, batch in enumerate(epoch):
        found.append(batch)
        if number % 40 == 0:
            kill(epoch.pool.supervisor.children[number % 3].pid)
    assert plain(found) == expected


@pytest.mark.filterwarnings("ignore:.*replaced")
def test_after_max_restarts_the_error_names_samples_pid_and_signal():
    with pytest.raises(shmstage.PeerLostError, match=r"pid \d+\) loading samples \[8, 9\] was killed by SIGKILL"):
        list(Loader(Cursed("kill"), 2, num_workers=2, max_restarts=1))


def test_an_iterable_datasets_dead_worker_is_an_error():
    with pytest.raises(shmstage.PeerLostError, match=r"worker 1 .*SIGKILL.*iterable"):
        list(Loader(Counting(20, fatal=5), num_workers=2))


def test_a_datasets_exception_keeps_its_type_and_traceback():
    epoch = iter(Loader(Cursed("raise"), 8, num_workers=2))
    next(epoch)
    with pytest.raises(KeyError, match=r"(?s)worker process.*in __getitem__.*KeyError: 'label'"):
        next(epoch)
    assert next(epoch)[0][0] == 16


def test_a_timeout_says_what_each_worker_is_loading(impatient):
    with pytest.raises(TimeoutError, match=r"loading samples \[9\]"):
        list(Loader(Cursed("hang"), sampler=[9], num_workers=1, timeout=1))


def test_breaking_out_leaves_no_worker_and_no_memory():
    def mappings():
        return {mapping.path for mapping in psutil.Process().memory_maps() if "memfd:shmstage" in mapping.path}

    before = mappings()
    for batch in Loader(Pids(), num_workers=2):
        pid = batch.item()
        break
    assert is_gone(pid) and mappings() <= before


def test_persistent_workers_survive_a_broken_epoch():
    loader = Loader(Pids(), 4, num_workers=1, persistent_workers=True)
    pid = next(iter(loader))[0]
    assert np.concatenate(list(loader)).tolist() == [pid] * 24
    del loader
    assert is_gone(int(pid))


def test_ctrl_c_leaves_no_worker():
    epoch = iter(Loader(Cursed("hang"), num_workers=2, persistent_workers=True))
    pids = [process.pid for process in epoch.pool.supervisor.children]
    list(itertools.islice(epoch, 9))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        next(epoch)
    assert all(map(is_gone, pids))


@pytest.mark.parametrize(("curse", "method"), [("hog", "fork"), ("hang", "forkserver")])
def test_a_killed_parent_leaves_no_worker_even_a_stuck_one(curse, method):
    code = f"""
        from tests.loader.datasets import Cursed, die
        epoch = iter(shmstage.Loader(Cursed({curse!r}), num_workers=2, multiprocessing_context={method!r}))
        [next(epoch) for _ in range(9)], time.sleep(0.1)
        die(print(*[process.pid for process in epoch.pool.supervisor.children], flush=True))
    """
    pids = list(map(int, start_script(code).stdout.readline().split()))
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)))


def test_exiting_in_mid_epoch_is_silent():
    assert run_script("epoch = iter(shmstage.Loader(range(100), num_workers=2)); next(epoch)") == ""


@pytest.mark.parametrize("consumed", [0, 2, 6])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_resumes_exactly_and_reloads_nothing(consumed, workers):
    reference, loader, dataset = seeded(), seeded(num_workers=workers), Noisy()
    expected = [plain(reference) for _ in range(3)]
    list(loader)
    begun = plain(itertools.islice(loader, consumed))
    resumed = seeded(dataset)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert begun + plain(resumed) == expected[1] and len(dataset.loaded) == 24 - 4 * consumed
    assert plain(resumed) == expected[2]


def test_an_unseeded_shuffle_resumes_too():
    loader, resumed = (Loader(range(30), 4, shuffle=True) for _ in range(2))
    epoch = iter(loader)
    next(epoch)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain(resumed) == plain(epoch)


def test_a_foreign_or_damaged_state_is_refused():
    good = seeded().state_dict()
    bad = [None, {}, good | {"version": good["version"] + 1}, good | {"delivered": -1}, Loader(Noisy(), 5).state_dict()]
    for state in bad:
        with pytest.raises(shmstage.InvalidArgumentError, match="state"):
            seeded().load_state_dict(state)


def test_stats_say_whether_training_waited():
    slow_data = Loader(range(4), collate_fn=lambda batch: time.sleep(0.05))
    slow_training = Loader(range(4))
    list(slow_data), [time.sleep(0.2) for _ in slow_training]
    assert slow_data.stats().waited_for_data and not slow_training.stats().waited_for_data


def test_a_replacement_starts_only_once_the_lost_task_is_first_in_line(monkeypatch, tmp_path):
    """Otherwise it may take a later one, and then every worker waits for room."""

    def eager_start(self, *arguments):
        process = start(self, *arguments)
        time.sleep(0.3)
        return process

    start = supervisor.Supervisor.start
    monkeypatch.setattr(supervisor.Supervisor, "start", eager_start)
    (tmp_path / "once").touch()
    loader = Loader(Cursed("kill", tmp_path), num_workers=2, prefetch_factor=4, memory_limit=600, timeout=10)
    with pytest.warns(RuntimeWarning, match="replaced"):
        assert [index.item() for index, _ in loader] == list(range(24))


def test_a_sampler_that_draws_late_resumes_with_a_seed_and_is_refused_without():
    for seed in (1, None):
        loader, resumed = (Loader(range(64), 4, sampler=Buckets(), seed=seed) for _ in range(2))
        epoch = iter(loader)
        list(itertools.islice(epoch, 7))
        resumed.load_state_dict(loader.state_dict())
        with contextlib.nullcontext() if seed else pytest.raises(shmstage.InvalidArgumentError, match="another order"):
            assert plain(resumed) == plain(epoch)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_batches_that_cannot_be_unpickled_do_not_shorten_the_epoch():
    epoch = iter(
        Loader([Unloadable()] * 3 + [1, 2], None, num_workers=1, collate_fn=lambda x: x, multiprocessing_context="fork")
    )
    for _ in range(3):
        with pytest.raises(ValueError, match="not a number"):
            next(epoch)
    assert list(epoch) == [1, 2]


def test_workers_that_start_after_the_epoch_has_ended_are_silent():
    run_script("iter(shmstage.Loader(range(4), num_workers=2, multiprocessing_context='spawn'))")


def test_breaking_out_lets_a_worker_finish_its_sample(tmp_path):
    def caching(batch):
        with (tmp_path / str(batch[0])).open("w") as file:
            time.sleep(0.7)
            file.write("whole")

    epoch = iter(Loader(range(2), num_workers=1, collate_fn=caching, multiprocessing_context="fork"))
    next(epoch), wait_until((tmp_path / "1").exists)
    del epoch
    assert (tmp_path / "1").read_text() == "whole"


@pytest.mark.parametrize("samples", [[1, "a"], [1.5, None]])
def test_numbers_mixed_with_other_things_are_refused(samples):
    with pytest.raises(TypeError, match="mixes numbers"):
        list(Loader(samples, 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_wait_for_the_first_batch_includes_the_samplers_start(workers):
    class SlowToStart:
        def __iter__(self):
            time.sleep(0.3)
            return iter(range(4))

    list(loader := Loader(range(4), sampler=SlowToStart(), num_workers=workers))
    assert loader.stats().first_batch_seconds >= 0.3
