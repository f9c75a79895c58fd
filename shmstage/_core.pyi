from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION: int
FEATURE_WHOLE_KEYS: int
FEATURE_BROADCAST: int
FEATURE_FAST_PATH: int
FEATURE_MARKS: int
FEATURE_DROPS_OLDEST: int
FEATURE_DEPTH: int
FEATURE_ARRAY: int
FEATURE_UNTIL_EMPTY: int
KNOWN_FEATURES: int
LINE: int
HEADER_BYTES: int
EXTENSION_BYTES: int
EXTENSION_FIXED_BYTES: int
EXTENT_OFFSET: int
FIRST_HEAP_BYTES: int
PEER_LIMIT: int
COMPONENT_LIMIT: int
RANK_LIMIT: int
BYTE_ATTACHED: int
BYTE_REMOVING: int
BYTE_ROLE: int
BYTE_TURN: int
BYTE_CREATING: int
BYTE_IN_RUN: int
FIRST_KEY_BYTE: int
MARK_READ: int
MARK_END_TOLD: int
CLOSED: int
TICKET_WRITER: int
TICKET_READER: int
TICKET_WATCHER: int
TICKET_RESERVATION: int
TICKET_PRODUCER: int
TICKET_LOST: int
TICKET_LEASE: int
TICKET_SUBSCRIPTION: int
TICKET_CONSUMER: int
TICKET_LAST_CONSUMER: int
WANT_ANY: int
WANT_LATEST: int
WANT_DEPTH: int
ENDED_WELL: int
BEGAN_CLOSED: int
AS_ARRAY: int
AS_TUPLE: int
AS_DICT: int
AS_GIVEN: int
AS_NESTED: int
ST_OK: int
ST_TIMEOUT: int
ST_LOCK_TIMEOUT: int
ST_END: int
ST_LOST: int
ST_CLOSED: int
ST_UNLINKED: int
ST_DETACHED: int
ST_NO_SLOT: int
ST_NO_ACCESS: int
ST_FORKED: int
ST_NO_CONSUMER: int
ST_TOO_OLD: int
ST_NO_DESCRIPTOR: int
ST_SETTLED: int
ST_INHERITED: int
ST_UNSUBSCRIBED: int
ST_OTHER_LIBC: int
ST_NO_SHAPE: int
ST_TOO_LARGE: int
ST_NO_SPACE: int
ST_NO_RANGE: int
ST_DUPLICATE: int
ST_TAKEN: int
ST_PARTIAL: int
ST_DAMAGED: int

_Patience: TypeAlias = float | Waiter | None
"""How a call waits: for so many seconds, for ever, or on an event loop, where it raises WouldBlock instead."""
_Arrays: TypeAlias = tuple[NDArray[Any], ...]
_Indices: TypeAlias = tuple[int, ...] | None
_Expected: TypeAlias = tuple[tuple[bytes, bytes | None], ...]
_L = TypeVar("_L", bound=Lease)

class Callbacks(Protocol):
    """What the core asks of Python, always off the usual path. It must not refer to its Handle."""

    def schema_for_core(self) -> tuple[int, tuple[Any, ...], dict[Any, bytes], Mapping[bytes, np.dtype[Any]]]: ...
    def convert(self, values: Any, indices: Any, many: int) -> tuple[list[Any], Any, bool]: ...
    def flatten(self, values: Any) -> Any: ...
    def join(self, arrays: _Arrays) -> Any: ...
    def seconds(self, timeout: Any) -> float: ...
    def key(self, key: Any) -> int: ...
    def copy(self, copy: Any) -> bool: ...
    def decode(self, empty: NDArray[Any], payload: bytes) -> NDArray[Any]: ...
    def pad_strings(self, batch: NDArray[Any], row: int, index: int, strings: NDArray[Any]) -> None: ...
    def compare(self, arrays: _Arrays, expected: _Expected | None) -> None: ...
    def warn_of_loss(self) -> None: ...
    def warn_of_dropped_lease(self) -> None: ...
    def warn_of_own_leases(self, elements: int) -> None: ...
    def still_waiting(self, core: Handle, ticket_kind: int, seconds: float) -> None: ...
    def error(self, core: Handle, status: int, detail: int, problem: str | None, *want: int) -> Exception: ...

class WouldBlock(Exception): ...

class Waiter:
    """An asyncio call's timeout and entry in the wait queue, which last from one attempt to the next."""

    delay_ns: int  # before the next attempt, unless it is woken
    kind: int  # of its ticket, while it waits
    rows_done: int  # of a put_many
    def withdraw(self) -> None: ...
    def is_woken(self) -> bool: ...

class Notifier:
    """One semaphore that wakes all the waiters of an event loop. It makes those waiters."""

    def listen(self, intervals: int, /) -> int:
        """Sleeps for up to so many of a waiter's intervals, and returns at most how many waiters were woken."""
    def new_waiter(self, timeout: float | None, /) -> Waiter: ...

class View:
    """Holds a record that a reader has arrays of."""

class Region:
    """The base of one array that shows a record without a copy."""

class Reservation:
    """The base of the arrays that a writer fills. Once it is over, or in a forked child, its methods do nothing."""

    def is_unwritten(self) -> bool: ...
    def publish(self, patience: _Patience, /) -> None: ...
    def abort(self) -> None: ...

class Lease:
    """The C base of a lease. Only a read makes one, and always of a subclass."""

    @property
    def element(self) -> Any: ...
    @property
    def attempt(self) -> int: ...
    def ack(self) -> None: ...
    def abort(self) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *exception: object) -> None: ...

class Subscription:
    missed: int
    def end(self) -> None: ...

class Receipt:
    def undo(self) -> None:
        """Puts back what the read removed, or warns that it cannot."""

class Participant:
    def finish(self, traceback: bytes | None, /) -> None:
        """Ends the block, as failed if there is a traceback. This works after its handle has detached too."""

class ByteLock:
    def __init__(self, fd: int, byte: int, /) -> None:
        """Locks the byte exclusively, or raises BlockingIOError. No forked child keeps the lock."""
    def release(self) -> None: ...

class Handle:
    fd: int
    unlinked: bool
    role_word: int
    ignores_lost: bool  # to its calls, a lost producer is one that has finished
    is_patient: bool  # its calls go on waiting when a producer or consumer is lost
    receipts: list[Receipt] | None  # each read that removes something adds one
    def __init__(self, fd: int, callbacks: Callbacks | None, /) -> None:
        """Attaches to a segment.

        `fd` has passed identity.verify, and stays the caller's. With no callbacks the handle only looks.
        """

    # For a ring.
    def put(self, values: Any, patience: _Patience, /) -> None: ...
    def put_many(self, values: Any, patience: _Patience, /) -> None: ...
    def reserve_filled(self, values: Any, patience: _Patience, /) -> Reservation: ...
    def get(self, copy: bool | None, patience: _Patience, /) -> Any: ...
    def peek(self, position: int, copy: bool | None, patience: _Patience, /) -> Any: ...
    def get_expected(self, expected: _Expected | None, patience: _Patience, /) -> _Arrays: ...
    def peek_expected(self, position: int, expected: _Expected, patience: _Patience, /) -> _Arrays: ...
    def get_batch(
        self, n: int, patience: _Patience, up_to: bool, max_wait: float | None, with_shapes: bool, /
    ) -> Any: ...
    def lease(self, copy: bool | None, patience: _Patience, kind: type[_L], kept: object, /) -> _L: ...
    def lease_batch(
        self,
        n: int,
        patience: _Patience,
        up_to: bool,
        max_wait: float | None,
        with_shapes: bool,
        kind: type[_L],
        kept: object,
        /,
    ) -> _L: ...

    # For a broadcast, with the inserts of a ring.
    def subscribe(self, latest: bool, depth: int, patience: _Patience, /) -> Subscription: ...
    def get_next(self, subscription: Subscription, copy: bool | None, patience: _Patience, /) -> Any: ...

    # For keys. With indices, a read gives a tuple of just those components.
    def put_key(self, key: int, values: Any, indices: Any, patience: _Patience, /) -> None: ...
    def get_key(
        self, key: int | None, indices: _Indices, copy: bool | None, patience: _Patience, /
    ) -> tuple[int, Any]: ...
    def peek_key(self, key: int, indices: _Indices, copy: bool | None, patience: _Patience, /) -> Any: ...
    def replace_key(self, key: int, values: Any, indices: Any, patience: _Patience, /) -> None: ...
    def reserve_replacing(
        self, key: int, sources: list[Any], patience: _Patience, /
    ) -> tuple[Reservation, _Arrays]: ...
    def lease_key(
        self, key: int | None, copy: bool | None, patience: _Patience, kind: type[_L], kept: object, /
    ) -> _L: ...
    def discard(self, key: int, patience: _Patience, or_next: bool, /) -> bool: ...
    def withdraw(self, key: int, patience: _Patience, /) -> bool:
        """Drops a key unless it is leased, and returns whether it has."""
    def key_state(self, key: int, patience: _Patience, /) -> tuple[bool, int] | None:
        """Whether a complete key is leased, and how often it has been."""
    def keys(self, patience: _Patience, /) -> list[int]: ...

    # For all. In a ring the key is 0.
    def reserve(self, key: int, sources: list[Any], patience: _Patience, /) -> tuple[Reservation, _Arrays]: ...
    def reserve_unguarded(self, key: int, sources: list[Any], patience: _Patience, /) -> tuple[Reservation, _Arrays]:
        """Reserves with no check that anything is written, for a caller that writes every byte and keeps no array."""
    def close(self, cancel: bool, patience: _Patience, /) -> None: ...
    def clear(self, patience: _Patience, /) -> None: ...
    def begin_producing(self, patience: _Patience, /) -> Participant: ...
    def begin_consuming(self, patience: _Patience, /) -> Participant: ...
    def is_readable(self, subscription: Subscription | None, patience: _Patience, /) -> bool: ...
    def notifier(self) -> Notifier: ...
    def shown(self, thorough: bool, /) -> tuple[int, int, bool]:
        """The size, the incomplete size, and whether it is closed. If thorough, it first looks for dead peers."""
    def snapshot(self, brief: bool, /) -> dict[str, Any]: ...
    def add_to_counter(self, which: int, amount: int, /) -> int:
        """Adds to one of 16 numbers that all peers share, from format 2, and returns it."""
    def check(self) -> str | None: ...
    def unlock_name(self) -> bool:
        """Gives up BYTE_ATTACHED, which keeps a temporary name. It returns False if the handle is closed already."""

    def join_run(self) -> None:
        """Locks BYTE_IN_RUN until it detaches, and for its forked children too."""
    def detach(self, is_private: bool, /) -> None: ...
    def mark_unlinked(self) -> None: ...

_Method = TypeVar("_Method", bound=Callable[..., Any])

def format(fd: int, identity: bytes, /) -> tuple[int, int]: ...
def note_exit(exits: bool, /) -> None:
    """Says whether this process is exiting normally, so that the end of its handles does not count as deaths."""

def direct_put(method: _Method, /) -> _Method: ...
def direct_get(method: _Method, /) -> _Method: ...
def pack_plain(value: Any, most_arrays: int, dumps: tuple[Any, ...], stand_in: Any, /) -> list[NDArray[Any]] | None: ...
def learn_tensor_type(tensor_type: type, to_dlpack: Callable[[Any], Any], /) -> None: ...
def bytes_around(array: NDArray[Any], offset: int, length: int, /) -> NDArray[Any]: ...
def tensor_array(tensor: Any, /) -> NDArray[Any] | None:
    """An array that shows a tensor's memory, or None if that does not hold its values.

    It raises TypeError if NumPy lacks the dtype.
    """

def pad_rows_into(batch: NDArray[Any], rows: tuple[NDArray[Any], ...], padding: bytes, /) -> None: ...
