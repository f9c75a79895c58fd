"""What can be seen of a container without taking its lock."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NamedTuple

from shmstage import _core
from shmstage._arguments import show_bytes
from shmstage._broker.description import Description
from shmstage._schema.schema import Schema


class Ticket(NamedTuple):
    kind: int
    owner: int
    slots: int
    nbytes: int
    key: int
    waited_ns: int
    traceback: bytes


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
    writers_blocked_ns: int
    readers_blocked_ns: int
    committed_bytes: int
    used_bytes: int
    range: int
    lock_holder: int
    views: int
    peers: list[tuple[int, int, int, int]]
    tickets: list[Ticket]

    @classmethod
    def of(cls, segment: _core.Segment) -> Snapshot:
        """Tickets of the dead are left out, except that their producers count as lost."""
        raw = cls(*segment.snapshot())
        alive = {peer[0] for peer in raw.peers}
        tickets = [
            ticket if ticket.owner in alive else ticket._replace(kind=_core.TICKET_LOST)
            for ticket in map(Ticket._make, raw.tickets)
            if ticket.owner in alive or ticket.kind in (_core.TICKET_PRODUCER, _core.TICKET_LOST)
        ]
        return raw._replace(tickets=tickets)

    def of_kind(self, *kinds: int) -> list[Ticket]:
        return [ticket for ticket in self.tickets if ticket.kind in kinds]


@dataclasses.dataclass(frozen=True)
class WaitInfo:
    side: str  # "producer" or "consumer"
    waits_for: str
    seconds: float


@dataclasses.dataclass(frozen=True)
class PeerInfo:
    pid: int
    same_pid_namespace: bool  # if not, `pid` means nothing here
    producing: bool
    reservations: int
    holds_lock: bool
    waits: tuple[WaitInfo, ...]


@dataclasses.dataclass(frozen=True)
class ContainerInfo:
    """One look at a container. A limit that is not set is None."""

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
    temporary: bool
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


def awaited(description: Description, kind: int, slots: int, nbytes: int, key: int) -> str:
    if kind == _core.TICKET_WRITER:
        return f"room for {show_bytes(nbytes)}"
    if kind == _core.TICKET_WATCHER:
        return f"key {key}" if description.key_components else f"the element at index {key}"
    return "an element" if slots == 1 else f"{slots} elements"


def peers_of(description: Description, seen: Snapshot) -> tuple[PeerInfo, ...]:
    own_namespace = os.stat("/proc/self/ns/pid").st_ino
    by_owner: dict[int, list[Ticket]] = {}
    for ticket in seen.tickets:
        by_owner.setdefault(ticket.owner, []).append(ticket)
    peers = []
    for owner, pid, namespace, detached in seen.peers:
        tickets = by_owner.get(owner, [])
        kinds = [ticket.kind for ticket in tickets]
        waits = tuple(
            WaitInfo(
                "producer" if ticket.kind == _core.TICKET_WRITER else "consumer",
                awaited(description, ticket.kind, ticket.slots, ticket.nbytes, ticket.key),
                ticket.waited_ns / 1e9,
            )
            for ticket in tickets
            if ticket.kind <= _core.TICKET_WATCHER
        )
        producing, reservations = _core.TICKET_PRODUCER in kinds, kinds.count(_core.TICKET_RESERVATION)
        if pid and not detached:
            peers.append(
                PeerInfo(pid, namespace == own_namespace, producing, reservations, owner == seen.lock_holder, waits)
            )
    return tuple(peers)


def info_of(description: Description, segment: _core.Segment) -> ContainerInfo:
    seen = Snapshot.of(segment)
    schema = Schema.from_json(description.schema, opaque_ml_dtypes=True)
    writing = sum(ticket.waited_ns for ticket in seen.of_kind(_core.TICKET_WRITER))
    reading = sum(ticket.waited_ns for ticket in seen.of_kind(_core.TICKET_READER, _core.TICKET_WATCHER))
    return ContainerInfo(
        container=description.container,
        shared_name=description.shared_name,
        kind=description.kind,
        dtypes=schema.join(schema.dtypes),
        shapes=schema.declared_shapes(),
        size=seen.size,
        incomplete_size=seen.incomplete,
        nbytes=seen.nbytes,
        capacity=description.capacity or None,
        memory_limit=description.memory_limit or None,
        closed=bool(seen.closed),
        temporary=description.temporary,
        ordered=description.ordered,
        committed_bytes=seen.committed_bytes,
        total_in=seen.total_in,
        total_out=seen.total_out,
        bytes_in=seen.bytes_in,
        bytes_out=seen.bytes_out,
        producer_blocked_seconds=(seen.writers_blocked_ns + writing) / 1e9,
        consumer_blocked_seconds=(seen.readers_blocked_ns + reading) / 1e9,
        producers=description.producers or None,
        producers_done=seen.producers_done,
        producers_lost=len(seen.of_kind(_core.TICKET_LOST)),
        peers=peers_of(description, seen),
    )
