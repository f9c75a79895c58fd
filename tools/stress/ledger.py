"""The record of what was sent and what arrived. It shares no code with shmstage, and outlives every kill."""

import mmap

import numpy as np
from numpy.typing import NDArray

LANE_LENGTH = 1 << 28
UNKNOWN, ACKNOWLEDGED, REFUSED = range(3)
NOT_SEEN, DONE, LEASED, SETTLING = range(4)
NEXT, TAKING, EXCUSED, DELIVERED, DOUBLED, TORN, REORDERED, READY, SKIPPED, MISCOUNTED = range(10)
NOTHING_DUE = 1 << 62


def _shared(rows: int, columns: int, dtype: type) -> NDArray[np.integer]:
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, rows * columns * np.dtype(dtype).itemsize, mmap.MAP_SHARED | no_reserve)
    return np.frombuffer(memory, dtype).reshape(rows, columns)


class Ledger:
    """A lane is one thread's place, which its successor takes over. Only that thread writes its counters.

    An element's number is `serial * lanes + lane`, and its payload follows from its number.
    """

    def __init__(self, lanes: int, largest: int, seed: int) -> None:
        self.lanes = lanes
        self.counters = _shared(lanes, MISCOUNTED + 1, np.int64)
        self.sent = _shared(lanes, LANE_LENGTH, np.uint8)
        self.arrived = _shared(lanes, LANE_LENGTH, np.uint8)
        self.due = _shared(lanes, lanes, np.int64)  # to each subscriber, from each lane: the first serial
        self.due[:] = NOTHING_DUE
        self._pattern = np.random.default_rng(seed).integers(0, 256, largest + 4093, np.uint8)

    def payload(self, number: int, size: int) -> NDArray[np.uint8]:
        return self._pattern[number % 4093 :][:size]

    def check_whole(self, reader: int, head: NDArray[np.int64], payload: NDArray[np.uint8]) -> None:
        if not np.array_equal(payload, self.payload(*head.tolist())):
            self.counters[reader, TORN] += 1

    def record_arrival(self, reader: int, number: int, last_serials: dict[int, int], state: int = DONE) -> None:
        serial, lane = divmod(number, self.lanes)
        own = self.counters[reader]
        own[DOUBLED] += self.arrived[lane, serial] == DONE
        self.arrived[lane, serial] = state
        own[REORDERED] += serial < last_serials.get(lane, 0)
        last_serials[lane] = serial
        own[DELIVERED] += 1

    def place_of(self, number: int) -> tuple[int, int]:
        serial, lane = divmod(number, self.lanes)
        return lane, serial

    def pass_over(self, subscriber: int, lane: int, end: int) -> None:
        """The subscriber will get no more of that lane's serials below `end`."""
        skipped = self.sent[lane, self.due[subscriber, lane] : end]
        self.counters[subscriber, SKIPPED] += np.count_nonzero(skipped == ACKNOWLEDGED)

    def record_broadcast(self, subscriber: int, number: int, last_serials: dict[int, int]) -> None:
        lane, serial = self.place_of(number)
        own = self.counters[subscriber]
        own[DOUBLED] += serial == last_serials.get(lane)
        own[REORDERED] += serial < last_serials.get(lane, 0)
        if serial > self.due[subscriber, lane]:
            self.pass_over(subscriber, lane, serial)
        self.due[subscriber, lane] = max(self.due[subscriber, lane], serial + 1)
        self.arrived[lane, serial], last_serials[lane] = DONE, serial
        own[DELIVERED] += 1

    def excuse(self, lane: int) -> None:
        """A reader that was cut short inside a read may have taken that many elements with it. One that leases can
        only have been acknowledging them. A subscriber begins anew."""
        self.counters[lane, EXCUSED] += self.counters[lane, TAKING]
        self.counters[lane, TAKING] = 0
        self.due[lane] = NOTHING_DUE

    def total(self, counter: int) -> int:
        return int(self.counters[:, counter].sum())

    def count(self, fate: int, arrived: int) -> int:
        return sum(
            int(np.count_nonzero((self.sent[lane, :length] == fate) & (self.arrived[lane, :length] == arrived)))
            for lane, length in enumerate(self.counters[:, NEXT])
        )
