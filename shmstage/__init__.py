"""Move tensors between processes through named shared memory.

To load training data faster: Loader, shmstage.torch.DataLoader, CachedDataset, memoize, SharedList and LengthBatches.
To pass data between programs: StagingArea, FIFOQueue, PaddingFIFOQueue, MapStagingArea, Broadcast, Queue, SharedArray.
To work in parallel: ProcessPoolExecutor, Pool, shmstage.joblib, Service and JoinableQueue.
For TensorFlow's staging and infeed ops: shmstage.ops and DeviceEmulator.
"""

import typing as _typing

from shmstage._base import platform  # noqa: F401

# isort: split
from shmstage import aio, ops
from shmstage._base.errors import (
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    DuplicateKeyError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PeerLostError,
    ResourceExhaustedError,
)
from shmstage._broker.info import ContainerInfo, PeerInfo
from shmstage._broker.listing import gc, list_containers, reset, unlink
from shmstage._containers.base import Container, attach
from shmstage._containers.broadcast import Broadcast, Subscription
from shmstage._containers.fifo import FIFOQueue, PaddingFIFOQueue
from shmstage._containers.joinable import JoinableQueue
from shmstage._containers.lease import Lease
from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._containers.reservation import Reservation
from shmstage._containers.shared_array import SharedArray
from shmstage._containers.staging import StagingArea
from shmstage._containers.waiting import wait
from shmstage._device.device import current_ordinal
from shmstage._device.emulator import DeviceEmulator
from shmstage._device.meter import DeviceStats
from shmstage._service.service import Service

__version__ = "0.4.0"
__all__ = [
    "AlreadyExistsError",
    "Broadcast",
    "CachedDataset",
    "CancelledError",
    "Container",
    "ContainerInfo",
    "DataLossError",
    "DeadlineExceededError",
    "DeviceEmulator",
    "DeviceStats",
    "DuplicateKeyError",
    "Error",
    "FIFOQueue",
    "InvalidArgumentError",
    "JoinableQueue",
    "Lease",
    "LengthBatches",
    "Loader",
    "LoaderStats",
    "MapStagingArea",
    "NotFoundError",
    "OutOfRangeError",
    "PaddingFIFOQueue",
    "PeerInfo",
    "PeerLostError",
    "Pool",
    "ProcessPoolExecutor",
    "Queue",
    "Reservation",
    "ResourceExhaustedError",
    "Service",
    "SharedArray",
    "SharedList",
    "StagingArea",
    "Subscription",
    "aio",
    "attach",
    "current_ordinal",
    "gc",
    "get_worker_info",
    "list_containers",
    "memoize",
    "ops",
    "reset",
    "unlink",
    "wait",
]


if _typing.TYPE_CHECKING:  # a checker that saw __getattr__ would take any misspelt name
    from shmstage import joblib as joblib
    from shmstage import metrics as metrics
    from shmstage import ray as ray
    from shmstage import torch as torch
    from shmstage._cache.dataset import CachedDataset
    from shmstage._cache.memoize import memoize
    from shmstage._containers.shared_list import SharedList
    from shmstage._loader.loader import Loader
    from shmstage._loader.order.length_batches import LengthBatches
    from shmstage._loader.stats import LoaderStats
    from shmstage._loader.workers.worker import get_worker_info
    from shmstage._pool.executor import ProcessPoolExecutor
    from shmstage._pool.multiprocessing_pool import Pool
else:
    _LAZY_MODULES = ("joblib", "metrics", "ray", "torch")
    _LAZY_NAMES = {
        "CachedDataset": "_cache.dataset",
        "LengthBatches": "_loader.order.length_batches",
        "Loader": "_loader.loader",
        "LoaderStats": "_loader.stats",
        "Pool": "_pool.multiprocessing_pool",
        "ProcessPoolExecutor": "_pool.executor",
        "SharedList": "_containers.shared_list",
        "get_worker_info": "_loader.workers.worker",
        "memoize": "_cache.memoize",
    }

    def __getattr__(name: str) -> object:
        """Imports the large and the optional parts on first use, so that other programs start sooner."""
        import importlib

        if name in _LAZY_MODULES:
            return importlib.import_module(f"shmstage.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'shmstage' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"shmstage.{_LAZY_NAMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
