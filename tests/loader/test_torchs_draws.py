"""With torch's arguments alone, every random number of an epoch is torch's: in the workers, and in the program."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmstage
from tests.helpers import assert_same
from tests.loader.datasets import draws

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(1)

    def __len__(self):
        return 11

    def __getitem__(self, index):
        info = data.get_worker_info()
        return index, draws(), self.own.random(), (info.id, info.seed, torch.initial_seed()) if info else 0


class Streamed(data.IterableDataset):
    """Where workers run dry at different times, torch's own tasks after a break depend on timing."""

    def __init__(self, uneven):
        self.samples, self.uneven = Augmented(), uneven

    def __iter__(self):
        info = data.get_worker_info()
        length = 2 + 3 * (info.id if info else 1) if self.uneven else 30
        return map(self.samples.__getitem__, torch.randperm(length).tolist())  # which draws within iter()


class Eager:
    """A sampler that draws both within iter() and as it goes."""

    def __iter__(self):
        order = np.random.permutation(11).tolist()
        return (index if random.random() < 0.8 else 0 for index in order)


def reseed(number):
    dataset = data.get_worker_info().dataset
    getattr(dataset, "samples", dataset).own = np.random.default_rng(torch.initial_seed())
    random.seed(number), np.random.seed(number + 1)


SAMPLINGS = {
    "in order": lambda: {"dataset": Augmented(), "batch_size": 2},
    "shuffled": lambda: {"dataset": Augmented(), "batch_size": 2, "shuffle": True},
    "generator": lambda: {"dataset": Augmented(), "shuffle": True, "generator": torch.Generator().manual_seed(2)},
    "eager": lambda: {"dataset": Augmented(), "batch_size": None, "sampler": Eager()},
    "eager in batches": lambda: {"dataset": Augmented(), "batch_size": 3, "sampler": Eager(), "drop_last": True},
    "stream": lambda: {"dataset": Streamed(False), "batch_size": 3},
    "uneven stream": lambda: {"dataset": Streamed(True), "batch_size": 2},
    "pipe": lambda: {"dataset": pipe(), "batch_size": 3, "shuffle": True},
}


def pipe():
    return data.datapipes.iter.IterableWrapper(range(60)).shuffle().sharding_filter()


@contextlib.contextmanager
def enabled():
    shmstage.torch.enable()
    try:
        yield
    finally:
        shmstage.torch.disable()


def training(kind, sampling, options, breaks):
    """The program draws too: after iter(), and at each step."""
    random.seed(0), np.random.seed(1), torch.manual_seed(2)
    loader, seen = kind(**SAMPLINGS[sampling](), **options), []
    for steps in breaks:
        epoch = iter(loader)
        seen.append(draws())
        seen += [(batch, draws()) for batch in itertools.islice(epoch, None if "uneven" in sampling else steps)]
    return [*seen, draws()]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), *itertools.product([1, 2, 3], [False, True])])
@settings(max_examples=3)
@given(
    breaks=st.lists(st.sampled_from([2, None, 0, 1]), min_size=2, max_size=3),
    worker_init_fn=st.sampled_from([None, reseed]),
    prefetch_factor=st.integers(1, 3),
    by_import=st.booleans(),
)
def test_training_sees_the_same_numbers(
    sampling, workers, persistent, breaks, worker_init_fn, prefetch_factor, by_import
):
    options = {"num_workers": workers, "persistent_workers": persistent, "worker_init_fn": worker_init_fn}
    options["prefetch_factor"] = prefetch_factor if workers else None
    with contextlib.nullcontext() if by_import else enabled():
        ours = training(shmstage.torch.DataLoader if by_import else data.DataLoader, sampling, options, breaks)
    assert_same(ours, training(data.DataLoader, sampling, options, breaks))


@pytest.mark.parametrize("workers", [0, 2])
def test_zipped_loaders_draw_in_torchs_order(workers):
    def pairs(kind):
        torch.manual_seed(0)
        return list(zip(*(kind(range(8), 2, True, num_workers=workers) for _ in range(2)), strict=True))

    assert_same(pairs(shmstage.torch.DataLoader), pairs(data.DataLoader))


@pytest.mark.parametrize("shuffle", [None, False, True])
def test_shuffle_sets_a_pipes_shufflers(shuffle):
    def epoch(kind):
        torch.manual_seed(0)
        return list(kind(pipe(), 60, shuffle))

    assert_same(epoch(shmstage.torch.DataLoader), epoch(data.DataLoader))


@pytest.mark.parametrize("sampling", ["shuffled", "generator", "pipe"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("consumed", [0, 2])
def test_a_state_resumes_the_samples_and_leaves_the_programs_draws_as_they_were(sampling, options, consumed):
    def indices(batches):
        return [(batch if sampling == "pipe" else batch[0]).tolist() for batch in batches]

    loader, resumed = (shmstage.torch.DataLoader(**SAMPLINGS[sampling](), **options) for _ in range(2))
    list(loader)
    epoch = iter(loader)
    torch.rand(1), list(itertools.islice(epoch, consumed))
    state, programs_own = loader.state_dict(), torch.get_rng_state()
    expected = [indices(epoch), indices(loader)]
    torch.set_rng_state(programs_own), resumed.load_state_dict(state)
    assert [indices(resumed), indices(resumed)] == expected


def test_a_sampler_that_draws_within_iter_and_at_its_first_index_resumes():
    class Twice:
        def __iter__(self):
            order = torch.randperm(11)
            return (index for _ in [0] for index in order[torch.randperm(11)].tolist())

    loader, resumed = (shmstage.torch.DataLoader(range(11), None, sampler=Twice()) for _ in range(2))
    epoch = iter(loader)
    torch.rand(1), next(epoch)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(epoch)


def test_a_spawned_worker_draws_alike():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    runs = [training(kind, "shuffled", options, [2, None]) for kind in (shmstage.torch.DataLoader, data.DataLoader)]
    assert_same(*runs)
