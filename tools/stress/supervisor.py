"""One run: workers are started, harassed and replaced, and at the end the books must balance."""

import contextlib
import dataclasses
import itertools
import operator
import os
import random
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

import ledger as books
import psutil
import workers
from workers import LeasingStrand, Strand, SubscribingStrand

import shmstage
from shmstage import _core
from shmstage._base.process import die_with
from shmstage._containers.internals import Internals

CAPACITY = 64
LONGEST_STOP = 0.05
SAMPLE_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Settings:
    processes: int
    threads: int
    sizes: tuple[int, ...]
    seconds: float
    kills: int
    interval: float
    seed: int
    spare_readers: bool
    leases: bool
    fast_path: bool
    drop_oldest: bool


class Usage(NamedTuple):
    committed: int
    rss: int
    descriptors: int


class Run:
    """Even places produce, and odd ones consume. The first two are never killed, so that leaks in them add up."""

    spare_descriptors = 2

    def __init__(self, kind: str, settings: Settings) -> None:
        self.kind, self.settings, self.random = kind, settings, random.Random(settings.seed)
        self.name = f"stress-{os.getpid()}"
        largest = max(*settings.sizes, *workers.ALIKE)
        self.memory_limit = 8 * largest + 1024
        options = {"memory_limit": self.memory_limit, "shared_name": self.name, "temporary": True}
        options |= {"on_full": "drop_oldest"} if settings.drop_oldest else {}
        self.container = workers.create(kind, CAPACITY, **options)
        self.recorder, self.recorded = self.container.subscribe(depth=5) if kind == "Broadcast" else None, 0
        self.ledger = books.Ledger(settings.processes * settings.threads + 1, largest, settings.seed)
        self.pids: dict[int, int] = {}
        self.stopped: dict[int, float] = {}
        self.dying: set[int] = set()
        self.usage: list[Usage] = []
        self.kills = self.crashes = 0
        self.longest_stall = 0.0

    def _strands(self, place: int) -> range:
        return range(place * self.settings.threads, (place + 1) * self.settings.threads)

    def _strand(self, number: int, container: object) -> Strand:
        reader = SubscribingStrand if self.kind == "Broadcast" else LeasingStrand if self.settings.leases else Strand
        chance, variety = random.Random(self.random.random()), 0.01 if self.settings.fast_path else 1
        return reader(self.kind, container, self.ledger, number, self.settings.sizes, chance, variety)

    def _start(self, place: int) -> None:
        by_name, supervisor = self.random.random() < 0.5, os.getpid()
        self.ledger.counters[self._strands(place), books.READY] = 0
        if pid := os.fork():
            self.pids[place] = pid
            return
        try:
            die_with(supervisor)
            os.nice(10)  # or the supervisor hardly gets to run
            step = operator.methodcaller("consume" if place % 2 else "produce")
            container = shmstage.attach(self.name) if by_name else self.container
            workers.run([self._strand(number, container) for number in self._strands(place)], step)
        finally:
            os._exit(1)

    def _kill(self, place: int) -> None:
        os.kill(self.pids[place], signal.SIGKILL)
        self.stopped.pop(place, None)
        self.dying.add(place)

    def _reap(self, place: int, options: int = 0) -> bool:
        pid, status = os.waitpid(self.pids[place], options)
        if not pid:
            return False
        del self.pids[place]
        self.dying.remove(place)
        self.crashes += os.waitstatus_to_exitcode(status) != -signal.SIGKILL
        for strand in self._strands(place):
            self.ledger.excuse(strand)
        return True

    def _end(self, places: Iterable[int]) -> None:
        for place in places:
            self._kill(place)
            self._reap(place)

    def _replace_the_dead(self) -> None:
        """It waits for none, so that deaths overlap and a slow exit holds no other signal up."""
        for place in list(self.dying):
            if self._reap(place, os.WNOHANG):
                self._start(place)
                if self.kind == "Broadcast" and self.random.random() < 0.99:
                    self.container.size()  # finds a dead subscriber at once, or nearly all kills meet an idle stream

    def _harass(self) -> None:
        place, choice = self.random.randrange(self.settings.processes), self.random.random()
        spared = self.settings.spare_readers and place % 2
        if place in self.dying or not self.ledger.counters[self._strands(place)[0], books.READY]:
            return
        if choice < 0.1:
            os.kill(self.pids[place], signal.SIGSTOP)
            self.stopped.setdefault(place, time.monotonic() + self.random.random() * LONGEST_STOP)
        elif choice < 0.25 and not spared:
            os.kill(self.pids[place], signal.SIGINT)
        elif place >= 2 and not spared:
            self._kill(place)
            self.kills += 1

    def _resume(self, now: float) -> None:
        for place in [place for place, due in self.stopped.items() if due <= now]:
            os.kill(self.pids[place], signal.SIGCONT)
            del self.stopped[place]

    def _sample(self) -> Usage:
        lasting = [psutil.Process(self.pids[place]) for place in (0, 1)]
        memory = [process.memory_info() for process in lasting]
        committed = Internals(self.container).committed_bytes()
        return Usage(committed, sum(each.rss - each.shared for each in memory), sum(p.num_fds() for p in lasting))

    def _record(self, most: int) -> None:
        """Reads a subscription with a depth, which must get or count every element."""
        with contextlib.suppress(TimeoutError):
            for _ in range(most if self.recorder else 0):
                self.ledger.check_whole(self.ledger.strands - 1, *self.recorder.get(True, timeout=0))
                self.recorded += 1

    def _supervise(self) -> None:
        start = moved = now = time.monotonic()
        delivered = 0
        while (now - start < self.settings.seconds or self.kills < self.settings.kills) and now - moved < 30:
            time.sleep(self.random.uniform(0, 2 * self.settings.interval))
            self._harass()
            self._replace_the_dead()
            self._record(2)
            self._resume(now := time.monotonic())
            if delivered != (delivered := self.ledger.total(books.DELIVERED)):
                moved = now
            self.longest_stall = max(self.longest_stall, now - moved)
            if now - start > SAMPLE_SECONDS * (len(self.usage) + 1):
                self.usage.append(self._sample())

    def _stop_readers_while_idle(self) -> None:
        """So that this last kill needs no excuse."""
        self._resume(float("inf"))
        end, delivered = time.monotonic() + 10, -1
        while delivered != (delivered := self.ledger.total(books.DELIVERED)) and time.monotonic() < end:
            time.sleep(0.5)
        self.ledger.counters[:, books.TAKING] = 0
        for subscriber, strand in itertools.product(range(self.ledger.strands), repeat=2):
            self.ledger.pass_over(subscriber, strand, self.ledger.counters[strand, books.NEXT])

    def _leaks(self) -> list[str]:
        time.sleep(0.2)  # a worker's forked child may outlive it briefly
        problem = Internals(self.container).check()
        seen = Internals(self.container).snapshot()
        tickets = len(seen.tickets) - len(seen.of_kind(_core.TICKET_LAST_CONSUMER))  # which is meant to stay
        left = {"bytes": seen.nbytes, "views": seen.views, "tickets": tickets, "peers": len(seen.peers) - 1}
        leaks = [f"{count} {what}" for what, count in left.items() if count] + [problem] * bool(problem)
        self.container.detach()
        if any(info.shared_name == self.name for info in shmstage.list_containers()):
            leaks.append("the segment")
        early, late = self.peaks()
        slack = Usage(self.memory_limit * 2, 8 << 20, self.spare_descriptors)
        return leaks + [name for name, a, b, c in zip(Usage._fields, early, late, slack, strict=True) if b > a + c]

    def peaks(self) -> list[Usage]:
        """Of the first and of the second half."""
        middle = len(self.usage) // 2
        halves = self.usage[: middle + 1], self.usage[middle:]
        return [Usage(*map(max, zip(*half, strict=True))) for half in halves]

    def _missing(self) -> tuple[int, int]:
        """Of the elements whose insert returned: how many went with a reader that was cut short, and how many else."""
        ledger = self.ledger
        if self.kind == "Broadcast":
            return 0, ledger.total(books.SKIPPED)
        unseen, leased, settling = (
            ledger.count(books.ACKNOWLEDGED, state) for state in (books.NOT_SEEN, books.LEASED, books.SETTLING)
        )
        missing = max(unseen + leased + settling - self.container.stats().dropped, 0)
        excused = min(settling if self.settings.leases else unseen, ledger.total(books.EXCUSED), missing)
        return excused, missing - excused

    def _miscounted(self) -> int:
        """By how much the counts of dropped or missed elements differ from what the books allow."""
        info = self.container.stats()
        if self.recorder:
            with self.recorder:
                self._record(5)
            return abs(info.total_in - self.recorded - self.recorder.missed)
        outcomes, states = (books.ACKNOWLEDGED, books.UNKNOWN), (books.NOT_SEEN, books.LEASED, books.SETTLING)
        return max(info.dropped - sum(itertools.starmap(self.ledger.count, itertools.product(outcomes, states))), 0)

    def facts(self) -> dict[str, object]:
        early, late = self.peaks()
        return {
            "kills": self.kills,
            "delivered": self.ledger.total(books.DELIVERED),
            "longest stall": f"{self.longest_stall:.3f} s",
            "committed MB, by half": f"{early.committed / 1e6:.1f}, {late.committed / 1e6:.1f}",
            "RSS MB, by half": f"{early.rss / 1e6:.1f}, {late.rss / 1e6:.1f}",
            "descriptors, by half": f"{early.descriptors}, {late.descriptors}",
        }

    def report(self) -> tuple[dict[str, object], dict[str, object]]:
        """What happened, and what must be nothing."""
        try:
            for place in range(self.settings.processes):
                self._start(place)
            self._supervise()
            self._end(self.dying | set(range(0, self.settings.processes, 2)))
            self._stop_readers_while_idle()
        finally:
            self._end(list(self.pids))
        last = self._strand(self.ledger.strands - 1, self.container)
        for _ in range(100 * self.container.stats().size):  # some leases are aborted
            if self.container.size():
                last.take(1, 1)
                last.check_held()
        miscounted = self._miscounted()
        total, (excused, lost) = self.ledger.total, self._missing()
        redelivered, seen = self.container.stats().redelivered, Internals(self.container).snapshot()
        facts = self.facts() | {
            "cut short just after an ack" if self.settings.leases else "died with their reader": excused
        }
        faults = {
            "lost": lost,
            "doubled": total(books.DOUBLED),
            "torn": total(books.TORN),
            "reordered": total(books.REORDERED),
            "refused, yet delivered": self.ledger.count(books.REFUSED, books.DONE),
            "dropped or missed, miscounted": miscounted,
            "crashed": self.crashes,
            "leaked": ", ".join(self._leaks()) or 0,
        }
        if self.settings.drop_oldest:
            facts["dropped"] = seen.dropped
        if self.settings.leases:
            facts["redelivered"], faults["attempts miscounted"] = redelivered, total(books.MISCOUNTED)
        if self.settings.fast_path:
            shares = seen.fast_path_puts / seen.total_in, seen.fast_path_gets / seen.total_out
            facts["puts and gets on the fast path"] = "{:.0%}, {:.0%}".format(*shares)
            faults["mostly missed the fast path"] = int(min(shares) < 0.5)
        return facts, faults
