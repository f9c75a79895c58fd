"""Sending a job, such as a dataset, to a worker that is not forked, through memory files.

multiprocessing would write it to a pipe, and wait for ever if the worker died before reading it all. torch would move
its tensors to /dev/shm. A job is pickled once, so a replacement gets what the first workers got.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from multiprocessing import context
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.errors import add_note
from shmstage._base.memory_file import create_memory_file
from shmstage._schema.tensors import tensor_bits


class TensorFile:
    """One copy of each storage for all workers, which map it copy-on-write as forked ones would have it."""

    def __init__(self) -> None:
        self._fd = create_memory_file("shmstage-tensors")
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._stored: dict[tuple[int, int], tuple[int, Any]] = {}  # by address and size: the offset, and the storage
        self._change_counts: dict[int, tuple[Any, int]] = {}

    def offset_of(self, storage: Any) -> int:
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._stored:
            torch = sys.modules["torch"]
            with open(self._fd, "wb", closefd=False) as file:
                offset = file.seek(-file.seek(0, os.SEEK_END) % 64, os.SEEK_END)
                file.write(tensor_bits(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)).data)
            self._stored[key] = offset, storage
        return self._stored[key][0]

    def watch(self, tensor: Any) -> None:
        self._change_counts[id(tensor)] = tensor, torch_internals.change_count(tensor)

    def is_outdated(self) -> bool:
        """Whether the program has changed a tensor in place since it was stored."""
        return any(torch_internals.change_count(tensor) != count for tensor, count in self._change_counts.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_tensors, (DupFd(self._fd),)


def _map_tensors(descriptor: Any) -> mmap.mmap:
    with open(descriptor.detach(), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _storage_at(memory: mmap.mmap, offset: int, size: int) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


class _Pickler(ForkingPickler):
    tensors: TensorFile
    kept: list[Any]

    def reducer_override(self, value: Any) -> Any:
        self.kept.append(value)
        # What the program has shared on purpose stays shared, by torch's own means.
        if torch := sys.modules.get("torch"):
            if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_shared():
                self.tensors.watch(value)
            is_storage = type(value) is torch.UntypedStorage and value.device.type == "cpu"
            if is_storage and value.nbytes() and not value.is_shared():
                return _storage_at, (self.tensors, self.tensors.offset_of(value), value.nbytes())
            if is_storage and value.nbytes() and (recipe := torch_internals.reduce_storage_with_a_name(value)):
                return recipe
        return NotImplemented


_passed: list[int] = []  # in a worker: the descriptors that came with its job


class _Passed:
    """One of those descriptors."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _passed[self._index]


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


class PickledJob:
    """A job for workers that are not forked.

    Locks, queues and pipes can be pickled only while multiprocessing starts a process, and hand that their descriptors.
    This object plays the part of that process's Popen, and passes the descriptors on to each worker.
    """

    DupFd = _Passed

    def __init__(self, contents: Any) -> None:
        self._fds, self.tensors = [create_memory_file("shmstage-job")], TensorFile()
        weakref.finalize(self, _close_all, self._fds).atexit = False
        # A semaphore or a private container goes with its object, which the program may drop.
        self._kept: list[Any] = []
        starting = context.get_spawning_popen()
        with open(self._fds[0], "wb", closefd=False) as file:
            pickler = _Pickler(file)
            pickler.tensors, pickler.kept = self.tensors, self._kept
            try:
                context.set_spawning_popen(self)  # type: ignore[arg-type]
                pickler.dump(contents)
            except Exception as error:
                add_note(
                    error,
                    "All that a worker starts with is pickled under spawn and forkserver, which is the default from "
                    "Python 3.14. Define its functions and classes at the top level of a module, and open files in "
                    'the worker. Or fork it: multiprocessing.set_start_method("fork").',
                )
                raise
            finally:
                context.set_spawning_popen(starting)

    def duplicate_for_child(self, fd: int) -> int:
        self._fds.append(os.dup(fd))
        return len(self._fds) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Unopened, (list(map(DupFd, self._fds)),)


class Unopened:
    """A pickled job that has arrived. The worker opens it once it can report a failure."""

    def __init__(self, descriptors: list[Any]) -> None:
        self._descriptors = descriptors

    def __call__(self) -> Any:
        _passed[:] = [descriptor.detach() for descriptor in self._descriptors]
        with open(_passed[0], "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pickled:
            return pickle.loads(pickled)  # not from the file, whose offset all workers share
