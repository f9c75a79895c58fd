"""`num_threads`: loading the samples of one batch at the same time."""

import bisect
import contextlib
import contextvars
import functools
import io
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.errors import InvalidArgumentError, add_note
from shmstage._base.generators import Generators, held_by
from shmstage._cache.dataset import CachedDataset, in_two_steps, unwrapped


class UnsuitableDataset(InvalidArgumentError):
    """Threads would change the dataset's samples. That is no sample's fault, so `max_errors` does not excuse it."""


def _is_torchs(dataset: Any, name: str) -> bool:
    return torch_internals.is_instance(dataset, name) and type(dataset).__module__.startswith("torch.")


def _located(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset inside torch's Subset and ConcatDataset that has this sample, and its index there."""
    if _is_torchs(dataset, "Subset"):
        return _located(dataset.dataset, dataset.indices[index])
    if _is_torchs(dataset, "ConcatDataset") and 0 <= index < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return _located(dataset.datasets[part], index - (part and dataset.cumulative_sizes[part - 1]))
    return dataset, index


def loads_whole_batches(dataset: Any) -> bool:
    """Whether a dataset has a `__getitems__` of its own, which threads cannot share out."""
    if _is_torchs(dataset, "Subset") or unwrapped(dataset) is not dataset:
        return loads_whole_batches(dataset.dataset)
    return hasattr(dataset, "__getitems__") and not isinstance(dataset, CachedDataset)


def _offsets(dataset: Any) -> dict[tuple[str, int], int]:
    """The offsets of the files that a dataset has open for reading, by attribute.

    A dataset that has a lock is taken to use it.
    """
    attributes = dict(getattr(dataset, "__dict__", {}))
    if isinstance(dataset, CachedDataset) or _is_torchs(dataset, "Subset"):
        return _offsets(dataset.dataset)
    if _is_torchs(dataset, "ConcatDataset"):
        return {key: offset for part in dataset.datasets for key, offset in _offsets(part).items()}
    found = {}
    for name, value in attributes.items():
        file = value.fileobj if type(value).__name__ == "TarFile" else value
        with contextlib.suppress(OSError, ValueError):  # it is closed, or has no offset
            if isinstance(file, io.IOBase) and file.readable():
                found[name, id(file)] = file.tell()
    return {} if found and any(hasattr(type(value), "acquire") for value in attributes.values()) else found


def _serve(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call
    calls.put(None)  # for the next thread


def _call(future: Any, settings: Callable[[], Any], function: Callable[[Any], Any], item: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            with settings():
                result = function(item)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


class Threads:
    """A loader's threads. They last as long as this object, so that a dataset can keep a connection in each.

    A ThreadPoolExecutor would refuse work once the main thread has ended.
    """

    def __init__(self, dataset: Any, count: int, *, seeded: bool) -> None:
        self._dataset, self._count, self._seeded = dataset, count, seeded
        self._calls: Any = None
        self._started = 0

    def _map(self, function: Callable[[Any], Any], items: range) -> list[Any]:
        """Calls a function on each item in the threads.

        Every call has ended before it returns, or raises the first one's error.
        """
        from concurrent import futures

        if self._calls is None:
            self._calls = queue.SimpleQueue()
            weakref.finalize(self, self._calls.put, None)
        while self._started < min(self._count, len(items)):
            threading.Thread(target=_serve, args=(self._calls,), name="shmstage-load", daemon=True).start()
            self._started += 1
        before, settings = _offsets(self._dataset), torch_internals.settings_of_this_thread()
        calls = [futures.Future[Any]() for _ in items]
        for call, item in zip(calls, items, strict=True):
            self._calls.put(functools.partial(contextvars.copy_context().run, _call, call, settings, function, item))
        try:
            futures.wait(calls)
        finally:
            for call in calls:  # after Ctrl-C
                call.cancel()
        if moved := [key[0] for key, offset in _offsets(self._dataset).items() if offset != before.get(key, 0)]:
            raise UnsuitableDataset(
                f"the dataset reads from one open file, its attribute {moved[0]!r}, so threads could get each other's "
                "bytes. Open the file for each sample, read it with os.pread or under a lock, or leave out num_threads."
            )
        return [call.result() for call in calls]

    def samples(self, indices: Any) -> list[Any]:
        """The samples at these indices. A frozen cache's transform runs in this thread, so that it draws in order."""
        indices = list(indices)
        places = [_located(self._dataset, index) for index in indices]
        steps = [in_two_steps(holder) for holder, _ in places]

        def run(position: int, step: Callable[[Any], Any], argument: Any) -> Any:
            try:
                return step(argument)
            except Exception as error:
                add_note(error, f"The loader was loading sample {indices[position]!r}.")
                raise

        def load(position: int) -> Any:
            (holder, index), both = places[position], steps[position]
            return run(position, both[0] if both else holder.__getitem__, index)

        before = Generators(held_by(self._dataset)).snapshot() if self._seeded else None
        loaded = self._map(load, range(len(places)))
        if before and before.has_moved():
            raise UnsuitableDataset(
                "the dataset draws from a random generator, which threads would do in any order, so seed= could not "
                "hold. Leave out seed= or num_threads, or move the draws into the transform= of a CachedDataset with "
                "freeze=True."
            )
        return [run(at, both[1], loaded[at]) if both else loaded[at] for at, both in enumerate(steps)]
