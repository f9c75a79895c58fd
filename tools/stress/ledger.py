"""The record of what was sent and what arrived. It shares no code with shmstage, and outlives every kill."""

import mmap

import numpy as np
from numpy.typing import NDArray

STRAND_LENGTH = 1 << 28
UNKNOWN, ACKNOWLEDGED, REFUSED = range(3)
NOT_SEEN, DONE, LEASED, SETTLING = range(4)
NEXT, TAKING, EXCUSED, DELIVERED, DOUBLED, TORN, REORDERED, READY, SKIPPED, MISCOUNTED = range(10)
NOTHING_DUE = 1 << 62


def _shared(rows: int, columns: int, dtype: type) -> NDArray[np.integer]:
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, rows * columns * np.dtype(dtype).itemsize, mmap.MAP_SHARED | no_reserve)
    return np.frombuffer(memory, dtype).reshape(rows, columns)


class Ledger:
    """A strand is one thread's place, which its successor takes over. Only that thread writes its counters.

    An element's number is `serial * strands + strand`, and its payload follows from its number.
    """

    def __init__(self, strands: int, largest: int, seed: int) -> None:
        self.strands = strands
        self.counters = _shared(strands, MISCOUNTED + 1, np.int64)
        self.sent = _shared(strands, STRAND_LENGTH, np.uint8)
        self.arrived = _shared(strands, STRAND_LENGTH, np.uint8)
        self.due = _shared(strands, strands, np.int64)  # to each subscriber, from each strand: the first serial
        self.due[:] = NOTHING_DUE
        self._pattern = np.random.default_rng(seed).integers(0, 256, largest + 4093, np.uint8)

    def payload(self, number: int, size: int) -> NDArray[np.uint8]:
        return self._pattern[number % 4093 :][:size]

    def check_whole(self, reader: int, head: NDArray[np.int64], payload: NDArray[np.uint8]) -> None:
        if not np.array_equal(payload, self.payload(*head.tolist())):
            self.counters[reader, TORN] += 1

    def record_arrival(self, reader: int, number: int, last_serials: dict[int, int], state: int = DONE) -> None:
        serial, strand = divmod(number, self.strands)
        own = self.counters[reader]
        own[DOUBLED] += self.arrived[strand, serial] == DONE
        self.arrived[strand, serial] = state
        own[REORDERED] += serial < last_serials.get(strand, 0)
        last_serials[strand] = serial
        own[DELIVERED] += 1

    def location_of(self, number: int) -> tuple[int, int]:
        serial, strand = divmod(number, self.strands)
        return strand, serial

    def pass_over(self, subscriber: int, strand: int, end: int) -> None:
        """The subscriber will get no more of that strand's serials below `end`."""
        skipped = self.sent[strand, self.due[subscriber, strand] : end]
        self.counters[subscriber, SKIPPED] += np.count_nonzero(skipped == ACKNOWLEDGED)

    def record_broadcast(self, subscriber: int, number: int, last_serials: dict[int, int]) -> None:
        strand, serial = self.location_of(number)
        own = self.counters[subscriber]
        own[DOUBLED] += serial == last_serials.get(strand)
        own[REORDERED] += serial < last_serials.get(strand, 0)
        if serial > self.due[subscriber, strand]:
            self.pass_over(subscriber, strand, serial)
        self.due[subscriber, strand] = max(self.due[subscriber, strand], serial + 1)
        self.arrived[strand, serial], last_serials[strand] = DONE, serial
        own[DELIVERED] += 1

    def excuse(self, strand: int) -> None:
        """A reader that was cut short inside a read may have taken that many elements with it. One that leases can
        only have been acknowledging them. A subscriber begins anew."""
        self.counters[strand, EXCUSED] += self.counters[strand, TAKING]
        self.counters[strand, TAKING] = 0
        self.due[strand] = NOTHING_DUE

    def total(self, counter: int) -> int:
        return int(self.counters[:, counter].sum())

    def count(self, outcome: int, arrived: int) -> int:
        return sum(
            int(np.count_nonzero((self.sent[strand, :length] == outcome) & (self.arrived[strand, :length] == arrived)))
            for strand, length in enumerate(self.counters[:, NEXT])
        )
