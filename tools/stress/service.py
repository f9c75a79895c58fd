"""A run of a Service: its producers are clients that check each reply, and its consumers are servers."""

import concurrent.futures
import contextlib
import random
import time
from typing import Any

import ledger as books
import numpy as np
from supervisor import Run
from workers import Strand

import shmstage
from shmstage._broker import names

PATIENCE = 20  # seconds, after which a request counts as unanswered


class ServiceStrand(Strand):
    def _request(self) -> Any:
        number = int(self.own[books.NEXT]) * self.ledger.strands + self.number
        self.own[books.NEXT] += 1
        size = self.random.randint(0, self.random.choice(self.sizes))
        return np.array([number, size]), self.ledger.payload(number, size)

    def _check(self, request: Any, reply: Any) -> None:
        self.own[books.REORDERED] += reply[0].tolist() != request[0].tolist()
        self.ledger.check_whole(self.number, *reply)
        self.ledger.record_arrival(self.number, int(reply[0][0]), {})

    def produce(self) -> None:
        requests = [self._request() for _ in range(self.random.choice((1, 1, 5)))]
        try:
            if self.chance(0.1):
                with contextlib.suppress(TimeoutError):
                    self._check(requests[0], self.container.call(requests[0], 0.0002))
            elif len(requests) == 1:
                self._check(requests[0], self.container.call(requests[0], PATIENCE))
            else:
                futures = list(map(self.container.submit, requests))
                for request, future in zip(requests, futures, strict=True):
                    if not (self.chance(0.1) and future.cancel()):
                        self._check(request, future.result(PATIENCE))
        except (TimeoutError, concurrent.futures.TimeoutError):
            self.own[books.SKIPPED] += 1

    def consume(self) -> None:
        self.own[books.READY] = 1
        self.container.serve(lambda same: same, max_batch_size=self.random.choice((None, 4)))


class ServiceRun(Run):
    spare_descriptors = 256  # a server keeps a dead client's queue open for up to half a second

    def _strand(self, number: int, container: object) -> Strand:
        chance = random.Random(self.random.random())
        return ServiceStrand(self.kind, container, self.ledger, number, self.settings.sizes, chance, 1)

    def _replace_the_dead(self) -> None:
        had_dead = bool(self.dying)
        super()._replace_the_dead()
        if had_dead and self.random.random() < 0.9:
            self.container.size()  # finds a dead server at once, or most kills would meet clients that wait for that

    def _settle(self) -> None:
        """The clients that are never killed get an answer to what they last asked."""
        self._resume(float("inf"))
        self._end(list(self.dying))
        end, asked = time.monotonic() + 2 * PATIENCE, self.ledger.counters[self._strands(0), books.NEXT].copy()
        while (self.ledger.counters[self._strands(0), books.NEXT] == asked).any() and time.monotonic() < end:
            time.sleep(0.01)

    def report(self) -> tuple[dict[str, object], dict[str, object]]:
        earlier = set(names.own_files().containers)
        try:
            for place in range(self.settings.processes):
                self._start(place)
            self._supervise()
            self._settle()
        finally:
            self._end(list(self.pids))
        redelivered, total, begun = self.container.stats().redelivered, self.ledger.total, []
        self.container.close()
        self.container.serve(begun.append)
        leaks = self._leaks()
        shmstage.gc()
        leaks += ["queues of replies"] * bool(set(names.own_files().containers) - earlier)
        faults = {
            "lost": total(books.SKIPPED),
            "doubled": total(books.DOUBLED),
            "torn": total(books.TORN),
            "another's reply": total(books.REORDERED),
            "begun for the dead": len(begun),
            "crashed": self.crashes,
            "leaked": ", ".join(leaks) or 0,
        }
        return self.facts() | {"redelivered": redelivered}, faults
