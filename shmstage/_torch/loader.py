"""DataLoader: torch's class with our iterator, methods and options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import default_collate
from torch.utils.data.dataloader import DataLoader as TorchLoader

from shmstage._base import torch_internals
from shmstage._base.arguments import integer, refuse, seconds
from shmstage._base.errors import InvalidArgumentError, warn_caller
from shmstage._loader.base import BaseLoader, T_co, check_functions, counter_for
from shmstage._loader.core import Core
from shmstage._loader.integrations import carried_options
from shmstage._loader.options import PADDING, OptionKeywords, Options, forbid, with_each_option
from shmstage._loader.order import sampling
from shmstage._loader.order.chain import SamplerChain
from shmstage._loader.plan import MOST_WORKERS, Plan, is_stream
from shmstage._torch.iterator import iterator_for, plan_of
from shmstage._torch.rebuilding import CollateWithOptions, SeededBatches, ShardSampler

if TYPE_CHECKING:
    from typing_extensions import Unpack


class WrongType(InvalidArgumentError, TypeError):
    """An argument has the wrong type. It is a TypeError, as in torch."""


class NoPrefetch(InvalidArgumentError, AssertionError):
    """`prefetch_factor` is 0. It is an AssertionError, as in torch."""


def _plain(value: Any) -> Any:
    """A NumPy scalar as a Python one, since torch refuses those for some arguments."""
    return value.item() if isinstance(value, np.generic) else value


class DataLoader(BaseLoader[T_co], TorchLoader):  # type: ignore[misc]
    """A `torch.utils.data.DataLoader` that loads through shared memory, with the methods of `shmstage.Loader`.

    With torch's arguments alone, its epochs equal torch's bit for bit. `shmstage.Loader` describes the other arguments.
    """

    @with_each_option
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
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
        **keywords: Unpack[OptionKeywords],
    ) -> None:
        rank, world = sampling.rank_and_world(shard := keywords.get("shard", False))
        options = carried_options.inherited(Options.checked(keywords), collate_fn, dataset)
        collate_fn, _ = carried_options.split(collate_fn)
        check_functions(collate_fn=collate_fn, worker_init_fn=worker_init_fn, generator=generator)
        options.require_default_collation(
            batches=batch_size is not None, custom_collate=collate_fn not in (None, default_collate)
        )
        source = sampler if batch_sampler is None else batch_sampler
        stream, seeded = is_stream(dataset, has_sampler=source is not None), SamplerChain(source).seeded
        options.require_indexed_batches(batches=batch_size is not None or batch_sampler is not None, stream=stream)
        counter = counter_for(source, dataset, options)
        if stream:
            shuffles_itself = torch_internals.is_instance(dataset, "IterDataPipe")
            forbid(
                "an iterable dataset", shuffle=shuffle and not shuffles_itself, sampler=source is not None, shard=shard
            )
        elif source is not None and not isinstance(seeded, sampling.SeededIndices):  # if it is, this is a rebuild
            forbid("sampler" if batch_sampler is None else "batch_sampler", shard=shard)
        elif source is None and options.seed is not None:
            kind = ShardSampler if world > 1 else sampling.SeededIndices
            sampler, shuffle = kind(dataset, bool(shuffle), options.seed, counter, rank, world), False
        elif source is None and shuffle and isinstance(generator, np.random.Generator):
            sampler, shuffle = sampling.Indices(dataset, True, generator), False

        try:
            super().__init__(
                dataset,
                batch_size=_plain(batch_size),
                shuffle=shuffle,
                sampler=sampler,
                batch_sampler=batch_sampler,
                num_workers=_plain(num_workers),
                collate_fn=collate_fn,
                pin_memory=pin_memory,
                drop_last=bool(drop_last) if isinstance(drop_last, int | np.bool_) else drop_last,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                multiprocessing_context=multiprocessing_context or None,
                generator=generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
                in_order=in_order,
            )
            self._check_numbers()
        except (ValueError, TypeError) as error:
            if type(error) not in (ValueError, TypeError):
                raise
            raise (InvalidArgumentError if type(error) is ValueError else WrongType)(*error.args) from error
        if stream and not torch_internals.is_iterable(self):
            torch_internals.make_iterable(self)
        if options.seed is not None and source is not None and seeded is None and self.batch_size:
            self.__dict__["batch_sampler"] = SeededBatches(
                source, self.batch_size, self.drop_last, options.seed, counter
            )
        self._shmstage = Core(counter, resumable=True)
        self._set_options(options)

    def _check_numbers(self) -> None:
        """Refuses at once the bad counts that torch finds only once it iterates."""
        seconds("timeout", self.timeout + 0)
        if integer("num_workers", self.num_workers + 0, most=MOST_WORKERS):
            if not self.prefetch_factor:
                raise NoPrefetch(*refuse("prefetch_factor", self.prefetch_factor, "1 or more").args)
            integer("prefetch_factor", self.prefetch_factor, 1, 1 << 20)

    def _plan(self) -> Plan:
        return plan_of(self)

    def _set_options(self, options: Options) -> None:
        function, _ = carried_options.split(self.collate_fn)
        wrapper = CollateWithOptions(function, options, self._shmstage.position.counter, self.dataset)
        self.__dict__["collate_fn"] = wrapper if options.given() else function

    def _set(self, name: str, value: Any) -> None:
        former = vars(self).get(name)
        super()._set(name, value)
        if (
            name == "collate_fn"
            and isinstance(former, CollateWithOptions)
            and not isinstance(value, CollateWithOptions)
        ):
            self._keep_options(former.options)

    def _keep_options(self, options: Options) -> None:
        """Puts our options back on the `collate_fn`, after the program has assigned another."""
        self.__dict__["collate_fn"] = default_collate if self.collate_fn is None else self.collate_fn
        if self.collate_fn is not default_collate and (options.pad or options.return_shapes):
            warn_caller(
                "pad and return_shapes are done by the former collate_fn. They hold only if the new one calls it.",
                UserWarning,
            )
            options = Options(**{name: value for name, value in options.given().items() if name not in PADDING})
        self._set_options(options)

    def __iter__(self) -> Iterator[T_co]:
        iterator: Iterator[T_co] = super().__iter__()  # this override is only for its type
        return iterator

    def _get_iterator(self) -> Any:
        return iterator_for(self)


DataLoader.__module__ = "shmstage.torch"
