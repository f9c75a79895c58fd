"""max_errors, worker_timeout, and where stats() says that the time went."""

import itertools
import os
import random
import signal
import subprocess
import threading
import time
import warnings

import numpy as np
import pytest

import shmstage
from shmstage import InvalidArgumentError, Loader, PeerLostError
from tests.helpers import die, start_script, wait_until
from tests.loader.datasets import Counting


def corrupt():
    raise OSError("truncated file")


def hang():
    threading.Event().wait()


class Spoilt:
    """It calls the function that `faults` has for an index."""

    def __init__(self, faults):
        self.faults = faults

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.faults.get(index, int)()
        return index


class SpoiltTogether(Spoilt):
    """Its batches are no lists."""

    def __getitems__(self, indices):
        return np.array([self[index] for index in indices])


def run(loader):
    """The batches or errors of an epoch, and its warnings."""
    results, epoch = [], iter(loader)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        while True:
            try:
                results.append(next(epoch).tolist())
            except StopIteration:
                return results, [str(warning.message) for warning in seen if warning.category is RuntimeWarning]
            except (OSError, PeerLostError) as error:
                results.append(error)


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


every_dataset = pytest.mark.parametrize("kind", [Spoilt, SpoiltTogether])


@every_dataset
@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_raise_are_left_out_with_a_warning_in_every_epoch(kind, workers):
    loader = Loader(
        kind({1: corrupt, 2: corrupt, 9: corrupt}), 4, num_workers=workers, max_errors=3, collate_fn=np.array
    )
    for _ in range(2):
        batches, warned = run(loader)
        assert batches == [[0, 3], [4, 5, 6, 7], [8, 10, 11]] and loader.stats().errors == 3
        assert [text.split()[1] for text in warned] == ["1", "2", "9"] and "OSError: truncated file" in warned[0]


@every_dataset
@pytest.mark.parametrize("workers", [0, 2])
def test_one_error_too_many_raises_and_a_batch_with_no_sample_left_is_skipped(kind, workers):
    faults = dict.fromkeys([0, 1, 5, 8], corrupt)
    batches, warned = run(Loader(kind(faults), 2, num_workers=workers, max_errors=3, collate_fn=np.array))
    surplus = batches.pop(3)
    assert batches == [[2, 3], [4], [6, 7], [10, 11]]
    assert "max_errors=3 is used up" in text_of(surplus) and "sample 8" in text_of(surplus) and len(warned) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_with_several_ranks_a_batch_with_no_sample_left_raises(workers):
    epoch = iter(Loader(Spoilt({0: corrupt}), num_workers=workers, max_errors=1, shard=(0, 2), collate_fn=np.array))
    with pytest.warns(RuntimeWarning), pytest.raises(shmstage.ResourceExhaustedError, match="a step behind"):
        next(epoch)
    assert [batch.item() for batch in epoch] == [2, 4, 6, 8, 10]


def test_an_error_of_collation_is_no_samples():
    with pytest.raises(ZeroDivisionError):
        list(Loader(range(4), 2, max_errors=9, collate_fn=lambda _: 1 / 0))


@every_dataset
@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_samples_that_kill_or_hang_twice_are_left_out_and_use_up_no_restarts(kind, options):
    limits = {"max_errors": 3, "max_restarts": 0, "worker_timeout": 1}
    loader = Loader(kind({1: die, 3: die, 6: hang}), 4, num_workers=2, collate_fn=np.array, **limits, **options)
    batches, warned = run(loader)
    assert batches == [[0, 2], [4, 5, 7], [8, 9, 10, 11]]
    assert (loader.stats().errors, loader.stats().restarts) == (3, 6 if kind is Spoilt else 8)
    assert sorted(text.split()[1] for text in warned if "left out" in text) == ["1", "3", "6"]
    assert sum("worker_timeout=1 s" in text for text in warned) == (3 if kind is Spoilt else 4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_killer_too_many_ends_the_epoch_by_its_index():
    with pytest.raises(PeerLostError, match="sample 6: it has ended its worker twice"):
        list(Loader(Spoilt({1: die, 6: die}), 4, num_workers=1, max_errors=1))
    with pytest.raises(
        PeerLostError, match=r"samples \[0, 1\] took longer than worker_timeout=0.1 s, and max_restarts=0"
    ):
        list(Loader(Spoilt({1: hang}), 2, num_workers=1, worker_timeout=0.1, max_restarts=0))


def once(fault, mark):
    def first_time():
        if not mark.exists():
            mark.touch()
            fault()

    return first_time


class Drawing(Spoilt):
    def __getitems__(self, indices):
        return [1000 * self[index] + random.randrange(1000) for index in indices]


def test_samples_that_each_kill_once_stay_and_their_batch_has_the_same_draws(tmp_path, forking):
    options = {"num_workers": 1, "seed": 0, "max_errors": 3}
    faults = {index: once(die, tmp_path / str(index)) for index in (1, 3)}
    assert run(Loader(Drawing(faults), 4, **options))[0] == run(Loader(Drawing({}), 4, **options))[0]


def test_an_error_that_comes_and_goes_inside_getitems_ends_nothing():
    calls = itertools.count()
    batches, warned = run(Loader(Drawing({0: lambda: next(calls) % 2 or corrupt()}), 12, max_errors=1))
    assert ([sample // 1000 for sample in batches[0]], warned) == (list(range(12)), [])


def test_looking_for_a_bad_sample_does_not_use_up_worker_timeout(forking):
    faults = dict.fromkeys(range(3), lambda: time.sleep(0.25)) | {3: corrupt}
    loader = Loader(SpoiltTogether(faults), 4, num_workers=1, max_errors=1, worker_timeout=2, collate_fn=np.array)
    assert (run(loader)[0][0], loader.stats().restarts) == ([0, 1, 2], 0)


def test_the_replay_of_a_resumed_stream_is_no_hang(tmp_path, forking):
    class SlowTheSecondTime:
        def __iter__(self):
            for number in range(4):
                time.sleep(0.4 * (number < 2 and (tmp_path / "saved").exists()))
                yield number

    next(epoch := iter(loader := Loader(SlowTheSecondTime(), num_workers=1))), next(epoch), next(epoch)
    (tmp_path / "saved").touch()
    resumed = Loader(SlowTheSecondTime(), num_workers=1, worker_timeout=0.5)
    resumed.load_state_dict(loader.state_dict())
    assert run(resumed)[0] == [[3]]


def test_a_read_that_hangs_once_costs_no_sample(tmp_path, forking):
    loader = Loader(Spoilt({5: once(hang, tmp_path / "hung")}), 6, num_workers=2, worker_timeout=1, max_errors=1)
    assert run(loader)[0] == [list(range(6)), list(range(6, 12))]
    assert (loader.stats().restarts, loader.stats().errors) == (1, 0)


def test_waiting_for_room_is_no_hang_and_stats_say_where_the_time_went(forking):
    class Slow(Spoilt):
        def __getitem__(self, index):
            time.sleep(0.03 * (index == 4))
            return np.zeros(1000)

    def collate(samples):
        time.sleep(0.01)
        return np.stack(samples)

    loader = Loader(Slow({}), 2, num_workers=2, memory_limit=17_000, worker_timeout=1, collate_fn=collate)
    for _ in loader:
        time.sleep(0.25)
    stats = loader.stats()
    assert stats.restarts == 0 and stats.waiting_for_room_seconds > 0.5 and stats.training_seconds > 1.2
    assert stats.loading_seconds >= 0.03 and stats.collating_seconds >= 0.06
    assert len(stats.slowest) == 5 and sorted(stats.slowest, reverse=True) == list(stats.slowest)


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_name_the_slowest_batch_by_the_loaders_own_clock(workers, monkeypatch, forking):
    def take_an_hour():
        monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 3600)

    loader = Loader(Spoilt({7: take_an_hour}), 3, num_workers=workers)
    list(loader)
    stats = loader.stats()
    assert (
        stats.slowest[0][1:] == (2, [6, 7, 8]) and 3600 < stats.loading_seconds < 3700 > 100 > stats.collating_seconds
    )


def test_stopping_the_whole_job_is_no_hang(forking):
    code = """
        import signal
        gate = shmstage.attach("gate")
        class Gated:
            def __len__(self): return 1
            def __getitem__(self, index): return gate.get()
        loader = shmstage.Loader(Gated(), num_workers=1, worker_timeout=60, max_restarts=0)
        def skip_an_hour(*_, clock=time.monotonic):
            time.monotonic = lambda: clock() + 3600
            print(flush=True)
        signal.signal(signal.SIGUSR1, skip_an_hour)
        list(loader)
    """
    gate = shmstage.Queue(shared_name="gate")
    job = start_script(code)
    wait_until(lambda: any(peer.waits for peer in gate.stats().peers))
    os.kill(job.pid, signal.SIGUSR1)  # an hour passes at once, as for a job that was stopped
    job.stdout.readline()
    with pytest.raises(subprocess.TimeoutExpired):  # meanwhile it looks at its worker a few times
        job.wait(0.3)
    gate.put(1)
    assert job.wait(60) == 0


def test_options_that_cannot_work_are_refused():
    for dataset, options, text in [
        (Counting(4), {"max_errors": 1}, "iterable dataset excludes max_errors"),
        ([1], {"max_errors": 1, "batch_size": None}, "batch_size=None excludes max_errors"),
        ([1], {"max_errors": -1}, "max_errors is -1"),
        ([1], {"worker_timeout": 0}, "more than 0 seconds"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            Loader(dataset, **options)
    with pytest.warns(UserWarning, match="worker_timeout has no effect"):
        iter(Loader([1], worker_timeout=1))


def test_torchs_subclass_has_them_and_so_has_a_rebuild_under_enable():
    torch = pytest.importorskip("torch")
    ours = shmstage.torch.DataLoader(Spoilt({1: corrupt}), 6, num_workers=1, max_errors=1, worker_timeout=60)
    shmstage.torch.enable()
    try:
        rebuilt = torch.utils.data.DataLoader(ours.dataset, 6, num_workers=1, collate_fn=ours.collate_fn)
        assert run(ours)[0] == run(rebuilt)[0] == [[0, 2, 3, 4, 5], list(range(6, 12))]
    finally:
        shmstage.torch.disable()
