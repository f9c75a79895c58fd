"""Loader: the loader that yields NumPy arrays, and needs no torch."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from shmstage._base.arguments import flag, integer, refuse, seconds
from shmstage._base.errors import warn_caller
from shmstage._loader.base import FIXED_AS_IN_TORCH, BaseLoader, T_co, check_functions, counter_for, plan_class
from shmstage._loader.core import Core
from shmstage._loader.options import OptionKeywords, Options, forbid, with_each_option
from shmstage._loader.order import sampling
from shmstage._loader.plan import MOST_WORKERS, Plan, is_stream, uses_torch_generator
from shmstage._loader.workers.pool import Pool
from shmstage._workers.supervisor import can_start_workers

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _context(given: Any) -> Any:
    import multiprocessing

    if given is None or (isinstance(given, multiprocessing.context.BaseContext) and can_start_workers(given)):
        return given
    if given not in multiprocessing.get_all_start_methods():
        raise refuse(
            "multiprocessing_context", given, '"fork", "spawn", "forkserver" or one of multiprocessing\'s contexts'
        )
    return multiprocessing.get_context(given)


class Loader(BaseLoader[T_co]):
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
        pad_to_multiple_of: Pad, and round up each dimension in which samples differ to a multiple of this.
        padding_values: One fill value, or a dict or sequence in the structure of a sample. The default is 0.
        return_shapes: Yield (batch, shapes): per field, the unpadded shapes as int64 [n, rank].
        max_restarts: How many dead workers are replaced in one epoch.
        shard: Load only this rank's share: True under torchrun, or (rank, world_size).
        max_errors: How many samples may raise in one epoch. Each is left out of its batch, with a warning. So is one
            that kills or hangs its worker twice. A batch with none left is skipped, unless there are several ranks.
        worker_timeout: A worker that spends more seconds than this on loading one batch is replaced.
        num_threads: Threads in each worker, or in the caller, that load a batch's samples at once from slow storage.
        fast_images: Run some steps of Pillow and torchvision through faster code, which gives the same bytes.

    Raises:
        InvalidArgumentError: An argument is wrong, or excludes another.
        PeerLostError: In an epoch, more than `max_restarts` workers have died. What the dataset raises is passed on.
        DeadlineExceededError: In an epoch, no batch has come within `timeout`.
    """

    @with_each_option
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
        **options: Unpack[OptionKeywords],
    ) -> None:
        stream = is_stream(dataset, has_sampler=sampler is not None or batch_sampler is not None)
        self.dataset, self.generator = dataset, generator
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        self.drop_last = flag("drop_last", drop_last)
        self.num_workers = integer("num_workers", num_workers, most=MOST_WORKERS)
        self.timeout = seconds("timeout", timeout)
        self.persistent_workers = flag("persistent_workers", persistent_workers)
        self.in_order = flag("in_order", in_order)
        self.pin_memory, self.pin_memory_device = flag("pin_memory", pin_memory or False), pin_memory_device
        self.multiprocessing_context = multiprocessing_context or None
        self.prefetch_factor = (2 if num_workers else None) if prefetch_factor is None else prefetch_factor
        rank, world = sampling.rank_and_world(shard := options.get("shard", False))
        self._options = Options.checked(options)
        shuffle = shuffle is not None and flag("shuffle", shuffle)
        check_functions(collate_fn=collate_fn, worker_init_fn=worker_init_fn, generator=generator)
        self._check_combination(stream, shuffle, sampler is not None, batch_sampler is not None, bool(shard))

        counter = counter_for(sampler if batch_sampler is None else batch_sampler, dataset, self._options)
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
        self._plan_class = plan_class(stream=stream)
        self._pool: Pool | None = None
        self._shmstage = Core(counter, resumable=True)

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
        self._options.require_indexed_batches(batches=self.batch_size is not None or batch_sampler, stream=stream)
        self._options.require_default_collation(
            batches=self.batch_size is not None, custom_collate=self.collate_fn is not None
        )

    def _set(self, name: str, value: Any) -> None:
        if name in FIXED_AS_IN_TORCH and "_shmstage" in vars(self):
            raise self._cannot_be_set(name)
        super()._set(name, _context(value) if name == "multiprocessing_context" else value)

    def _set_options(self, options: Options) -> None:
        self._options = options

    def _plan(self) -> Plan:
        return self._plan_class.read(self, tensors=False, options=self._options, collate_fn=self.collate_fn)

    def __len__(self) -> int:
        return self._plan().length()

    def __iter__(self) -> Iterator[T_co]:
        if self.pin_memory or self.pin_memory_device:
            warn_caller("pin_memory has no effect on arrays. Use shmstage.torch.DataLoader.", UserWarning)
        iterator = self._shmstage.begin(self, self._plan(), self._pool)
        self._pool = iterator.pool if self.persistent_workers else None
        return iterator
