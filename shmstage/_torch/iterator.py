"""The iterator that a DataLoader gets from us in place of torch's. It runs the same protocol."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from shmstage import _torch_internals as torch_internals
from shmstage._arguments import integer
from shmstage._errors import CancelledError
from shmstage._loader import sampling
from shmstage._loader.driver import Driver
from shmstage._loader.epoch import Epoch
from shmstage._loader.options import Options
from shmstage._loader.receiver import Pinning
from shmstage._loader.settings import MOST_WORKERS, Settings
from shmstage._torch.carriers import Carrier

_NO_OPTIONS = Options()


def settings_of(loader: Any) -> Settings:
    """Of any DataLoader: ours, torch's, or one that a framework has rebuilt from ours."""
    collate_fn, options = loader.collate_fn, _NO_OPTIONS
    if isinstance(collate_fn, Carrier):
        options, collate_fn = collate_fn.options, collate_fn.function
    if collate_fn is (default_convert if loader.batch_sampler is None else default_collate):
        collate_fn = None
    stream = torch_internals.is_iterable(loader)
    return Settings.read(loader, stream=stream, tensors=True, options=options, collate_fn=collate_fn)


def _driver_of(loader: Any, settings: Settings) -> Driver:
    # Not by setattr, which Lightning records and repeats on the loaders that it rebuilds.
    attributes = vars(loader)
    if "_shmstage" not in attributes:
        seeded = sampling.seeded_in(settings.source)
        owner = loader.collate_fn if seeded is None else seeded
        counter = owner.counter if isinstance(owner, sampling.Seeded | Carrier) else sampling.EpochCounter()
        attributes["_shmstage"] = Driver(counter, resumable=False)
    driver: Driver = attributes["_shmstage"]
    return driver


def _prepare_pinning_thread(device_index: int | None) -> None:
    torch.set_num_threads(1)
    if device_index is not None:  # or the thread would make a context on device 0
        torch.accelerator.set_device_index(device_index)


def _pinning(loader: Any) -> Pinning | None:
    if loader.pin_memory_device:
        warnings.warn(
            f"pin_memory_device={loader.pin_memory_device!r} is deprecated and ignored. Memory is pinned for the "
            "current accelerator.",
            stacklevel=5,
        )
    if not loader.pin_memory:
        return None
    if not torch.accelerator.is_available():
        warnings.warn("'pin_memory' is set, but no accelerator is found, so memory is not pinned.", stacklevel=5)
        return None
    device_index = None
    with contextlib.suppress(RuntimeError):  # it has no devices to choose from
        device_index = torch.accelerator.current_device_index() if loader.num_workers else None
    return Pinning(torch_internals.pin_memory, functools.partial(_prepare_pinning_thread, device_index))


class DataLoaderIterator(torch_internals.iterator_class()):  # type: ignore[misc]
    """As in torch, persistent workers belong to one iterator, which the loader keeps and resets for each epoch.

    The methods with an underscore are those of torch's iterator that its loader and training scripts call.
    """

    def __init__(self, loader: Any) -> None:
        if integer("num_workers", loader.num_workers, most=MOST_WORKERS):
            loader.check_worker_number_rationality()
        self._settings = dataclasses.replace(settings_of(loader), pinning=_pinning(loader))
        self._driver = _driver_of(loader, self._settings)
        self._epoch: Epoch = self._driver.begin(loader, self._settings, None)
        self._reported_length = torch_internals.reported_length(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._epoch.end(StopIteration())
        self._epoch = self._driver.begin(loader, self._settings, self._epoch.pool)
        self._reported_length = torch_internals.reported_length(loader)

    def _shutdown_workers(self) -> None:
        self._epoch.end(CancelledError("this iterator's workers have been shut down. Iterate the loader anew."))
        if self._epoch.pool:
            self._epoch.pool.stop()

    @property
    def _workers(self) -> list[Any]:
        pool = self._epoch.pool
        return [child.process for child in pool.children] if pool and pool.is_running() else []

    @property
    def _num_yielded(self) -> int:
        return self._epoch.stats.batches

    def __len__(self) -> int:
        return len(self._epoch)

    def __next__(self) -> Any:
        if torch_internals.is_profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#shmstage.__next__"):
                batch = next(self._epoch)
        else:
            batch = next(self._epoch)
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            self._warn_of_length()
        return batch

    def _warn_of_length(self) -> None:
        cause = " Each worker has a copy of it, which must yield only its share by get_worker_info()."
        cause = cause if self._settings.num_workers else ""
        warnings.warn(
            f"Length of IterableDataset {type(self._settings.dataset).__name__} was reported to be "
            f"{self._reported_length}, but more samples have been fetched.{cause}",
            stacklevel=3,
        )
