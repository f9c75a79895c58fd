"""LengthBatches: batches of samples of about one length, within a budget of tokens.

Lengths are rounded up into buckets. The sizes of the batches follow from the buckets alone, so they are the same in
every epoch, while samples are shuffled within their buckets. Stored loader states rely on the order that this gives.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmstage._base.arguments import INT64_MAX, flag, integer, refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._loader import integrations
from shmstage._loader.integrations import lightning
from shmstage._loader.integrations.carried_options import EpochCounter
from shmstage._loader.order import randomness, sampling

BUCKET_WIDTH = 12  # a bucket spans a twelfth of its lengths, which pads them by about 4%
PADDING_SHARE = 16  # a batch ends before shorter buckets would pad it by more than a sixteenth of max_tokens
UNDER_LIGHTNING = (
    "Under Lightning, make it in train_dataloader() with shard=True, and set use_distributed_sampler=False."
)


def _checked(lengths: Any, max_tokens: int, when: str = "") -> NDArray[np.int64]:
    if not isinstance(lengths, Iterable) or isinstance(lengths, Mapping | Set):
        raise refuse("lengths", lengths, "an integer for each sample")
    given = lengths if hasattr(lengths, "__array__") else list(lengths)
    try:
        array = np.asarray(given)
    except ValueError:  # some are sequences
        array = np.empty(0, object)
    if array.ndim != 1 or array.dtype.kind not in "iu" or (array < 0).any() or array.max(initial=0) > INT64_MAX:
        if not array.ndim:
            raise refuse("lengths", lengths, "an integer for each sample")
        array = np.array(
            [integer(f"the length of sample {index}", length) for index, length in enumerate(given)], np.int64
        )
    if len(too_long := np.flatnonzero(array > max_tokens)):
        raise InvalidArgumentError(
            f"sample {too_long[0]} has length {array[too_long[0]]}{when}, above max_tokens={max_tokens} "
            f"({len(too_long)} in all). Raise max_tokens, or shorten such samples or leave them out."
        )
    return array.astype(np.int64)


def _rounded_up(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Rounds each length up to the longest of its bucket."""
    distinct, longest = np.unique(lengths), []
    while len(distinct):
        longest.append(top := int(distinct[-1]))
        distinct = distinct[: np.searchsorted(distinct, top - top // BUCKET_WIDTH)]
    tops = np.array(longest[::-1], np.int64)
    return tops[np.searchsorted(tops, lengths)]


def _sizes(longest_first: NDArray[np.int64], max_tokens: int, max_batch_size: int) -> list[int]:
    sizes, start = [], 0
    while left := len(longest_first) - start:
        longest = int(longest_first[start])
        size = min(max_tokens // max(longest, 1), max_batch_size, left)
        if longest_first[start + size - 1] < longest:
            padding = np.cumsum(longest - longest_first[start : start + size])
            size = int(np.searchsorted(padding, max_tokens // PADDING_SHARE, "right"))
        sizes.append(size)
        start += size
    return sizes


def _borders(sizes: list[int], ranks: int) -> list[int]:
    """Where each batch starts, and the end, once the largest have been split until the ranks can have equally many."""
    starts = [0, *itertools.accumulate(sizes)]
    if not (lacking := -len(sizes) % ranks):
        return starts
    if len(sizes) + lacking > starts[-1]:
        raise InvalidArgumentError(
            f"{starts[-1]} samples cannot make equally many batches for {ranks} ranks, as they need "
            f"{len(sizes)} batches. Raise max_tokens or max_batch_size, or leave some samples out."
        )
    largest = [(-size, start) for size, start in zip(sizes, starts, strict=False)]
    heapq.heapify(largest)
    for _ in range(lacking):
        negated, start = heapq.heappop(largest)
        half = -negated // 2
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (negated + half, start + half))
        starts.append(start + half)
    return sorted(starts)


class _EpochRelay:
    def __init__(self, batches: "LengthBatches") -> None:
        self.set_epoch = batches.set_epoch


class LengthBatches(sampling.Seeded):
    """A batch sampler that puts samples of like length together, so that little of a batch is padding.

    Each index comes once an epoch, and `len()` is exact. The epoch changes only by `set_epoch`, which shmstage's
    loaders, Lightning and Accelerate call.

    Args:
        lengths: That of each sample, in tokens.
        max_tokens: The most that a batch's size times its longest member may be.
        max_batch_size: The most samples of a batch.
        shuffle: Each epoch has other batches, in another order. Otherwise the longest come first.
        seed: Of the shuffling. It must be the same on all ranks.
        shard: Give only this rank's share: True under torchrun, or (rank, world_size). All ranks get equally many
            batches, of like length in each step. Leave it out under Accelerate, which deals them out itself.

    Raises:
        InvalidArgumentError: A length is above `max_tokens`.
    """

    __module__ = "shmstage"
    counts_epochs = False
    seed: int

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        *,
        max_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        shard: bool | tuple[int, int] = False,
    ) -> None:
        budget = integer("max_tokens", max_tokens, least=1)
        most = INT64_MAX if max_batch_size is None else integer("max_batch_size", max_batch_size, least=1)
        self._shuffle, self.seed = flag("shuffle", shuffle), integer("seed", seed)
        self.rank, self.num_replicas = sampling.rank_and_world(
            shard, f"{UNDER_LIGHTNING} Under Accelerate leave it out."
        )
        self._has_shard, self._epoch, self.counter = bool(shard), 0, EpochCounter()
        self._given, self._limits, self._multiple = _checked(lengths, budget), (budget, most), 1
        self._lengths, self._sizes = self._planned(self._given)

    def _planned(self, lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[int]]:
        """The lengths that samples are sorted by, and the sizes of the batches."""
        lengths = _rounded_up(lengths) if self._shuffle else lengths
        sizes = _sizes(np.sort(lengths)[::-1], *self._limits)
        _borders(sizes, self.num_replicas)  # which refuses too few samples now, and not in the first epoch
        return lengths, sizes

    def allow_for_padding(self, multiple: int) -> None:
        """Counts each length as a loader's `pad_to_multiple_of` rounds it up. The loader calls this."""
        if (multiple := math.lcm(multiple, self._multiple)) != self._multiple:
            padded = _checked(
                -(-self._given // multiple) * multiple, self._limits[0], f" when padded to a multiple of {multiple}"
            )
            (self._lengths, self._sizes), self._multiple = self._planned(padded), multiple

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` named last, or 0."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch whose order the iterations from now on have."""
        super().set_epoch(epoch)
        self._epoch = self.counter.upcoming

    @property
    def sampler(self) -> _EpochRelay:
        """An object that passes `set_epoch` on.

        Lightning and Accelerate tell the epoch to a batch sampler's `sampler`.
        """
        return _EpochRelay(self)

    def require_fit(self, dataset: Any) -> None:
        """Refuses a dataset that has another number of samples, some of which would never be loaded."""
        if hasattr(dataset, "__len__") and len(dataset) != len(self._lengths):
            raise InvalidArgumentError(
                f"this LengthBatches has {len(self._lengths)} lengths, and the dataset has {len(dataset)} samples. "
                "Give one length for each sample, or load a Subset."
            )

    def _ranks(self) -> int:
        """How many ranks the batches are dealt out to, by us or by the calling framework."""
        if (sharder := integrations.sharder()) is None:
            # len() raises it too, since Lightning hides an error of its first iter() behind one of its own.
            if not self._has_shard and sampling.rank_of_process()[1] > 1 and lightning.is_reading():
                raise InvalidArgumentError(
                    f"every rank would get every sample of this LengthBatches. {UNDER_LIGHTNING} "
                    "If each rank has samples of its own, pass shard=(0, 1)."
                )
            return self.num_replicas
        if self.num_replicas > 1:
            raise InvalidArgumentError(
                f"this LengthBatches has shard=, and {sharder.framework} would shard it again, which leaves samples "
                "out. Leave out shard=."
            )
        if not sharder.deals_batches:
            remedy = "Set dispatch_batches=False." if sharder.framework == "Accelerate" else UNDER_LIGHTNING
            raise InvalidArgumentError(f"{sharder.framework} cannot share out a LengthBatches this way. {remedy}")
        return sharder.ranks

    def __len__(self) -> int:
        count = len(self._sizes)
        return (count + -count % self._ranks()) // self.num_replicas

    def __iter__(self) -> Iterator[list[int]]:
        lengths, sizes = (self._lengths, self._sizes) if self.rounds_lengths else self._planned(self._given)
        borders = _borders(sizes, ranks := self._ranks())
        indices, numbers = np.arange(len(lengths)), np.arange(len(borders) - 1)
        steps = numbers.reshape(-1, ranks if self.aligns_ranks else 1)  # neighbours in length, one for each rank
        if self._shuffle:
            # NumPy keeps RandomState's stream from release to release.
            generator = np.random.RandomState(randomness.numpy_seed(randomness.mixed(self.seed, self._epoch)))
            generator.shuffle(indices)
            steps = steps[generator.permutation(len(steps))]
            # So that no rank always has the longest of its step.
            numbers = np.take_along_axis(steps, generator.random_sample(steps.shape).argsort(), 1).reshape(-1)
        indices = indices[np.argsort(-lengths[indices], kind="stable")]
        ours = numbers[self.rank :: self.num_replicas].tolist()
        return (indices[borders[number] : borders[number + 1]].tolist() for number in ours)
