"""Move tensors between processes through named shared memory."""

from shmstage import _platform  # noqa: F401

# isort: split
from shmstage._broker.info import ContainerInfo
from shmstage._broker.listing import gc, list_containers, reset, unlink
from shmstage._containers.base import attach
from shmstage._containers.fifo import FIFOQueue, PaddingFIFOQueue
from shmstage._containers.map import MapStagingArea
from shmstage._containers.objects import Queue
from shmstage._containers.staging import StagingArea
from shmstage._errors import (
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PeerLostError,
    ResourceExhaustedError,
)

__all__ = [
    "AlreadyExistsError",
    "CancelledError",
    "ContainerInfo",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FIFOQueue",
    "InvalidArgumentError",
    "MapStagingArea",
    "NotFoundError",
    "OutOfRangeError",
    "PaddingFIFOQueue",
    "PeerLostError",
    "Queue",
    "ResourceExhaustedError",
    "StagingArea",
    "attach",
    "gc",
    "list_containers",
    "reset",
    "unlink",
]
