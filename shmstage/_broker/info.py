"""What can be seen of a container without taking its lock."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from operator import itemgetter
from typing import Any, NamedTuple

from shmstage import _core
from shmstage._base.arguments import show_bytes
from shmstage._broker import array_file, kinds
from shmstage._broker.description import Description
from shmstage._schema.schema import Schema

TRACEBACK_LIMIT = 1 << 20


class Want(NamedTuple):
    """What a call waits for."""

    kind: int  # of its ticket
    elements: int
    next_bytes: int
    key_or_position: int


class Peer(NamedTuple):
    """A slot of a segment. Like the next two classes, it has the fields that layout.h explains."""

    owner: int
    pid: int
    pid_namespace: int
    detached: int
    views: int


class Ticket(NamedTuple):
    kind: int
    flags: int
    owner: int
    elements: int
    next_bytes: int
    key_or_position: int
    pid: int
    since_ns: int
    waited_ns: int
    traceback_offset: int
    traceback_length: int

    @property
    def want(self) -> Want:
        return Want(self.kind, self.elements, self.next_bytes, self.key_or_position)


def traceback_of(lost: Ticket, core: _core.Handle) -> bytes:
    """A lost peer's traceback. It is read through the descriptor, because its block may be freed meanwhile."""
    with contextlib.suppress(OSError, OverflowError):
        text = os.pread(core.fd, min(lost.traceback_length, TRACEBACK_LIMIT), lost.traceback_offset)
        if core.fd >= 0:  # or else another thread has detached, and the number may have been another file's
            return text
    return b""


class Snapshot(NamedTuple):
    size: int
    incomplete: int
    nbytes: int
    total_in: int
    total_out: int
    bytes_in: int
    bytes_out: int
    closed: int
    closed_by: int
    closed_at_ns: int
    producers_done: int
    producers_replaced: int
    writers_blocked_ns: int
    readers_blocked_ns: int
    committed_bytes: int
    used_bytes: int
    range: int
    lock_holder: int
    fast_path_puts: int
    fast_path_gets: int
    leased: int
    returned: int
    keeps_returning: int  # elements have come back from leases, and none has left for good since
    dropped: int
    history: int
    discards: int
    subscriptions_met: int
    marks: int
    views: int
    peers_died: int
    unread_ns: int  # since it was last read from, or empty
    unmoved_ns: int  # since it was last read from or written to
    unlisted_peers: int  # which a brief one leaves out
    peers: list[Peer]  # that are alive
    tickets: list[Ticket]  # leases, and those of the kinds that have a list
    traceback: bytes  # of the first lost producer among them

    @classmethod
    def of(cls, core: _core.Handle, *, brief: bool = False) -> Snapshot:
        """Looks at a segment without its lock.

        Tickets of the dead are left out, except that their producers and last consumer count as lost.

        A brief one costs the same however much the container has. It has only the first few peers and tickets.
        """
        fields = core.snapshot(brief)
        peers = fields["peers"] = [Peer._make(_PEER_FIELDS(peer)) for peer in fields["peers"]]
        alive = {peer.owner for peer in peers}
        tickets = fields["tickets"] = []
        listed = list(map(Ticket._make, map(_TICKET_FIELDS, fields.pop("listed"))))
        for ticket in listed:
            if ticket.owner in alive or ticket.kind in (_core.TICKET_LOST, _core.TICKET_LAST_CONSUMER):
                tickets.append(ticket)
            elif ticket.kind == _core.TICKET_PRODUCER and not brief and not ticket.flags & _core.BEGAN_CLOSED:
                tickets.append(ticket._replace(kind=_core.TICKET_LOST))
        consumers = [] if brief else [ticket for ticket in listed if ticket.kind == _core.TICKET_CONSUMER]
        if consumers and not any(ticket.owner in alive for ticket in consumers):
            tickets.append(consumers[-1]._replace(kind=_core.TICKET_LAST_CONSUMER, flags=0))
        fields["traceback"] = b""
        if lost := next((ticket for ticket in tickets if ticket.kind == _core.TICKET_LOST), None):
            fields["traceback"] = traceback_of(lost, core)
        return cls._make(_SNAPSHOT_FIELDS(fields))

    def of_kind(self, *kinds: int) -> list[Ticket]:
        return [ticket for ticket in self.tickets if ticket.kind in kinds]

    def producers_ended(self) -> int:
        """How many producing() blocks have ended, well or not."""
        return self.producers_done + self.producers_replaced + len(self.of_kind(_core.TICKET_LOST))

    def producer_blocked_seconds(self) -> float:
        """The time that calls have waited for room, including those that still do."""
        return (self.writers_blocked_ns + sum(call.waited_ns for call in self.of_kind(_core.TICKET_WRITER))) / 1e9

    def consumer_blocked_seconds(self) -> float:
        """The time that calls have waited for elements, including those that still do."""
        waiting = self.of_kind(_core.TICKET_READER, _core.TICKET_WATCHER)
        return (self.readers_blocked_ns + sum(call.waited_ns for call in waiting)) / 1e9

    def unread(self, kind: kinds.Kind) -> int:
        """Elements that a later reader could get. A Broadcast keeps none for a later subscription."""
        return 0 if kind.is_broadcast else self.size + self.leased

    def awaits_first_reader(self, kind: kinds.Kind) -> bool:
        """Whether the container was closed well, and nobody has read from it.

        A lease counts once it is acknowledged.
        """
        if kind is kinds.SERVICE:  # whose clients have gone too
            return False
        was_read = self.marks & _core.MARK_READ or (not kind.is_broadcast and self.total_out > self.leased)
        return self.closed == _core.CLOSED and not was_read and not self.of_kind(_core.TICKET_LOST)


# Each turns a dict from the core into the fields of its class. Keywords would do, but slow every timeout down.
_PEER_FIELDS, _TICKET_FIELDS, _SNAPSHOT_FIELDS = (itemgetter(*named._fields) for named in (Peer, Ticket, Snapshot))


@dataclasses.dataclass(frozen=True)
class WaitInfo:
    """One call that is waiting.

    Attributes:
        side: "producer" or "consumer".
        waits_for: In words.
        seconds: How long it has waited.
        key: That of a map, if it waits to read one.
    """

    side: str
    waits_for: str
    seconds: float
    key: int | None = None


@dataclasses.dataclass(frozen=True)
class LostPeer:
    """A `producing()` block, or the last `consuming()` block, that has ended badly and has not been replaced.

    Attributes:
        side: "producer" or "consumer".
        pid: Of its process.
        traceback: What it raised, or None if its process died.
    """

    side: str
    pid: int
    traceback: str | None


@dataclasses.dataclass(frozen=True)
class PeerInfo:
    """One handle that is attached to a container.

    Attributes:
        pid: Of its process.
        same_pid_namespace: If false, that pid means nothing here.
        producing: It is inside a `producing()` block.
        reservations: How many it has open, counting large puts that are being copied.
        holds_lock: It had the container's lock at that instant. If it keeps it, the process is stopped.
        waits: Its calls that are waiting.
        consuming: It is inside a `consuming()` block.
        leased: Elements in its open leases.
        subscriptions: How many it has.
        unread: Elements that the slowest of its ordinary subscriptions is yet to read.
        views: Elements whose memory it keeps in use, because it has arrays that point into them.
        oldest_lease_seconds: The age of its oldest open lease, or 0.
    """

    pid: int
    same_pid_namespace: bool
    producing: bool
    reservations: int
    holds_lock: bool
    waits: tuple[WaitInfo, ...]
    consuming: bool = False
    leased: int = 0
    subscriptions: int = 0
    unread: int = 0
    views: int = 0
    oldest_lease_seconds: float = dataclasses.field(default=0.0, compare=False)


@dataclasses.dataclass(frozen=True)
class ContainerInfo:
    """One look at a container. A limit that is not set is None.

    Attributes:
        container: Its namespace.
        shared_name: Its name, which is empty if it is private.
        kind: The name of its class.
        dtypes: As declared, in the structure of an element.
        shapes: Likewise, with -1 for a free dimension.
        size: Elements that can be read.
        incomplete_size: Keys of a map that still lack components.
        nbytes: Of all that is staged and reserved. This is what `memory_limit` bounds.
        capacity: The most elements.
        memory_limit: The most bytes.
        closed: It takes no more inserts.
        temporary: As it was created. With None, it goes with its last process once it is finished.
        ordered: It is a map that was created with `ordered=True`.
        committed_bytes: The memory that it really takes.
        total_in: Elements that have ever been put.
        total_out: Elements that have ever been read and removed, less those that leases have given back.
        bytes_in: Of `total_in`.
        bytes_out: Of `total_out`.
        producer_blocked_seconds: Spent waiting for room, summed over all calls.
        consumer_blocked_seconds: Spent waiting for elements, likewise.
        producers: How many `producing()` blocks must end well for it to close.
        producers_done: How many have.
        producers_lost: How many have failed or died, and have not been replaced.
        peers: The handles that are attached.
        leased: Elements in open leases.
        redelivered: Elements that leases have ever given back.
        pending_discards: Keys of a map whose next element will be dropped.
        subscribers: How many subscriptions at once a Broadcast's first insert waits for.
        subscriptions: How many it has now.
        lost: The producers, and the last consumer, that have failed or died.
        awaits_reader: It is temporary, but stays for its first reader, because it was closed before any had read.
        oldest_lease_seconds: The age of the oldest lease that a live process holds, or 0.
        peers_died: How many handles that were in use have ever ended without their process's exit handlers:
            by a crash, by `os._exit`, or by a signal, as from `multiprocessing.Pool.terminate`.
        stalled_seconds: For how long it has had elements and none was read. A lease counts as a read once it is
            acknowledged. If it is empty and a reader waits, this is for how long a `producing()` block has put
            nothing. It is right to about 0.1 s.
        dropped: Elements that inserts have ever dropped, with `on_full="drop_oldest"`.
        on_full: "wait" or "drop_oldest".
        id: Tells it from any other container that has had its name.
    """

    container: str
    shared_name: str
    kind: str
    dtypes: Any
    shapes: Any
    size: int
    incomplete_size: int
    nbytes: int
    capacity: int | None
    memory_limit: int | None
    closed: bool
    temporary: bool | None
    ordered: bool
    committed_bytes: int
    total_in: int
    total_out: int
    bytes_in: int
    bytes_out: int
    producer_blocked_seconds: float
    consumer_blocked_seconds: float
    producers: int | None
    producers_done: int
    producers_lost: int
    peers: tuple[PeerInfo, ...]
    leased: int = 0
    redelivered: int = 0
    pending_discards: int = 0
    subscribers: int | None = None
    subscriptions: int = 0
    lost: tuple[LostPeer, ...] = ()
    awaits_reader: bool = False
    oldest_lease_seconds: float = dataclasses.field(default=0.0, compare=False)
    peers_died: int = 0
    stalled_seconds: float = dataclasses.field(default=0.0, compare=False)
    dropped: int = 0
    on_full: str = "wait"
    id: str = dataclasses.field(default="", compare=False)


def awaited(description: Description, seen: Snapshot, want: Want, flags: int = 0) -> str:
    if want.kind == _core.TICKET_WRITER and seen.subscriptions_met < description.subscribers:
        return f"{description.subscribers} subscribers, of which {seen.subscriptions_met} have come at one time"
    if want.kind == _core.TICKET_WRITER:
        return f"room for {show_bytes(want.next_bytes)}"
    if description.kind.is_broadcast or (want.kind == _core.TICKET_WATCHER and flags & _core.WANT_ANY):
        return "a further element"
    if want.kind == _core.TICKET_WATCHER:
        return f"{'key' if description.kind.has_keys else 'the element at index'} {want.key_or_position}"
    return some_elements(want.elements)


def some_elements(count: int) -> str:
    return "an element" if count == 1 else f"{count} elements"


def _longest_ns(tickets: list[Ticket]) -> int:
    return max((ticket.waited_ns for ticket in tickets), default=0)


def _peer_info(description: Description, seen: Snapshot, peer: Peer, is_near: bool, tickets: list[Ticket]) -> PeerInfo:
    by_kind = collections.defaultdict(list)
    waits = []
    for ticket in tickets:
        by_kind[ticket.kind].append(ticket)
        if ticket.kind in (_core.TICKET_WRITER, _core.TICKET_READER, _core.TICKET_WATCHER):
            side = "producer" if ticket.kind == _core.TICKET_WRITER else "consumer"
            what = awaited(description, seen, ticket.want, ticket.flags)
            by_key = description.kind.has_keys and ticket.kind == _core.TICKET_WATCHER
            key = ticket.key_or_position if by_key and not ticket.flags & _core.WANT_ANY else None
            waits.append(WaitInfo(side, what, ticket.waited_ns / 1e9, key))
    subscriptions = by_kind[_core.TICKET_SUBSCRIPTION]
    ordinary = [each for each in subscriptions if not each.flags & (_core.WANT_LATEST | _core.WANT_DEPTH)]
    behind = [seen.total_in - each.key_or_position for each in ordinary]
    return PeerInfo(
        pid=peer.pid,
        same_pid_namespace=is_near,
        producing=_core.TICKET_PRODUCER in by_kind,
        reservations=len(by_kind[_core.TICKET_RESERVATION]),
        holds_lock=peer.owner == seen.lock_holder,
        waits=tuple(waits),
        consuming=_core.TICKET_CONSUMER in by_kind,
        leased=sum(lease.elements for lease in by_kind[_core.TICKET_LEASE]),
        subscriptions=len(subscriptions),
        unread=min(max([0, *behind]), seen.size),
        views=peer.views,
        oldest_lease_seconds=_longest_ns(by_kind[_core.TICKET_LEASE]) / 1e9,
    )


def peers_of(description: Description, seen: Snapshot) -> tuple[PeerInfo, ...]:
    own_namespace = os.stat("/proc/self/ns/pid").st_ino
    by_owner = collections.defaultdict(list)
    for ticket in seen.tickets:
        by_owner[ticket.owner].append(ticket)
    return tuple(
        _peer_info(description, seen, peer, peer.pid_namespace == own_namespace, by_owner[peer.owner])
        for peer in seen.peers
        if peer.pid and not peer.detached
    )


def _lost_peers(seen: Snapshot, core: _core.Handle) -> tuple[LostPeer, ...]:
    return tuple(
        LostPeer(
            "producer" if ticket.kind == _core.TICKET_LOST else "consumer",
            ticket.pid,
            traceback_of(ticket, core).decode(errors="replace") or None,
        )
        for ticket in seen.of_kind(_core.TICKET_LOST, _core.TICKET_LAST_CONSUMER)
        if ticket.kind == _core.TICKET_LOST or not ticket.flags & _core.ENDED_WELL
    )


def _stalled_ns(kind: kinds.Kind, seen: Snapshot) -> int:
    if kind.is_a_store:
        return 0
    has_lost_leases = seen.leased > sum(lease.elements for lease in seen.of_kind(_core.TICKET_LEASE))
    if seen.size or has_lost_leases or seen.keeps_returning:
        return seen.unread_ns
    if not seen.of_kind(_core.TICKET_READER, _core.TICKET_WATCHER):  # a silent producer delays nobody
        return 0
    return min(seen.unmoved_ns, _longest_ns(seen.of_kind(_core.TICKET_PRODUCER)))


def info_of(description: Description, core: _core.Handle) -> ContainerInfo:
    seen = Snapshot.of(core)
    schema = Schema.from_json(description.schema, opaque_ml_dtypes=True)
    is_temporary_name = description.temporary and bool(description.shared_name)
    return ContainerInfo(
        container=description.container,
        shared_name=description.shared_name,
        kind=description.kind.name,
        dtypes=schema.join(schema.dtypes),
        shapes=schema.declared_shapes(),
        size=seen.size,
        incomplete_size=seen.incomplete,
        nbytes=array_file.nbytes(schema) if description.kind is kinds.SHARED_ARRAY else seen.nbytes,
        capacity=description.capacity or None,
        memory_limit=description.memory_limit or None,
        closed=bool(seen.closed),
        temporary=None if description.until_finished else description.temporary,
        ordered=description.ordered,
        committed_bytes=seen.committed_bytes,
        total_in=seen.total_in,
        total_out=seen.total_out,
        bytes_in=seen.bytes_in,
        bytes_out=seen.bytes_out,
        producer_blocked_seconds=seen.producer_blocked_seconds(),
        consumer_blocked_seconds=seen.consumer_blocked_seconds(),
        producers=description.producers or None,
        producers_done=seen.producers_done,
        producers_lost=len(seen.of_kind(_core.TICKET_LOST)),
        peers=peers_of(description, seen),
        leased=seen.leased,
        redelivered=seen.returned,
        pending_discards=seen.discards,
        subscribers=description.subscribers or None,
        subscriptions=len(seen.of_kind(_core.TICKET_SUBSCRIPTION)),
        lost=_lost_peers(seen, core),
        awaits_reader=is_temporary_name and seen.awaits_first_reader(description.kind),
        oldest_lease_seconds=_longest_ns(seen.of_kind(_core.TICKET_LEASE)) / 1e9,
        peers_died=seen.peers_died,
        stalled_seconds=_stalled_ns(description.kind, seen) / 1e9,
        dropped=seen.dropped,
        on_full="drop_oldest" if description.drops_oldest else "wait",
        id=description.id,
    )
