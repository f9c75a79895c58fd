"""Each container against a small Python model, with the integrity checker after every step."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import shmstage
from shmstage import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from tests.helpers import assert_same, assert_sound

SIZES = st.sampled_from([0, 1, 63, 700, 9_000, 20_000, 140_000, 300_000, 300_001])
COPIES = st.sampled_from([None, True, False])
LIMIT, CAPACITY = 300_000, 6


class Machine(RuleBasedStateMachine):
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

    @precondition(lambda self: self.held)
    @rule()
    def drop_an_array(self):
        self.held.pop(0)

    @precondition(lambda self: self.serial > 12)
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
    def __init__(self):
        super().__init__()
        self.items, self.reserved = [], []

    def nbytes(self):
        return sum(item.size for item in self.items) + sum(item.size for _, item in self.reserved)

    def insert_refusal(self, size):
        if size > LIMIT:
            return shmstage.ResourceExhaustedError
        if self.closed:
            return CancelledError
        full = len(self.items) + len(self.reserved) >= CAPACITY or (size and self.nbytes() + size > LIMIT)
        return DeadlineExceededError if full else None

    def read_refusal(self, count):
        if len(self.items) >= count:
            return None
        return OutOfRangeError if self.closed and not self.reserved else DeadlineExceededError

    @rule(size=SIZES)
    def insert(self, size):
        if self.attempt(self.insert_refusal(size), self.put, item := self.payload(size)):
            self.items.append(item)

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
        self.items += [item] * commit

    @rule(copy=COPIES)
    def read(self, copy):
        for found in self.attempt(self.read_refusal(1), self.get, copy):
            self.hold(found, self.items.pop(0))

    @rule()
    def clear(self):
        self.container.clear()
        self.items = []

    @invariant()
    def counts_agree(self):
        assert (self.container.size(), self.container.stats().nbytes) == (len(self.items), self.nbytes())


class StagingMachine(RingMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.StagingArea("uint8", capacity=CAPACITY, memory_limit=LIMIT)
        self.put, self.get = self.container.put, self.container.get

    @rule(index=st.integers(0, 3))
    def peek(self, index):
        for found in self.attempt(self.read_refusal(index + 1), self.container.peek, index):
            self.hold(found, self.items[index])


class FIFOMachine(RingMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.FIFOQueue(CAPACITY, "uint8", memory_limit=LIMIT)
        self.put, self.get = self.container.enqueue, self.container.dequeue

    @rule(rows=st.integers(1, 4), size=SIZES)
    def enqueue_many(self, rows, size):
        items, refusal = [self.payload(size) for _ in range(rows)], None
        for item in items:
            if not (refusal := refusal or self.insert_refusal(size)):
                self.items.append(item)
        self.attempt(refusal, self.container.enqueue_many, np.stack(items))


class PaddingMachine(FIFOMachine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.PaddingFIFOQueue(CAPACITY, "uint8", (-1,), padding_values=255, memory_limit=LIMIT)
        self.put, self.get = self.container.enqueue, self.container.dequeue

    @rule(n=st.integers(1, 4), up_to=st.booleans())
    def batch(self, n, up_to):
        read = self.container.dequeue_up_to if up_to else self.container.dequeue_many
        refusal = self.read_refusal(n)
        if up_to and refusal is OutOfRangeError and self.items:
            refusal = None
        for batch, shapes in self.attempt(refusal, read, n, return_shapes=True):
            rows, self.items = self.items[:n], self.items[n:]
            width = max(row.size for row in rows)
            self.hold(batch, np.stack([np.pad(row, (0, width - row.size), constant_values=255) for row in rows]))
            assert_same(shapes, np.array([[row.size] for row in rows]))


KEYS = st.sampled_from([-(2**63), -1, 0, 1, 2**63 - 1])
INDICES = st.sets(st.integers(0, 2), min_size=1).map(sorted) | st.just([0, 1, 2])


class MapMachine(Machine):
    def __init__(self):
        super().__init__()
        self.container = shmstage.MapStagingArea(["uint8"] * 3, ordered=True, capacity=3)
        self.complete, self.partial, self.awaited = {}, {}, None

    @rule(key=KEYS, indices=INDICES, size=SIZES)
    def put(self, key, indices, size):
        parts = {index: self.payload(size) for index in indices}
        earlier, refusal = self.partial.get(key, {}), None
        completes = len(earlier) + len(parts) == 3
        if self.closed:
            refusal = CancelledError
        elif key in self.complete or earlier.keys() & parts:
            refusal = InvalidArgumentError
        elif completes and len(self.complete) >= 3 and key != self.awaited:
            refusal = DeadlineExceededError
        if self.attempt(refusal, self.container.put, key, list(parts.values()), indices):
            self.partial.pop(key, None)
            (self.complete if completes else self.partial)[key] = earlier | parts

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

    @rule(key=KEYS, indices=INDICES)
    def peek(self, key, indices):
        for arrays in self.attempt(self.read_refusal(key, indices), self.container.peek, key, indices):
            for index, array in zip(indices, arrays, strict=True):
                self.hold(array, self.complete[key][index])

    @rule()
    def clear(self):
        self.container.clear()
        self.complete, self.partial = {}, {}

    @invariant()
    def counts_agree(self):
        info = self.container.stats()
        nbytes = sum(a.size for parts in (*self.complete.values(), *self.partial.values()) for a in parts.values())
        assert (info.size, info.incomplete_size, info.nbytes) == (len(self.complete), len(self.partial), nbytes)


TestStagingArea, TestFIFOQueue = StagingMachine.TestCase, FIFOMachine.TestCase
TestPaddingQueue, TestMap = PaddingMachine.TestCase, MapMachine.TestCase
for case in (TestStagingArea, TestFIFOQueue, TestPaddingQueue, TestMap):
    case.settings = settings(max_examples=40, stateful_step_count=60)
del case
