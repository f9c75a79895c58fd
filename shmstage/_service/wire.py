"""What clients and servers send each other: an object's arrays, and then one array of ours.

A request ends with the address of its client's queue of replies, and whether that client makes one call at a time. A
reply ends with its request's key and an outcome.

A server keeps every client's queue mapped, which under `ulimit -v` a thousand large ones would not allow. So there a
client has a small queue, and the address of a second one for what does not fit.
"""

import contextlib
import os
import struct
from typing import Any

from numpy.typing import NDArray

from shmstage._base import process
from shmstage._base.errors import PeerLostError
from shmstage._broker import handle, kinds, names
from shmstage._broker.names import Address
from shmstage._containers import codec
from shmstage._containers.base import Container, wrap
from shmstage._containers.options import Request

# Outcomes. The object is the result, a Failure, or the count of attempts. IN_SECOND_QUEUE only wakes the client.
RETURNED, RAISED, LOST, IN_SECOND_QUEUE = range(4)
# Counters of the map of requests: the latest key, and the limits that were asked for after it had been made with none.
KEY_COUNTER, LATE_CAPACITY, LATE_MEMORY_LIMIT = range(3)
SMALL_RANGE = 2 << 20
DEFAULT_ATTEMPTS = 3
_NAMESPACE = "shmstage"
_ADDRESS = struct.Struct("<Ii16s")  # a user, -1 and a name; or a process, its descriptor and the queue's id
ADDRESS_BYTES = _ADDRESS.size


class _Pickler(codec.MessagePickler):
    most_arrays = codec.MessagePickler.most_arrays - 1


def pack(value: Any, ours: NDArray[Any]) -> list[Any]:
    arrays = codec.pack(value, _Pickler)
    arrays.append(ours)
    return arrays


def max_attempts(requests: handle.Handle) -> int:
    """A service's `max_attempts`. Any process may have set it, so it is kept in the container."""
    return requests.core.role_word or DEFAULT_ATTEMPTS


def lost(requests: handle.Handle, attempts: int) -> PeerLostError:
    return PeerLostError(
        f"{requests.description.label}: this request has cost {attempts} servers, which died or were interrupted while "
        "they had it. If it is not the cause, raise max_attempts."
    )


class ReplyQueue(Container, kind=kinds.REPLIES):
    """One client's replies. The client holds its role lock, which tells servers that someone still waits."""

    def __init__(self, requests: handle.Handle, address_range: int = 0) -> None:
        """Creates the queue. It has a name if servers may be unable to open this process's descriptors."""
        token, is_named = os.urandom(16), requests.address or not process.is_dumpable()
        where: dict[str, Any] = {"container": _NAMESPACE, "shared_name": _name(token)}
        file = os.fstat(requests.core.fd)
        mode = file.st_mode & 0o666 | 0o600 if requests.address else 0o600
        options: dict[str, Any] = {"temporary": True, "mode": mode, "address_range": address_range} | (
            where if is_named else {}
        )
        self._adopt(Request(kinds.REPLIES, **options).open())
        if is_named:
            with contextlib.suppress(OSError):  # we are not in that group, so its members are not why we have access
                os.fchown(self._core.fd, -1, file.st_gid)
            address = _ADDRESS.pack(os.geteuid(), -1, token)
        else:
            address = _ADDRESS.pack(
                int(os.readlink("/proc/self")), self._core.fd, bytes.fromhex(self._handle.description.id)
            )
        self.address = address

    @classmethod
    def private(cls) -> "ReplyQueue":
        """A queue with no address, for workers that are handed it."""
        queue = object.__new__(cls)
        queue._adopt(Request(kinds.REPLIES).open())
        return queue


def _name(token: bytes) -> str:
    return f"replies-{token.hex()}"


def open_replies(requests: handle.Handle, address: bytes) -> ReplyQueue | None:
    """Attaches to a client's queue of replies, or returns None if that has gone."""
    owner, fd, token = _ADDRESS.unpack_from(address)
    if fd < 0:
        folder = os.path.dirname(requests.address.path) if requests.address else names.directory()
        path = os.path.join(folder, names.file_name(owner, _NAMESPACE, _name(token)))
        found = handle.find(Address(path, owner, "its client's queue of replies"))
    else:
        found = handle.find_private(
            handle.Reference(Address(f"/proc/{owner}/fd/{fd}", 0, "replies"), token.hex(), True)
        )
    return wrap(found) if found and found.description.kind is kinds.REPLIES else None
