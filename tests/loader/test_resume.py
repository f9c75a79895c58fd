"""A saved state gives the rest of the uninterrupted run."""

import gzip
import itertools
import json
import random

import numpy as np
import pytest

import shmstage
from shmstage import Loader
from shmstage._loader.resume.state import VERSION
from tests.helpers import DATA
from tests.loader import stored
from tests.loader.datasets import Counting, Noisy, Rewinding, Shuffled, Stateful, WithStatefulIterator, plain

STORED = {path.name: json.loads(gzip.decompress(path.read_bytes())) for path in DATA.glob("loader-states-*")}
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}]


def through_json(state):
    return json.loads(json.dumps(state))


def resumed_from(loader, fresh):
    fresh.load_state_dict(through_json(loader.state_dict()))
    return fresh


def numbers(batches):
    return [batch[0] for batch in plain(batches)]


def drawn(batches):
    return {value for _, rows in plain(batches) for row in rows for value in row if value}


def test_the_current_version_has_stored_states():
    assert {"loader-states-1.json.gz", f"loader-states-{VERSION}.json.gz"} <= STORED.keys()


@pytest.mark.parametrize("file", sorted(STORED))
@pytest.mark.parametrize("name", [*stored.LOADERS, *stored.SINCE_VERSION_2])
def test_stored_states_resume_exactly(file, name):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    samples = [sample for sample in STORED[file]["states"] if sample["loader"] == name]
    assert len(samples) == (0 if name in stored.SINCE_VERSION_2 and "-1." in file else 4)
    for sample in samples:
        loader = (stored.LOADERS | stored.SINCE_VERSION_2)[name]()
        if name == "torch ranks":
            loader.sampler.set_epoch(1)  # which a state from between epochs leaves to the program
        loader.load_state_dict(sample["state"])
        assert [stored.listed(loader) for _ in sample["epochs"]] == sample["epochs"]


@pytest.mark.parametrize("file", sorted(STORED))
@pytest.mark.parametrize("name", stored.SEEDED)
def test_a_seed_gives_the_draws_that_it_always_gave(file, name):
    pytest.importorskip("torch")
    assert stored.numpy_and_torch_draws(stored.SEEDED[name]()) == STORED[file]["draws"][name]


@pytest.mark.parametrize("file", sorted(STORED))
def test_every_rank_refuses_the_state_of_another_number_of_ranks(file):
    pytest.importorskip("torch")
    state = [sample["state"] for sample in STORED[file]["states"] if sample["loader"] == "torch ranks"][2]
    for rank, world in [(0, 1), (0, 4), (1, 4), (3, 4)]:
        loader = stored.of_ranks(rank, world)
        with pytest.raises(shmstage.InvalidArgumentError, match="ranks"):
            loader.load_state_dict(state), list(loader)
    other, reference = stored.of_ranks(1, 2), stored.of_ranks(1, 2)
    other.load_state_dict(state), reference.set_epoch(1)
    assert stored.listed(other) == stored.listed(reference)[2:]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("dataset", [Shuffled, Stateful, WithStatefulIterator])
def test_an_iterable_dataset_resumes_after_every_batch_with_the_same_draws(dataset, workers):
    def make():
        return Loader(dataset(), 4, seed=1, **workers)

    loader, states, batches = make(), [], []
    list(loader)
    for batch in loader:
        batches.append(batch), states.append(through_json(loader.state_dict()))
    # In this process, the next order of a shuffled dataset is drawn from the program's own generator.
    order = (lambda epoch: sorted(np.concatenate(epoch))) if dataset is Shuffled and not workers else list
    between_epochs, following = through_json(loader.state_dict()), order(numbers(loader))
    for consumed, state in enumerate(states, 1):
        random.seed(consumed), np.random.seed(consumed)
        resumed = make()
        resumed.load_state_dict(state)
        assert plain(resumed) == plain(batches[consumed:])
        assert order(numbers(resumed)) == following
    resumed = make()
    resumed.load_state_dict(between_epochs)
    assert order(numbers(resumed)) == following


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_resumed_stream_can_be_saved_and_resumed_again(workers):
    np.random.seed(0), random.seed(0)
    expected, found = numbers(Loader(Shuffled(), 2, **workers)), []
    np.random.seed(0), random.seed(0)
    loader = Loader(Shuffled(), 2, **workers)
    while begun := numbers(itertools.islice(loader, 3)):
        found += begun
        loader = resumed_from(loader, Loader(Shuffled(), 2, **workers))
        if len(begun) < 3:
            break
    assert found == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_a_state_loads_nothing_again(workers):
    log, loader = shmstage.Queue(), Loader(Stateful(), 2, num_workers=workers)
    consumed = sum(numbers(itertools.islice(loader, 5)), [])  # noqa: RUF017
    list(resumed_from(loader, Loader(Stateful(log), 2, num_workers=workers)))
    assert sorted(consumed + [log.get() for _ in range(log.qsize())]) == list(range(23))


class Awkward(Stateful):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def state_dict(self):
        if self.trouble == "raises" and self.done > 4:
            raise NotImplementedError
        return super().state_dict() | {"buffer": "x" * 200_000 * (self.trouble == "large")}


@pytest.mark.parametrize("trouble", ["raises", "large"])
def test_counting_takes_over_where_a_datasets_state_is_not_taken(trouble):
    loader = Loader(Awkward(trouble), 2)
    epoch = iter(loader)
    list(itertools.islice(epoch, 4))
    assert loader.state_dict()["places"][0]["skip"] == {"raises": 2, "large": 3}[trouble]
    assert numbers(resumed_from(loader, Loader(Awkward(trouble), 2))) == numbers(epoch)


class Unrepeatable:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(1000))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_repeated_is_warned_of(workers):
    loader = Loader(Unrepeatable(), 100, num_workers=workers)
    next(iter(loader))
    with pytest.warns(RuntimeWarning, match="other samples"):
        assert len(list(resumed_from(loader, Loader(Unrepeatable(), 100, num_workers=workers)))) == 9


def test_a_stream_that_shares_a_generator_with_the_program_is_warned_of():
    loader = Loader(Shuffled(), 2)
    for _ in itertools.islice(loader, 3):
        random.random()
    with pytest.warns(RuntimeWarning, match="program also draws"):
        list(resumed_from(loader, Loader(Shuffled(), 2)))


class OfRank(Stateful):
    def __init__(self, rank):
        super().__init__()
        self.passes = rank * 5


def test_another_ranks_stream_is_skipped_by_count_and_never_given_the_savers_state(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2"), monkeypatch.setenv("RANK", "0")
    loader = Loader(OfRank(0), 2, num_workers=2)
    list(itertools.islice(loader, 3))
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    other = Loader(OfRank(1), 2, num_workers=2)
    other.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="saved by rank 0"):
        assert numbers(other) == numbers(Loader(OfRank(1), 2, num_workers=2))[3:]
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(shmstage.InvalidArgumentError, match="ranks"):
        other.load_state_dict(state)


def test_a_stream_needs_as_many_workers_within_an_epoch_but_not_between_two():
    loader = Loader(Counting(8), 2, num_workers=2)
    epoch = iter(loader)
    next(epoch)
    with pytest.raises(shmstage.InvalidArgumentError, match="num_workers"):
        resumed_from(loader, Loader(Counting(8), 2, num_workers=1))
    list(epoch)
    assert len(list(resumed_from(loader, Loader(Counting(8), 2, num_workers=1)))) == 4


def shuffled(batch_size=4):
    return Loader(range(24), batch_size, True, generator=np.random.default_rng(0))


@pytest.mark.parametrize("batch_size", [4, 6])
@pytest.mark.parametrize("told", [False, True])
def test_a_state_at_the_last_batch_leads_to_the_whole_next_epoch(told, batch_size):
    loader = shuffled()
    list(itertools.islice(loader, 6))
    resumed = resumed_from(loader, shuffled(batch_size))
    if told:
        resumed.set_epoch(1)
    else:
        assert list(resumed) == []  # what was left of the saved epoch
    assert np.concatenate(list(resumed)).tolist() == np.concatenate(list(loader)).tolist()


def test_a_sampler_that_was_told_of_the_next_epoch_is_not_sent_back_to_a_finished_one():
    pytest.importorskip("torch")
    loader = stored.of_ranks(0, 2)
    list(itertools.islice(loader, 3))
    resumed = resumed_from(loader, stored.of_ranks(0, 2))
    loader.sampler.set_epoch(1), resumed.sampler.set_epoch(1)
    assert stored.listed(resumed) == stored.listed(loader) != []


def test_the_batch_size_may_change_between_epochs_only():
    loader = shuffled()
    epoch = iter(loader)
    next(epoch)
    with pytest.raises(shmstage.InvalidArgumentError, match="batch_size"):
        resumed_from(loader, shuffled(6))
    list(epoch)
    assert len(list(resumed_from(loader, shuffled(6)))) == 4


@pytest.mark.parametrize("worker_init_fn", [None, random.seed])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("consumed", [2, None])
def test_resumed_workers_repeat_no_draws(consumed, persistent, worker_init_fn):
    def make():
        np.random.seed(0)
        options = {"persistent_workers": persistent, "worker_init_fn": worker_init_fn}
        return Loader(Noisy(), 4, num_workers=2, multiprocessing_context="fork", **options)

    loader = make()
    before = drawn(itertools.islice(loader, consumed))
    after = drawn(resumed_from(loader, make()))
    # Each new epoch's workers start from what this worker_init_fn sets, as torch's would.
    expected = 24 if worker_init_fn and consumed is None and not persistent else 0
    assert after and len(before & after) == expected


@pytest.mark.parametrize(
    "damage",
    [
        {"global_random": {"numpy": [1]}},
        {"places": [{"skip": 1}]},
        {"also_delivered": ["a"]},
        {"first_draw": {}},
        {"settings": {}},
        {"generators": [1, 2]},
    ],
    ids=str,
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    loader, other = shuffled(), shuffled()
    next(iter(other))
    with pytest.raises(shmstage.InvalidArgumentError, match="state"):
        loader.load_state_dict(other.state_dict() | damage)
    assert stored.listed(loader) == stored.listed(shuffled())


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["batch_sampler", "sampler", "dataset"])
def test_an_iterator_that_starts_over_at_every_iter_is_started_once(role, workers, seed):
    batches = [[0, 1], [2, 3], [4, 5]]

    def build():
        source = {"batch_sampler": Rewinding(batches)} if role == "batch_sampler" else {role: Rewinding(range(6))}
        size = 1 if role == "batch_sampler" else 2
        return Loader(**{"dataset": range(6)} | source, batch_size=size, num_workers=workers, seed=seed)

    loader, resumed = build(), build()
    assert [batch.tolist() for batch in itertools.islice(loader, 2)] == batches[:2]
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in itertools.islice(resumed, 2)] == batches[2:]
