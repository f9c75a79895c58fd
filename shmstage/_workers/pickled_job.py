"""Sending a job, such as a dataset, to a worker that is not forked, through memory files.

multiprocessing would write it to a pipe, and wait for ever if the worker died before reading it all. torch would move
its tensors to /dev/shm.
"""

from __future__ import annotations

import mmap
import os
import pickle
import sys
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any

from shmstage._base import torch_internals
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

    def reducer_override(self, value: Any) -> Any:
        # What the program has shared on purpose stays shared, by torch's own means.
        if torch := sys.modules.get("torch"):
            if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_shared():
                self.tensors.watch(value)
            is_storage = type(value) is torch.UntypedStorage and value.device.type == "cpu"
            if is_storage and value.nbytes() and not value.is_shared():
                return _storage_at, (self.tensors, self.tensors.offset_of(value), value.nbytes())
        return NotImplemented


class PickledJob:
    """A job for a worker that is not forked.

    It is pickled while multiprocessing starts the worker, when locks and queues allow that.
    """

    def __init__(self, contents: Any, file: IO[bytes], tensors: TensorFile) -> None:
        self._contents, self._file, self._tensors = contents, file, tensors

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = _Pickler(self._file)
        pickler.tensors = self._tensors
        pickler.dump(self._contents)
        self._file.flush()
        self._file.seek(0)
        return Unopened, (DupFd(self._file.fileno()),)


class Unopened:
    """A pickled job that has arrived. The worker opens it once it can report a failure."""

    def __init__(self, descriptor: Any) -> None:
        self._descriptor = descriptor

    def __call__(self) -> Any:
        with open(self._descriptor.detach(), "rb") as file:
            return pickle.load(file)
