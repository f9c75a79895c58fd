"""Loader: its arguments and public methods."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from shmstage._arguments import flag, integer, refuse, seconds
from shmstage._errors import InvalidArgumentError
from shmstage._loader import sampling
from shmstage._loader.driver import Driver
from shmstage._loader.options import Options, forbid
from shmstage._loader.pool import Pool
from shmstage._loader.settings import MOST_WORKERS, Settings, is_stream, uses_torch_generator
from shmstage._loader.stats import LoaderStats

T_co = TypeVar("T_co", covariant=True)

_FIXED_AS_IN_TORCH = frozenset(("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"))
_ONLY_ARGUMENTS = frozenset(
    ("seed", "memory_limit", "pad", "padding_values", "return_shapes", "shard", "max_errors", "worker_timeout")
)


def _context(given: Any) -> Any:
    import multiprocessing

    if given is None or isinstance(given, multiprocessing.context.BaseContext):
        return given
    if given not in multiprocessing.get_all_start_methods():
        raise refuse("multiprocessing_context", given, '"fork", "spawn", "forkserver" or a context')
    return multiprocessing.get_context(given)


def check_shared_arguments(*, collate_fn: Any, worker_init_fn: Any, generator: Any) -> None:
    for name, function in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
        if function is not None and not callable(function):
            raise refuse(name, function, "a function")
    if not (generator is None or isinstance(generator, np.random.Generator) or hasattr(generator, "manual_seed")):
        raise refuse("generator", generator, "a torch.Generator or a numpy.random.Generator")


class Loader(Generic[T_co]):
    """Batches of NumPy arrays, with the arguments and behaviour of torch's DataLoader, and some more.

    Each iteration is an epoch. Its workers and shared memory end with it, or if they are persistent, with the loader.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or an iterable.
        batch_size: Samples in a batch. None yields them one by one.
        shuffle: Each epoch has a new order.
        sampler: Gives the indices, in place of `shuffle`.
        batch_sampler: Gives the indices of each batch, in place of the last three and `drop_last`.
        num_workers: Processes that load. With 0 the caller does.
        collate_fn: Makes a batch of a list of samples. The default stacks them, field by field.
        pin_memory: Has an effect only on the tensors of `shmstage.torch.DataLoader`.
        drop_last: Leave out a last batch that is smaller.
        timeout: The most seconds to wait for a batch; 0 is no limit.
        worker_init_fn: Is called in each worker with its number.
        multiprocessing_context: "fork", "spawn", "forkserver" or a context.
        generator: Of NumPy or torch, from which the order and the workers' seeds are drawn.
        prefetch_factor: Batches that each worker loads ahead. The default is 2.
        persistent_workers: Keep the workers between epochs.
        pin_memory_device: As in torch.
        in_order: If false, each batch is yielded as soon as it is ready.
        seed: Makes each map-style epoch the same for any number of workers, random augmentations included.
        memory_limit: The most bytes of finished batches that wait to be read.
        pad: Pad ragged arrays and lists of numbers to the largest in the batch.
        padding_values: One fill value, or a dict or sequence in the structure of a sample. The default is 0.
        return_shapes: Yield (batch, shapes): per field, the unpadded shapes as int64 [n, rank].
        max_restarts: How many dead workers are replaced in one epoch.
        shard: Load only this rank's share: True under torchrun, or (rank, world_size).
        max_errors: How many samples may raise in one epoch. Each is left out of its batch, with a warning. So is one
            that kills or hangs its worker twice.
        worker_timeout: A worker that spends more seconds than this on loading one batch is replaced.

    Raises:
        InvalidArgumentError: An argument is wrong, or excludes another.
        PeerLostError: In an epoch, more than `max_restarts` workers have died. What the dataset raises is passed on.
        DeadlineExceededError: In an epoch, no batch has come within `timeout`.
    """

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
        max_errors: int = 0,
        worker_timeout: float | None = None,
    ) -> None:
        stream = is_stream(dataset, has_sampler=sampler is not None or batch_sampler is not None)
        self.dataset, self.collate_fn, self.worker_init_fn, self.generator = (
            dataset,
            collate_fn,
            worker_init_fn,
            generator,
        )
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        self.drop_last = flag("drop_last", drop_last)
        self.num_workers = integer("num_workers", num_workers, most=MOST_WORKERS)
        self.timeout = seconds("timeout", timeout)
        self.persistent_workers = flag("persistent_workers", persistent_workers)
        self.in_order = flag("in_order", in_order)
        self.pin_memory, self.pin_memory_device = flag("pin_memory", pin_memory or False), pin_memory_device
        self.multiprocessing_context = multiprocessing_context or None
        self.prefetch_factor = (2 if num_workers else None) if prefetch_factor is None else prefetch_factor
        rank, world = sampling.rank_and_world(shard)
        self._options = Options.checked(
            seed=0 if shard and seed is None else seed,  # ranks must shuffle alike
            memory_limit=memory_limit,
            pad=pad,
            padding_values=padding_values,
            return_shapes=return_shapes,
            max_restarts=max_restarts,
            max_errors=max_errors,
            worker_timeout=worker_timeout,
        )
        shuffle = shuffle is not None and flag("shuffle", shuffle)
        check_shared_arguments(collate_fn=collate_fn, worker_init_fn=worker_init_fn, generator=generator)
        self._check_combination(stream, shuffle, sampler is not None, batch_sampler is not None, bool(shard))

        seeded = sampling.seeded_in(sampler if batch_sampler is None else batch_sampler)
        counter = sampling.EpochCounter() if seeded is None else seeded.counter
        if stream:
            sampler = itertools.repeat(None)
        elif sampler is None and self._options.seed is not None:
            sampler = sampling.SeededIndices(dataset, shuffle, self._options.seed, counter, rank, world)
        elif sampler is None and shuffle and uses_torch_generator(generator, tensors=False):
            sampler = sys.modules["torch"].utils.data.RandomSampler(dataset, generator=generator)
        self.sampler: Any = sampling.Indices(dataset, shuffle, generator) if sampler is None else sampler
        self.batch_sampler: Any = batch_sampler
        if batch_sampler is not None:
            self.batch_size = None
        elif self.batch_size:
            self.batch_sampler = sampling.Batches(self.sampler, self.batch_size, self.drop_last)
        self._stream = stream
        self._pool: Pool | None = None
        self._shmstage = Driver(counter, resumable=True)

    def _check_combination(self, stream: bool, shuffle: bool, sampler: bool, batch_sampler: bool, shard: bool) -> None:
        if self.num_workers:
            integer("prefetch_factor", self.prefetch_factor, 1, 1 << 20)
        else:
            forbid(
                "num_workers=0",
                prefetch_factor=self.prefetch_factor is not None,
                persistent_workers=self.persistent_workers,
                multiprocessing_context=self.multiprocessing_context,
            )
        if stream:
            forbid("an iterable dataset", shuffle=shuffle, sampler=sampler, batch_sampler=batch_sampler, shard=shard)
        if sampler:
            forbid("sampler", shuffle=shuffle, batch_sampler=batch_sampler, shard=shard)
        if batch_sampler:
            sized = self.batch_size != 1
            forbid("batch_sampler", batch_size=sized, shuffle=shuffle, drop_last=self.drop_last, shard=shard)
        if self.batch_size is None:
            forbid("batch_size=None", drop_last=self.drop_last)
        self._options.require_samples_to_leave_out(batches=self.batch_size is not None or batch_sampler, stream=stream)
        self._options.require_default_collation(
            batches=self.batch_size is not None, custom_collate=self.collate_fn is not None
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if "_shmstage" in vars(self) and (name in _FIXED_AS_IN_TORCH or self._is_only_an_argument(name)):
            if self._is_repeated_by_subclass(name, value):
                return
            raise self._cannot_be_set(name)
        super().__setattr__(name, _context(value) if name == "multiprocessing_context" else value)

    def _is_only_an_argument(self, name: str) -> bool:
        """A subclass may well have attributes of its own with these names."""
        return name in _ONLY_ARGUMENTS and type(self).__module__.startswith("shmstage.")

    def _is_repeated_by_subclass(self, name: str, value: Any) -> bool:
        """Such as `self.dataset = dataset` after `super().__init__(dataset)`, which changes nothing."""
        if name not in _FIXED_AS_IN_TORCH or type(self).__module__.startswith("shmstage."):
            return False
        return value is (current := getattr(self, name)) or (type(value) is int and value == current)

    def _cannot_be_set(self, name: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{name} attribute should not be set after {type(self).__name__} is initialized. Make a new loader."
        )

    @property
    def max_restarts(self) -> int:
        """How many dead workers are replaced in one epoch."""
        return self._settings().options.max_restarts

    @max_restarts.setter
    def max_restarts(self, count: int) -> None:
        self._set_options(dataclasses.replace(self._settings().options, max_restarts=integer("max_restarts", count)))

    def _set_options(self, options: Options) -> None:
        self._options = options

    def _settings(self) -> Settings:
        return Settings.read(
            self, stream=self._stream, tensors=False, options=self._options, collate_fn=self.collate_fn
        )

    def __len__(self) -> int:
        return self._settings().length()

    def __iter__(self) -> Iterator[T_co]:
        if self.pin_memory or self.pin_memory_device:
            warnings.warn("pin_memory has no effect on arrays. Use shmstage.torch.DataLoader.", stacklevel=2)
        epoch = self._shmstage.begin(self, self._settings(), self._pool)
        self._pool = epoch.pool if self.persistent_workers else None
        return epoch

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch comes next: here, to the sampler, and to the dataset in every worker.

        Otherwise the loader counts up from 0, and tells neither.
        """
        self._shmstage.set_epoch(self._settings(), integer("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded.

        It is plain data that JSON can hold, as long as an iterable dataset's own state is.
        """
        return self._shmstage.state_dict(self, self._settings())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        What was consumed is not loaded again, except by an iterable dataset that has no state of its own.

        Raises:
            InvalidArgumentError: The state is damaged, or is of a loader with other settings.
        """
        self._shmstage.load_state_dict(self._settings(), state)

    def stats(self) -> LoaderStats:
        """For the latest epoch: where its time went, its slowest batches, and what went wrong."""
        return dataclasses.replace(self._shmstage.stats)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers."""
        return vars(self) | {name: None for name in ("_pool", "_iterator") if name in vars(self)}
