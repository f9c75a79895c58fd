"""Each container against a small Python model, with the integrity checker after every step."""

import collections
import dataclasses
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from shmstage._broker.info import Snapshot
from tests.helpers import assert_same, assert_sound, fast_path_calls

SIZES = st.sampled_from([0, 1, 63, 700, 9_000, 20_000, 140_000, 300_000, 300_001])
COPIES = st.sampled_from([None, True, False])
LIMIT, CAPACITY = 300_000, 6


class Machine(RuleBasedStateMachine):
    closes_after = 12  # elements

    def __init__(self):
        super().__init__()
        self.serial, self.closed, self.held = 0, False, []

    def payload(self, size):
        self.serial += 1
        return np.full(size, self.serial % 251 + 1, np.uint8)

    def attempt(self, refusal, call, *args, **kwargs):
        """The call's result in a list, or else it must raise the error that the model foresees."""
        if refusal is None:
            return [call(*args, **kwargs, timeout=0)]
        with pytest.raises(refusal):
            call(*args, **kwargs, timeout=0)
        return []

    def hold(self, found, expected):
        assert np.array_equal(found, expected)
        self.held.append((found, expected))

    def scribble(self):
        """Writes to the array that was held last, which nobody else may see."""
        found, expected = self.held.pop()
        found += 1
        self.held.append((found, expected + 1))

    @precondition(lambda self: self.held)
    @rule()
    def drop_an_array(self):
        self.held.pop(0)

    @precondition(lambda self: self.serial > self.closes_after)
    @rule()
    def close(self):
        self.container.close()
        self.closed = True

    @invariant()
    def is_sound(self):
        assert_sound(self.container)
        assert all(np.array_equal(*pair) for pair in self.held)
        assert self.container.is_closed() == self.closed


class RingMachine(Machine):
    limit = LIMIT

    def __init__(self):
        super().__init__()
        self.items, self.reserved, self.leases, self.redelivered = [], [], [], 0
        self.attempts = collections.Counter()
        self.order = {}  # by the id of each item: when it came, and the item, which keeps that id its own

    def stage(self, item):
        self.order[id(item)] = len(self.order), item
        self.items.append(item)

    def teardown(self):
        for lease, _ in self.leases:
            lease.ack()

    def nbytes(self):
        return sum(item.size for item in self.items) + sum(item.size for _, item in self.reserved)

    def insert_refusal(self, size):
        if size > self.limit:
            return shmstage.ResourceExhaustedError
        if self.closed:
            return CancelledError
        full = len(self.items) + len(self.reserved) >= CAPACITY or (size and self.nbytes() + size > self.limit)
        return DeadlineExceededError if full else None

    def read_refusal(self, count):
        if len(self.items) >= count:
            return None
        return OutOfRangeError if self.closed and not self.reserved and not self.leases else DeadlineExceededError

    @rule(size=SIZES)
    def insert(self, size):
        if self.attempt(self.insert_refusal(size), self.put, item := self.payload(size)):
            self.stage(item)

    @rule(size=SIZES)
    def reserve(self, size):
        for reservation in self.attempt(self.insert_refusal(size), self.container.reserve, (size,)):
            reservation.__enter__()[...] = item = self.payload(size)
            self.reserved.append((reservation, item))

    @precondition(lambda self: self.reserved)
    @rule(commit=st.booleans(), newest=st.booleans())
    def end_reservation(self, commit, newest):
        reservation, item = self.reserved.pop(-newest)
        if not commit:
            reservation.abort()
        reservation.__exit__(None, None, None)
        if commit:
            self.stage(item)

    @rule(copy=COPIES)
    def read(self, copy):
        for found in self.attempt(self.read_refusal(1), self.get, copy):
            self.hold(found, self.items.pop(0))
            self.scribble()

    def note_lease(self, lease, count):
        rows, self.items = self.items[:count], self.items[count:]
        self.attempts.update(map(id, rows))
        assert lease.attempt == max(self.attempts[id(row)] for row in rows)
        self.leases.append((lease, rows))
        return rows

    @rule(copy=COPIES)
    def lease(self, copy):
        for lease in self.attempt(self.read_refusal(1), self.container.lease, copy):
            self.hold(lease.element, *self.note_lease(lease, 1))
            self.scribble()

    def give_back(self, rows):
        self.items = sorted(self.items + rows, key=lambda item: self.order[id(item)][0])
        self.redelivered += len(rows)

    @precondition(lambda self: self.leases)
    @rule(place=st.integers(0, 5), acks=st.sampled_from([False, False, True]))
    def settle(self, place, acks):
        lease, rows = self.leases.pop(place % len(self.leases))
        lease.ack() if acks else lease.abort()
        self.give_back([] if acks else rows)

    @precondition(lambda self: self.items)
    @rule()
    def lease_through_a_handle_that_leaves(self):
        with pickle.loads(pickle.dumps(self.container)) as other:
            self.hold((lease := other.lease()).element, *self.note_lease(lease, 1))
        self.give_back(self.leases.pop()[1])

    @rule()
    def clear(self):
        self.container.clear()
        self.items = []

    @invariant()
    def counts_agree(self):
        info, leased = self.container.stats(), sum(len(rows) for _, rows in self.leases)
        assert (self.container.size(), info.nbytes) == (len(self.items), self.nbytes())
        assert (info.leased, info.redelivered) == (leased, self.redelivered)


class StagingMachine(RingMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.StagingArea("uint8", capacity=CAPACITY, memory_limit=self.limit)
        self.put, self.get = self.container.put, self.container.get

    @rule(index=st.integers(0, 3), copy=COPIES)
    def peek(self, index, copy):
        for found in self.attempt(self.read_refusal(index + 1), self.container.peek, index, copy):
            self.hold(found, self.items[index])
            self.scribble()


class FIFOMachine(RingMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.FIFOQueue(CAPACITY, "uint8", memory_limit=self.limit)
        self.put, self.get = self.container.enqueue, self.container.dequeue

    @rule(rows=st.integers(1, 4), size=SIZES)
    def enqueue_many(self, rows, size):
        items, refusal = [self.payload(size) for _ in range(rows)], None
        for item in items:
            if not (refusal := refusal or self.insert_refusal(size)):
                self.stage(item)
        self.attempt(refusal, self.container.enqueue_many, np.stack(items))


class PaddingMachine(FIFOMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.PaddingFIFOQueue(
            CAPACITY, "uint8", (-1,), padding_values=255, memory_limit=self.limit
        )
        self.put, self.get = self.container.enqueue, self.container.dequeue

    @rule(
        n=st.integers(1, 4),
        way=st.sampled_from(["dequeue_many", "dequeue_up_to", "lease_up_to"]),
        hurries=st.booleans(),
    )
    def batch(self, n, way, hurries):
        options = {"max_wait": 9} if hurries and way != "dequeue_many" else {}
        makes_do = way != "dequeue_many" and (hurries or (self.closed and not self.reserved))
        if way == "lease_up_to" and self.items:  # one that has come back goes alone, and at once
            fresh = len(list(itertools.takewhile(lambda item: not self.attempts[id(item)], self.items[:n])))
            makes_do |= not fresh
        refusal = None if makes_do and self.items else self.read_refusal(n)
        for found in self.attempt(refusal, getattr(self.container, way), n, return_shapes=True, **options):
            if way == "lease_up_to":
                (batch, shapes), rows = found.element, self.note_lease(found, max(fresh, 1))
            else:
                (batch, shapes), rows, self.items = found, self.items[:n], self.items[n:]
            width = max(row.size for row in rows)
            self.hold(batch, np.stack([np.pad(row, (0, width - row.size), constant_values=255) for row in rows]))
            assert_same(shapes, np.array([[row.size] for row in rows]))


ALIKE = st.integers(8961, 9024)  # whose records have one size, as that of 9,000 bytes does


class OnTheFastPath(RingMachine):
    """Runs of plain puts and gets between the other rules, with no lock taken. memory_limit can be met."""

    limit, closes_after = 50_000, 80

    @initialize()
    def build_the_fast_path(self):
        while not fast_path_calls(self.container)[0]:
            self.insert(9000), self.read(None)

    @rule(steps=st.lists(ALIKE | st.none(), min_size=4, max_size=20))
    def run(self, steps):
        for size in steps:
            self.insert(size) if size else self.read(None)
            assert self.container.size() == len(self.items)
            assert Snapshot.of(self.container._core).nbytes == self.nbytes()


class StagingFastPathMachine(OnTheFastPath, StagingMachine):
    pass


class PaddingFastPathMachine(OnTheFastPath, PaddingMachine):
    limit = LIMIT


KEYS = st.sampled_from([-(2**63), -1, 0, 1, 2**63 - 1])
INDICES = st.sets(st.integers(0, 2), min_size=1).map(sorted) | st.just([0, 1, 2])


class MapMachine(Machine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.MapStagingArea(["uint8"] * 3, ordered=True, capacity=3)
        self.complete, self.partial, self.awaited, self.discards = {}, {}, None, set()

    @rule(key=KEYS, indices=INDICES, size=SIZES)
    def put(self, key, indices, size):
        parts = {index: self.payload(size) for index in indices}
        earlier, refusal = self.partial.get(key, {}), None
        completes = len(earlier) + len(parts) == 3
        if self.closed:
            refusal = CancelledError
        elif key in self.complete or earlier.keys() & parts:
            refusal = InvalidArgumentError
        elif completes and len(self.complete) >= 3 and key not in (self.awaited, *self.discards):
            refusal = DeadlineExceededError
        if self.attempt(refusal, self.container.put, key, list(parts.values()), indices):
            self.partial.pop(key, None)
            if completes and key in self.discards:
                self.discards.remove(key)
            else:
                (self.complete if completes else self.partial)[key] = earlier | parts

    @rule(key=KEYS)
    def discard(self, key):
        was_there = bool(self.complete.pop(key, None) or self.partial.pop(key, None))
        assert self.container.discard(key, or_next=True) is was_there
        if not was_there:
            self.discards.add(key)

    def read_refusal(self, key, indices):
        if key not in self.complete:
            return OutOfRangeError if self.closed else DeadlineExceededError
        return None if self.complete[key].keys() >= set(indices) else InvalidArgumentError

    @rule(key=KEYS | st.none(), indices=INDICES, copy=COPIES)
    def get(self, key, indices, copy):
        chosen = min(self.complete, default=None) if key is None else key
        refusal = self.read_refusal(chosen, indices)
        if refusal is DeadlineExceededError and key is not None:
            self.awaited = key
        for found_key, arrays in self.attempt(refusal, self.container.get, key, indices, copy):
            assert found_key == chosen
            for index, array in zip(indices, arrays, strict=True):
                self.hold(array, self.complete[chosen].pop(index))
            if not self.complete[chosen]:
                del self.complete[chosen]
            if self.awaited == chosen:
                self.awaited = None

    @rule(key=KEYS, indices=INDICES, copy=COPIES)
    def peek(self, key, indices, copy):
        for arrays in self.attempt(self.read_refusal(key, indices), self.container.peek, key, indices, copy):
            for index, array in zip(indices, arrays, strict=True):
                self.hold(array, self.complete[key][index])

    @rule()
    def clear(self):
        self.container.clear()
        self.complete, self.partial, self.discards = {}, {}, set()

    @invariant()
    def counts_agree(self):
        info = self.container.stats()
        nbytes = sum(a.size for parts in (*self.complete.values(), *self.partial.values()) for a in parts.values())
        assert (info.size, info.incomplete_size, info.nbytes) == (len(self.complete), len(self.partial), nbytes)
        assert info.pending_discards == len(self.discards)


@dataclasses.dataclass
class Subscriber:
    subscription: shmstage.Subscription
    latest: bool
    position: int
    missed: int = 0


class BroadcastMachine(Machine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.Broadcast("uint8", capacity=3, memory_limit=LIMIT)
        self.items, self.cleared, self.subscribers = [], 0, []

    def unread(self):
        positions = [each.position for each in self.subscribers if not each.latest]
        return self.items[max(min(positions, default=len(self.items)), self.cleared) :]

    @rule(latest=st.booleans())
    def subscribe(self, latest):
        position = max(len(self.items) - latest, self.cleared)
        self.subscribers.append(Subscriber(self.container.subscribe(latest), latest, position))

    @precondition(lambda self: len(self.subscribers) > 2)
    @rule(place=st.integers(0, 2))
    def unsubscribe(self, place):
        self.subscribers.pop(place).subscription.close()

    @rule(size=SIZES)
    def put(self, size):
        unread = self.unread()
        is_full = len(unread) >= 3 or (size and sum(item.size for item in unread) + size > LIMIT)
        refusal = CancelledError if self.closed else DeadlineExceededError if is_full else None
        refusal = shmstage.ResourceExhaustedError if size > LIMIT else refusal
        if self.attempt(refusal, self.container.put, item := self.payload(size)):
            self.items.append(item)

    @precondition(lambda self: self.subscribers)
    @rule(place=st.integers(0, 5), copy=COPIES)
    def get(self, place, copy):
        reader = self.subscribers[place % len(self.subscribers)]
        due = max(reader.position, self.cleared, (len(self.items) - 1) * reader.latest)
        refusal = None if due < len(self.items) else OutOfRangeError if self.closed else DeadlineExceededError
        assert bool(shmstage.wait([reader.subscription], 0)) == (refusal is not DeadlineExceededError)
        for found in self.attempt(refusal, reader.subscription.get, copy):
            self.hold(found, self.items[due])
            self.scribble()
            reader.missed, reader.position = reader.missed + due - reader.position, due + 1
        if refusal is OutOfRangeError:
            reader.missed, reader.position = reader.missed + due - reader.position, due
        assert reader.subscription.missed == reader.missed

    @rule()
    def clear(self):
        self.container.clear()
        self.cleared = len(self.items)

    @invariant()
    def counts_agree(self):
        info, unread = self.container.stats(), self.unread()
        assert (info.size, info.nbytes) == (len(unread), sum(item.size for item in unread))
        assert info.subscriptions == len(self.subscribers)


TestStagingArea, TestFIFOQueue = StagingMachine.TestCase, FIFOMachine.TestCase
TestPaddingQueue, TestMap, TestBroadcast = PaddingMachine.TestCase, MapMachine.TestCase, BroadcastMachine.TestCase
TestStagingFastPath, TestPaddingFastPath = StagingFastPathMachine.TestCase, PaddingFastPathMachine.TestCase
for case in (
    TestStagingFastPath,
    TestPaddingFastPath,
    TestStagingArea,
    TestFIFOQueue,
    TestPaddingQueue,
    TestMap,
    TestBroadcast,
):
    case.settings = settings(max_examples=40, stateful_step_count=60)
del case
