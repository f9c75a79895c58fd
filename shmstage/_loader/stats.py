"""Where an epoch's time went."""

import dataclasses
from typing import Any, NamedTuple

from shmstage._loader.order.cursors import Task

NOTICEABLE_SHARE = 0.1
SLOWEST_KEPT = 5


class Times(NamedTuple):
    """Of one batch, in seconds."""

    loading: float = 0.0
    collating: float = 0.0
    waiting_for_room: float = 0.0


class SlowBatch(NamedTuple):
    seconds: float  # of loading and collating
    number: int  # in its epoch, from 0
    indices: Any  # of its samples; None for an iterable dataset


@dataclasses.dataclass
class LoaderStats:
    """The latest epoch so far. The workers' times are sums over the batches that have been yielded.

    Attributes:
        batches: How many have been yielded.
        first_batch_seconds: Inside iter(), and inside next() until the first batch.
        waited_seconds: Inside next(), after the first batch.
        training_seconds: Between calls of next().
        restarts: Workers that have been replaced.
        errors: Samples that have counted towards `max_errors`.
        loading_seconds: In the dataset.
        collating_seconds: In `collate_fn`, and writing batches to shared memory.
        waiting_for_room_seconds: With a finished batch, because of `memory_limit`.
        slowest: The five slowest batches, slowest first, as (seconds, number in the epoch, sample indices).
    """

    batches: int = 0
    first_batch_seconds: float = 0.0
    waited_seconds: float = 0.0
    training_seconds: float = 0.0
    restarts: int = 0
    errors: int = 0
    loading_seconds: float = 0.0
    collating_seconds: float = 0.0
    waiting_for_room_seconds: float = 0.0
    slowest: tuple[SlowBatch, ...] = ()

    @property
    def waited_for_data(self) -> bool:
        """Whether more than a tenth of the time went on waiting."""
        return self.waited_seconds > NOTICEABLE_SHARE * (self.waited_seconds + self.training_seconds)


def add_batch(stats: LoaderStats, task: Task | None, times: Times) -> None:
    """`task` is None for an iterable dataset."""
    stats.loading_seconds += times.loading
    stats.collating_seconds += times.collating
    stats.waiting_for_room_seconds += times.waiting_for_room
    seconds = times.loading + times.collating
    if len(stats.slowest) < SLOWEST_KEPT or seconds > stats.slowest[-1].seconds:
        # A sampler may refill the list that it has yielded.
        indices = task and (task.indices.copy() if type(task.indices) is list else task.indices)
        batch = SlowBatch(seconds, task.number if task else stats.batches, indices)
        stats.slowest = tuple(sorted((*stats.slowest, batch), key=lambda slow: -slow.seconds)[:SLOWEST_KEPT])
