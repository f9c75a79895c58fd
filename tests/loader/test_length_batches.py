import gzip
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmstage import InvalidArgumentError, LengthBatches, Loader
from tests.helpers import DATA

LENGTHS = np.random.default_rng(0).lognormal(4, 0.8, 3000).astype(int).clip(1, 512)


def epoch_of(number, lengths=LENGTHS, **options):
    batches = LengthBatches(lengths, 2048, **options)
    batches.set_epoch(number)
    return list(batches)


def listed(loader):
    return [batch.tolist() for batch in loader]


@settings(max_examples=150)
@given(st.lists(st.integers(0, 60), max_size=80), st.none() | st.integers(1, 9), st.booleans(), st.integers(1, 4))
def test_each_index_comes_once_within_the_budget_and_ranks_have_equally_many_batches(lengths, most, shuffle, world):
    options = {"max_batch_size": most, "shuffle": shuffle}
    unshared = len(LengthBatches(lengths, 60, **options))
    if unshared + -unshared % world > len(lengths):
        with pytest.raises(InvalidArgumentError, match="equally many"):
            LengthBatches(lengths, 60, shard=(0, world), **options)
        return
    ranks = [LengthBatches(iter(lengths), 60, shard=(rank, world), **options) for rank in range(world)]
    for epoch in range(2):
        shares = [rank.set_epoch(epoch) or list(rank) for rank in ranks]
        batches = [batch for share in shares for batch in share]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(len(share) == len(ranks[0]) == -(-unshared // world) for share in shares)
        assert all(len(batch) * max(lengths[index] for index in batch) <= 60 for batch in batches)
        assert all(len(batch) <= (most or 80) for batch in batches)


@pytest.mark.parametrize("lengths", [LENGTHS, np.arange(1, 500)], ids=["many alike", "all different"])
def test_little_is_padding_and_most_batches_have_other_members_in_the_next_epoch(lengths):
    first, second = (set(map(frozenset, epoch_of(number, lengths))) for number in range(2))
    assert len(first & second) < 0.2 * len(first)
    assert sum(len(batch) * lengths[list(batch)].max() for batch in first) < 1.1 * lengths.sum()


def test_the_epoch_changes_only_by_set_epoch():
    batches = LengthBatches(LENGTHS, 2048)
    assert list(batches) == list(pickle.loads(pickle.dumps(batches))) == list(batches) == epoch_of(0)
    assert epoch_of(0) != epoch_of(0, seed=1) and epoch_of(0, shuffle=False) == epoch_of(1, shuffle=False)


def test_the_order_that_stored_states_rely_on():
    assert epoch_of(1, [700, 690, 30, 680, 31, 32, 670, 5], seed=2) == [[0, 3], [2, 4, 5, 7], [1, 6]]


@pytest.mark.parametrize("options", [{}, {"seed": 5}, {"num_workers": 2, "persistent_workers": True}])
def test_our_loader_counts_the_epochs_unless_it_or_the_sampler_is_told(options):
    loader = Loader(range(3000), batch_sampler=(batches := LengthBatches(LENGTHS, 2048)), **options)
    assert [listed(loader), listed(loader)] == [epoch_of(0), epoch_of(1)] and len(loader) == len(epoch_of(0))
    for told in (loader, batches):
        told.set_epoch(7)
        assert [listed(loader), listed(loader)] == [epoch_of(7), epoch_of(8)]


@pytest.mark.parametrize("done", [0, 5, len(epoch_of(0))])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_resumes_it(done, workers):
    def make():
        return Loader(range(3000), batch_sampler=LengthBatches(LENGTHS, 2048), num_workers=workers)

    loader, resumed = make(), make()
    listed(loader)
    epoch = iter(loader)
    for _ in range(done):
        next(epoch)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [listed(resumed), listed(resumed)] == [epoch_of(1)[done:], epoch_of(2)]


def test_torchs_loader_takes_it_and_leaves_the_epoch_alone():
    torch = pytest.importorskip("torch")
    options = {"num_workers": 1, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(
        range(3000), batch_sampler=LengthBatches(torch.tensor(LENGTHS), 2048), **options
    )
    assert listed(loader) == listed(loader) == epoch_of(0)


@pytest.mark.parametrize(
    ("lengths", "text"),
    [
        ([5, 101, 200], "sample 1 has length 101, above max_tokens=100"),
        ([5, -1], "length of sample 1 is -1"),
        ([5, 2.5], "length of sample 1 is 2.5"),
        ([[1, 2], [3]], "length of sample 0"),
        (np.ones((2, 2), int), "length of sample 0"),
        ([1, 2**70], "length of sample 1"),
        (7, "an integer for each"),
    ],
)
def test_a_bad_length_is_named(lengths, text):
    with pytest.raises(InvalidArgumentError, match=text):
        LengthBatches(lengths, 100)


def test_a_dict_of_lengths_is_not_taken_for_its_keys():
    with pytest.raises(InvalidArgumentError, match="an integer for each sample"):
        LengthBatches({0: 100, 1: 100}, 100)


def test_a_few_long_samples_do_not_pad_a_batch_of_short_ones():
    assert list(map(len, LengthBatches([100, 100, *[10] * 50], 1000, shuffle=False))) == [2, 50]


@pytest.mark.parametrize("lengths", [6, 11])
def test_a_loader_refuses_lengths_that_are_not_one_for_each_sample(lengths):
    with pytest.raises(InvalidArgumentError, match=f"{lengths}.*10"):
        Loader(range(10), batch_sampler=LengthBatches([1] * lengths, 4))


def test_ranks_have_like_lengths_in_each_step_and_none_always_has_the_longest():
    lengths = np.random.default_rng(0).lognormal(4, 1.2, 20_000).astype(int).clip(1, 2048)
    longest = np.array([[lengths[batch].max() for batch in epoch_of(3, lengths, shard=(rank, 8))] for rank in range(8)])
    assert np.median(longest.max(0) / longest.min(0)) < 1.2 and len(set(longest.argmax(0))) == 8
    assert longest[0].tolist() != sorted(longest[0], reverse=True)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_state_of_version_2_finishes_its_epoch_in_the_order_that_it_began(rank):
    """The file has rank 0's state after 3 batches, and what each rank had left, from release 0.2."""

    def make(state):
        loader = Loader(range(3000), batch_sampler=LengthBatches(LENGTHS, 2048, shard=(rank, 2)))
        loader.load_state_dict(state)
        return loader

    stored = json.loads(gzip.decompress((DATA / "length-batches-2.json.gz").read_bytes()))
    first = next(iter(loader := make(stored["state"]))).tolist()
    assert [first, *listed(again := make(loader.state_dict()))] == stored["left"][rank]
    assert listed(again) == epoch_of(1, shard=(rank, 2))


def test_no_batch_passes_max_tokens_once_the_loader_has_padded_it():
    lengths = [1 + number % 40 for number in range(200)]
    samples, options = [np.ones(length) for length in lengths], {"pad_to_multiple_of": 16}
    loader = Loader(samples, batch_sampler=LengthBatches(lengths, 100), **options)
    assert max(sizes := [batch.size for batch in loader]) <= 100 and len(sizes) == len(loader)
    with pytest.raises(InvalidArgumentError, match="when padded to a multiple of 16"):
        Loader(samples, batch_sampler=LengthBatches(lengths, 40), **options)

    # The rest of an epoch from before state 5 has the batches that it began with.
    earlier = Loader(samples, batch_sampler=LengthBatches(lengths, 100), pad=True)
    next(epoch := iter(earlier))
    loader.load_state_dict(earlier.state_dict() | {"version": 4})
    assert [batch.sum(1).tolist() for batch in loader] == [batch.sum(1).tolist() for batch in epoch]
