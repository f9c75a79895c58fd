"""Loader: its arguments, and its life from epoch to epoch."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from shmstage._arguments import byte_count, flag, integer, refuse, seconds
from shmstage._errors import CancelledError, InvalidArgumentError
from shmstage._loader import randomness, sampling
from shmstage._loader.collate import Collator
from shmstage._loader.epoch import Epoch, LoaderStats, ParallelEpoch
from shmstage._loader.fetch import Fetcher, Task
from shmstage._loader.pool import Pool
from shmstage._loader.schedule import Schedule
from shmstage._loader.state import Position
from shmstage._loader.worker import Job

T_co = TypeVar("T_co", covariant=True)


def _torch_data() -> Any:
    return sys.modules.get("torch.utils.data")


def _is_iterable(dataset: Any) -> bool:
    if (data := _torch_data()) and isinstance(dataset, data.IterableDataset):
        return True
    if not any(hasattr(dataset, method) for method in ("__getitem__", "__getitems__", "__iter__")):
        raise refuse("dataset", dataset, "one with __getitem__ and __len__, or with __iter__")
    return not hasattr(dataset, "__getitem__") and not hasattr(dataset, "__getitems__")


def _context(given: Any) -> Any:
    import multiprocessing

    if isinstance(given, multiprocessing.context.BaseContext):
        return given
    if given not in (None, *multiprocessing.get_all_start_methods()):
        raise refuse("multiprocessing_context", given, '"fork", "spawn", "forkserver" or a context')
    return multiprocessing.get_context(given) if given else multiprocessing


def _forbid(cause: str, **given: object) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise InvalidArgumentError(f"{cause} excludes {' and '.join(names)}. Leave one of them out.")


class Loader(Generic[T_co]):
    """Batches of NumPy arrays, with the arguments and behaviour of torch's DataLoader, and these.

    Args:
        seed: Makes each map-style epoch the same for any number of workers, random augmentations included.
        memory_limit: The most bytes of finished batches that wait to be read.
        pad: Pad ragged arrays and lists of numbers to the largest in the batch.
        padding_values: One fill value, or a dict or sequence in the structure of a sample. The default is 0.
        return_shapes: Yield (batch, shapes): per field, the unpadded shapes as int64 [n, rank].
        max_restarts: How many dead workers are replaced in one epoch.
        shard: Load only this rank's share: True under torchrun, or (rank, world_size).
    """

    _yields_tensors: ClassVar[bool] = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        memory_limit: int | str | None = None,
        pad: bool = False,
        padding_values: Any = None,
        return_shapes: bool = False,
        max_restarts: int = 3,
        shard: bool | tuple[int, int] = False,
    ) -> None:
        self.dataset, self._iterable = dataset, _is_iterable(dataset)
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        self.drop_last = flag("drop_last", drop_last)
        self.num_workers = integer("num_workers", num_workers, most=1024)
        self.timeout = seconds("timeout", timeout)
        self.persistent_workers = flag("persistent_workers", persistent_workers)
        self.in_order = flag("in_order", in_order)
        self.pin_memory, self.pin_memory_device = flag("pin_memory", pin_memory or False), pin_memory_device
        self.max_restarts = integer("max_restarts", max_restarts)
        self.collate_fn, self.worker_init_fn, self.generator = collate_fn, worker_init_fn, generator
        self.multiprocessing_context = multiprocessing_context and _context(multiprocessing_context)
        self.prefetch_factor = (2 if num_workers else None) if prefetch_factor is None else prefetch_factor
        self._memory_limit = None if memory_limit is None else byte_count("memory_limit", memory_limit)
        self._rank, self._world = sampling.rank_and_world(shard)
        # Ranks must shuffle alike.
        self._seed = integer("seed", seed) if seed is not None else 0 if shard else None
        self._collator = Collator(
            self._yields_tensors, flag("pad", pad), padding_values, flag("return_shapes", return_shapes)
        )
        shuffle = shuffle is not None and flag("shuffle", shuffle)
        self._check_combination(shuffle, sampler is not None, batch_sampler is not None, bool(shard))

        self.sampler: Any = self._default_sampler(shuffle) if sampler is None else sampler
        self.batch_sampler: Any = batch_sampler
        if batch_sampler is not None:
            self.batch_size = None
        elif self.batch_size:
            self.batch_sampler = sampling.Batches(self.sampler, self.batch_size, self.drop_last)
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        self._schedule = Schedule(source, generator, self._seed)
        self._position = Position()
        self._resuming = False
        self._pool: Pool | None = None
        self._running: Callable[[], Epoch | None] | None = None
        self._stats = LoaderStats()

    def _check_combination(self, shuffle: bool, sampler: bool, batch_sampler: bool, shard: bool) -> None:
        for name in ("collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise refuse(name, getattr(self, name), "a function")
        if not (self.generator is None or isinstance(self.generator, np.random.Generator) or self._torch_generator):
            raise refuse("generator", self.generator, "a torch.Generator or a numpy.random.Generator")
        if self.num_workers:
            integer("prefetch_factor", self.prefetch_factor, 1, 1 << 20)
        else:
            _forbid(
                "num_workers=0",
                prefetch_factor=self.prefetch_factor is not None,
                persistent_workers=self.persistent_workers,
                multiprocessing_context=self.multiprocessing_context,
            )
        if self._iterable:
            _forbid("an iterable dataset", shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler, shard=shard)
        if self.num_workers > 1 and isinstance(self.dataset, getattr(_torch_data(), "IterDataPipe", ())):
            raise InvalidArgumentError(
                "each worker would yield all of an IterDataPipe. Use one worker, or an IterableDataset that "
                "shards by get_worker_info()."
            )
        if sampler:
            _forbid("sampler", shuffle=shuffle, batch_sampler=batch_sampler, shard=shard)
        if batch_sampler:
            sized = self.batch_size != 1
            _forbid("batch_sampler", batch_size=sized, shuffle=shuffle, drop_last=self.drop_last, shard=shard)
        padding = {"pad": self._collator.pad, "return_shapes": self._collator.return_shapes}
        if self.batch_size is None:
            _forbid("batch_size=None", drop_last=self.drop_last, **padding)
        if not self._collates_by_default:
            _forbid("collate_fn", **padding)
        if not self._collator.pad:
            _forbid("pad=False", padding_values=self._collator.padding_values is not None)

    @property
    def _torch_generator(self) -> bool:
        return hasattr(self.generator, "manual_seed")

    @property
    def _draws_as_torch(self) -> bool:
        return self._seed is None and (self._torch_generator or (self._yields_tensors and self.generator is None))

    @property
    def _collates_by_default(self) -> bool:
        return self.collate_fn is None or (self._yields_tensors and self.collate_fn is _torch_data().default_collate)

    def _default_sampler(self, shuffle: bool) -> Any:
        if self._iterable:
            return itertools.repeat(None)
        if shuffle and self._draws_as_torch:
            return _torch_data().RandomSampler(self.dataset, generator=self.generator)
        generator = self.generator if self._seed is None else None
        return sampling.Indices(self.dataset, shuffle, generator, self._rank, self._world)

    def __len__(self) -> int:
        if self._iterable:
            return sampling.batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[T_co]:
        self._prepare_pinning()
        if self.persistent_workers and (running := self._running and self._running()):
            running.end(CancelledError("a newer iterator has taken over this loader's persistent workers"))
        position = self._position = self._upcoming()
        self._resuming = False
        if position.base_seed is None:
            position.base_seed = self._draw_base_seed()
        tasks = self._tasks(position, position.base_seed)
        if not self.num_workers:
            epoch = Epoch(self, position, tasks, self._fetcher())
        else:
            epoch = ParallelEpoch(self, position, tasks, self._workers(position.base_seed))
        self._running, self._stats = weakref.ref(epoch), epoch.stats
        return epoch

    def _upcoming(self) -> Position:
        current = self._position
        return current if self._resuming or current.first_batch is None else self._fresh(current.epoch + 1)

    def _fresh(self, epoch: int) -> Position:
        # Like torch's, persistent workers keep the seed that they started with.
        kept = self.persistent_workers and self._seed is None
        return Position(epoch, base_seed=self._position.base_seed if kept else None)

    def _passed(self, position: Position) -> None:
        if position is self._position:
            self._position = self._fresh(position.epoch + 1)

    def _draw_base_seed(self) -> int:
        if self._seed is not None:
            return randomness.mixed(self._seed, self._position.epoch, self._schedule.rank)
        if self._draws_as_torch:
            torch = sys.modules["torch"]
            return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        return int(self.generator.integers(2**63 - 1) if self.generator else np.random.randint(2**63 - 1))

    def _tasks(self, position: Position, base_seed: int) -> Iterator[Task]:
        if self._iterable:
            position.first_batch = 0
            return (Task(number, None, None) for number in itertools.count())
        # Which worker takes a batch is up to chance, so its random numbers must not depend on that.
        seeded, rank = self._seed is not None or self.num_workers > 1, self._schedule.rank
        root = base_seed if self._seed is None else self._seed
        return (
            Task(number, indices, randomness.mixed(root, position.epoch, rank, number) if seeded else None)
            for number, indices in self._schedule.begin(position)
        )

    def _fetcher(self) -> Fetcher:
        batches = self.batch_sampler is not None
        collator = dataclasses.replace(self._collator, deferred=self.num_workers > 0)
        collate = self.collate_fn or collator.convert
        if batches and self._collates_by_default:
            collate = collator
        return Fetcher(self.dataset, self._iterable, batches, self.batch_size or 1, self.drop_last, collate)

    def _workers(self, base_seed: int) -> Pool:
        if self._pool and self._pool.is_running() and not self._pool.dead():
            return self._pool
        job = Job(self._fetcher(), self.num_workers, base_seed, self.worker_init_fn, "torch" in sys.modules)
        self._pool = None
        pool = Pool(job, _context(self.multiprocessing_context), self._memory_limit)
        self._pool = pool if self.persistent_workers else None
        return pool

    def _prepare_pinning(self) -> None:
        if self.pin_memory:
            warnings.warn("pin_memory has no effect on arrays. Use shmstage.torch.DataLoader.", stacklevel=3)

    def _finished(self, batch: Any) -> Any:
        return batch

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch comes next, here and to the sampler. Otherwise epochs count up from 0."""
        self._schedule.set_epoch(epoch := integer("epoch", epoch))
        if not (self._resuming and epoch == self._position.epoch):
            self._position, self._resuming = self._fresh(epoch), False

    def _settings(self) -> dict[str, Any]:
        if self._iterable:
            raise InvalidArgumentError("an iterable dataset has no position to save. Use a map-style one.")
        return {
            "dataset length": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "seed": self._seed,
            "world size": self._world,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded, as plain data that JSON can hold."""
        position = self._position
        if position.first_batch is None:
            position = dataclasses.replace(position, generators=self._schedule.generator_states())
        return position.to_state(self._settings())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from a saved position. What was consumed is not loaded again.

        Raises:
            InvalidArgumentError: The state is damaged, or is of a loader with other settings.
        """
        position = Position.from_state(state, self._settings())
        self._schedule.restore_generators(position.generators or [])
        self._position, self._resuming = position, True

    def stats(self) -> LoaderStats:
        """For the latest epoch: how long training waited for data, and how many workers were replaced."""
        return dataclasses.replace(self._stats)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_running": None}
