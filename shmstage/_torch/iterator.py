"""The iterator that a DataLoader gets from us in place of torch's. It runs the same protocol."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from shmstage._base import torch_internals
from shmstage._base.arguments import integer
from shmstage._base.errors import CancelledError, warn_caller
from shmstage._loader.base import BaseLoader, plan_class
from shmstage._loader.core import Core
from shmstage._loader.integrations import carried_options
from shmstage._loader.plan import MOST_WORKERS, Plan
from shmstage._loader.workers.receiver import Pinning
from shmstage._torch import report
from shmstage._workers.supervisor import can_start_workers


def plan_of(loader: Any) -> Plan:
    """The plan of any DataLoader: ours, torch's, or one that a framework has rebuilt from ours."""
    collate_fn, options = carried_options.split(loader.collate_fn)
    if collate_fn is (default_convert if loader.batch_sampler is None else default_collate):
        collate_fn = None
    return plan_class(stream=torch_internals.is_iterable(loader)).read(
        loader, tensors=True, options=options, collate_fn=collate_fn
    )


def _core_of(loader: Any, plan: Plan) -> Core:
    """A loader's Core. A loader of torch's gets one at its first pass, and so does a copy of such a loader."""
    attributes = vars(loader)  # not by setattr, which Lightning records and repeats on the loaders that it rebuilds
    if not isinstance(loader, BaseLoader) and attributes.get("_shmstage_owner") != id(loader):
        core = Core(carried_options.counter_of_rebuild(plan.samplers.seeded, loader.collate_fn), resumable=False)
        attributes.update(_shmstage=core, _shmstage_owner=id(loader))
    found: Core = attributes["_shmstage"]
    return found


def _prepare_pinning_thread(device_index: int | None) -> None:
    torch.set_num_threads(1)
    if device_index is not None:  # or the thread would make a context on device 0
        torch.accelerator.set_device_index(device_index)


def _find_pinning_device() -> Callable[[], None]:
    """Finds the device to pin memory for. Asking starts CUDA, so it must wait until the workers have been forked."""
    device_index = None
    with contextlib.suppress(RuntimeError):  # it has no devices to choose from
        device_index = torch.accelerator.current_device_index()
    return functools.partial(_prepare_pinning_thread, device_index)


def _pinning(loader: Any) -> Pinning | None:
    if loader.pin_memory_device:
        ignored = f"pin_memory_device={loader.pin_memory_device!r} is deprecated and ignored."
        warn_caller(f"{ignored} Memory is pinned for the current accelerator.", UserWarning)
    if not loader.pin_memory:
        return None
    if not torch.accelerator.is_available():
        warn_caller("'pin_memory' is set, but no accelerator is found, so memory is not pinned.", UserWarning)
        return None
    return Pinning(torch_internals.pin_memory, _find_pinning_device)


def iterator_for(loader: Any) -> Any:
    """A loader's iterator: ours, or torch's if its workers are not processes that multiprocessing starts."""
    if not loader.num_workers or can_start_workers(loader.multiprocessing_context):
        return DataLoaderIterator(loader)
    warn_caller(
        f"this loader's multiprocessing_context is a {type(loader.multiprocessing_context).__name__}, which is not "
        "multiprocessing's own. So torch's iterator loads it, and state_dict() does not follow that.",
        UserWarning,
    )
    return torch_internals.iterator_with_workers(loader)


class DataLoaderIterator(torch_internals.iterator_class()):  # type: ignore[misc]
    """The iterator that frameworks see.

    As in torch, persistent workers belong to one, which the loader keeps and resets for each epoch.

    The methods with an underscore are those of torch's iterator that its loader and training scripts call.
    """

    def __init__(self, loader: Any) -> None:
        if integer("num_workers", loader.num_workers, most=MOST_WORKERS):
            loader.check_worker_number_rationality()
        plan = plan_of(loader)
        self._plan = dataclasses.replace(plan, pinning=_pinning(loader))
        self._shmstage = _core_of(loader, self._plan)
        self._inner = self._shmstage.begin(loader, self._plan, None)
        self._reported_length = torch_internals.reported_length(loader)
        report.served(loader, self._inner.stats)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._inner.end(StopIteration())
        self._plan = dataclasses.replace(self._plan)  # with new samplers
        self._inner = self._shmstage.begin(loader, self._plan, self._inner.pool)
        self._reported_length = torch_internals.reported_length(loader)
        report.served(loader, self._inner.stats)

    def _shutdown_workers(self) -> None:
        self._inner.end(CancelledError("this iterator's workers have been shut down. Iterate the loader anew."))
        if self._inner.pool:
            self._inner.pool.stop()

    @property
    def _workers(self) -> list[Any]:
        pool = self._inner.pool
        return [child.process for child in pool.supervisor.children] if pool and pool.is_running() else []

    @property
    def _num_yielded(self) -> int:
        return self._inner.stats.batches

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        if torch_internals.is_profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#shmstage.__next__"):
                batch = next(self._inner)
        else:
            batch = next(self._inner)
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            self._warn_of_length()
        return batch

    def _warn_of_length(self) -> None:
        cause = " Each worker has a copy of it, which must yield only its share by get_worker_info()."
        cause = cause if self._plan.num_workers else ""
        warn_caller(
            f"Length of IterableDataset {type(self._plan.dataset).__name__} was reported to be "
            f"{self._reported_length}, but more samples have been fetched.{cause}",
            UserWarning,
        )
