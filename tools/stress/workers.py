"""Producers and consumers, which use every kind of call and write down what each one did."""

import collections
import contextlib
import dataclasses
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import ledger as books
import numpy as np
from ledger import Ledger

import shmstage

DTYPES, SHAPES = ["int64", "uint8"], [(2,), (-1,)]
ALIKE = range(4033, 4097)  # payloads whose records have one size
KINDS = ["StagingArea", "FIFOQueue", "PaddingFIFOQueue", "MapStagingArea", "Queue", "Broadcast", "Service"]


def create(kind: str, capacity: int, **options: Any) -> Any:
    return {
        "StagingArea": lambda: shmstage.StagingArea(DTYPES, capacity=capacity, **options),
        "FIFOQueue": lambda: shmstage.FIFOQueue(capacity, DTYPES, **options),
        "PaddingFIFOQueue": lambda: shmstage.PaddingFIFOQueue(capacity, DTYPES, SHAPES, **options),
        "MapStagingArea": lambda: shmstage.MapStagingArea(DTYPES, ordered=True, capacity=capacity, **options),
        "Queue": lambda: shmstage.Queue(capacity, **options),
        "Broadcast": lambda: shmstage.Broadcast(DTYPES, capacity=capacity, **options),
        "Service": lambda: shmstage.Service(
            options["shared_name"], capacity=capacity, memory_limit=options["memory_limit"], max_attempts=1000
        ),
    }[kind]()


@dataclasses.dataclass
class Strand:
    kind: str
    container: Any
    ledger: Ledger
    number: int
    sizes: tuple[int, ...]
    random: random.Random
    variety: float  # below 1, only that share of the calls is other than a plain put or get of one record size

    def __post_init__(self) -> None:
        self.own = self.ledger.counters[self.number]
        self.held: collections.deque[Any] = collections.deque()
        self.last_serials: dict[int, int] = {}
        self.is_queue, self.is_map = "FIFO" in self.kind, self.kind == "MapStagingArea"

    def timeout(self) -> float | None:
        return self.random.choice((None, None, None, 0, 0.001))

    def chance(self, share: float) -> bool:
        return self.random.random() < share * self.variety

    def produce(self) -> None:
        count = 3 if self.is_queue and self.chance(0.1) else 1
        size = self.random.randint(0, self.random.choice(self.sizes)) if self.chance(1) else self.random.choice(ALIKE)
        first = int(self.own[books.NEXT])
        self.own[books.NEXT] += count
        outcomes = self.ledger.sent[self.number, first : first + count]
        heads = np.array([(serial * self.ledger.strands + self.number, size) for serial in range(first, first + count)])
        try:
            self._insert(heads, [self.ledger.payload(*head) for head in heads.tolist()])
            outcomes[:] = books.ACKNOWLEDGED
        except TimeoutError as error:
            done = getattr(error, "enqueued", 0)
            outcomes[:done], outcomes[done:] = books.ACKNOWLEDGED, books.REFUSED

    def _insert(self, heads: Any, payloads: list[Any]) -> None:
        container, key = self.container, [int(heads[0, 0])] * self.is_map
        if len(heads) > 1:
            container.enqueue_many((heads, np.stack(payloads)), timeout=self.timeout())
        elif self.kind != "Queue" and self.chance(0.2):
            with container.reserve(*key, [(2,), payloads[0].shape], timeout=self.timeout()) as (head, payload):
                head[:], payload[:] = heads[0], payloads[0]
        else:
            insert = container.enqueue if self.is_queue else container.put
            insert(*key, (heads[0], payloads[0]), timeout=self.timeout())

    def _remove(self, count: int, timeout: float | None) -> list[Any]:
        if count > 1:
            (heads, payloads), (_, sizes) = self.container.dequeue_many(count, return_shapes=True, timeout=timeout)
            return [(head, payload[:size]) for head, payload, (size,) in zip(heads, payloads, sizes, strict=True)]
        if self.kind == "Queue":
            return [self.container.get(timeout=timeout)]
        remove = self.container.dequeue if self.is_queue else self.container.get
        found = remove(copy=self.random.choice((None, True, False)) if self.chance(1) else None, timeout=timeout)
        return [found[1] if self.is_map else found]

    def take(self, count: int, timeout: float | None) -> None:
        self.own[books.TAKING] = count
        try:
            elements = self._remove(count, timeout)
        except TimeoutError:
            elements = []
        for head, _ in elements:
            self.ledger.record_arrival(self.number, int(head[0]), self.last_serials)
        self.own[books.TAKING] = 0
        self.held.extend(elements)

    def check_held(self, keep: int = 0) -> None:
        """Elements are checked late, to see that they stay unchanged."""
        while len(self.held) > keep:
            self.ledger.check_whole(self.number, *self.held.popleft())

    def consume(self) -> None:
        self.take(4 if self.kind == "PaddingFIFOQueue" and self.chance(0.2) else 1, self.timeout())
        self.check_held(keep=3)
        if self.random.random() < 0.001 and threading.current_thread() is threading.main_thread():
            self._fork()

    def _fork(self) -> None:
        _interrupts.allowed = False
        if not os.fork():
            time.sleep(0.005)  # the parent lets go of the same views meanwhile
            self.check_held()
            os._exit(0)


class LeasingStrand(Strand):
    def _lease(self, count: int, timeout: float | None) -> tuple[Any, list[Any]]:
        if count == 1:
            copy = self.random.choice((None, True, False)) if self.chance(1) else None
            lease = self.container.lease(copy=copy, timeout=timeout)
            return lease, [lease.element[1] if self.is_map else lease.element]
        lease = self.container.lease_up_to(count, max_wait=0.001, return_shapes=True, timeout=timeout)
        (heads, payloads), (_, sizes) = lease.element
        return lease, [(head, payload[:size]) for head, payload, (size,) in zip(heads, payloads, sizes, strict=True)]

    def _mark(self, places: list[tuple[int, int]], state: int) -> None:
        for place in places:
            self.ledger.arrived[place] = state

    def take(self, count: int, timeout: float | None) -> None:
        try:
            lease, elements = self._lease(count, timeout)
        except TimeoutError:
            return
        places = [self.ledger.location_of(int(head[0])) for head, _ in elements]
        with lease:
            is_first = lease.attempt == 1
            self.own[books.MISCOUNTED] += is_first and any(self.ledger.arrived[place] for place in places)
            for head, _ in elements:
                self.ledger.record_arrival(
                    self.number, int(head[0]), self.last_serials if is_first else {}, books.LEASED
                )
            self.held.extend(elements)
            if self.chance(0.1):
                lease.abort()
                return
            self.own[books.TAKING] = len(places)
            self._mark(places, books.SETTLING)
        self._mark(places, books.DONE)
        self.own[books.TAKING] = 0


class SubscribingStrand(Strand):
    subscription: Any = None

    def _subscribe(self) -> Any:
        self.ledger.due[self.number], self.last_serials = books.NOTHING_DUE, {}
        options = self.random.choice([{}, {}, {}, {"latest": True}, {"depth": 3}, {"depth": 20}])
        if not self.own[books.DELIVERED]:  # so that even a short run has subscriptions that may skip nothing
            options = {}
        subscription = self.container.subscribe(**options)
        if not options:
            self.ledger.due[self.number] = self.ledger.counters[:, books.NEXT]
        return subscription

    def take(self, count: int, timeout: float | None) -> None:
        # It is set aside meanwhile, so that an interrupt, which may come just after a read, ends it.
        subscription, self.subscription = self.subscription or self._subscribe(), None
        with contextlib.suppress(TimeoutError):
            self.held.append(found := subscription.get(self.random.choice((None, True, False)), timeout=timeout))
            self.ledger.record_broadcast(self.number, int(found[0][0]), self.last_serials)
        self.subscription = subscription


class _Interrupts(threading.local):
    allowed = False


_interrupts = _Interrupts()


def _on_ctrl_c(*_: object) -> None:
    if _interrupts.allowed:
        _interrupts.allowed = False
        raise KeyboardInterrupt


def _keep_going(strand: Strand, step: Callable[[Strand], None]) -> None:
    try:
        while True:
            try:
                _interrupts.allowed = True
                step(strand)
                strand.own[books.READY] = 1
                _interrupts.allowed = False
            except KeyboardInterrupt:
                strand.ledger.excuse(strand.number)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run(strands: list[Strand], step: Callable[[Strand], None]) -> None:
    """A worker process's whole life."""
    signal.signal(signal.SIGINT, _on_ctrl_c)
    warnings.filterwarnings("ignore", ".*dropped unsettled")  # by an interrupt
    # Python drops an interrupt that comes inside a finalizer.
    sys.unraisablehook = lambda seen: seen.exc_type is KeyboardInterrupt or sys.__unraisablehook__(seen)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for strand in strands[1:]:
        threading.Thread(target=_keep_going, args=(strand, step)).start()
    _keep_going(strands[0], step)
