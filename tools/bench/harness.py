"""Running trials: each in a fresh process, contenders in shuffled turns, and the medians at the end."""

import dataclasses
import multiprocessing
import random
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import distance

FORK = multiprocessing.get_context("fork")
TRIAL_SECONDS = 1.0
PATIENCE = 600
Figures = dict[str, float]
"""What one trial measured, by unit. The first is what contenders are compared on."""


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    contenders: dict[str, Callable[[], Figures]]  # the first is compared with the others
    lower_is_better: bool = False
    by_distance: bool = False  # trials between near and between far cores are also reported apart
    rounds: int = 1  # it has this many times the usual number of trials


class Worker:
    """A forked process. `prepare` runs in it once, and returns the function that serves each request."""

    def __init__(self, prepare: Callable[[], Callable[[Any], Any]]) -> None:
        self._pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs, prepare))
        self.process.start()
        theirs.close()

    @staticmethod
    def _serve(pipe: Connection, prepare: Callable[[], Callable[[Any], Any]]) -> None:
        try:
            serve = prepare()
            pipe.send(None)
            while (request := pipe.recv()) is not None:
                pipe.send(serve(request))
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc()))

    def ask(self, request: Any) -> None:
        self._pipe.send(request)

    def answer(self) -> Any:
        if self._pipe not in wait([self._pipe, self.process.sentinel], PATIENCE):
            raise RuntimeError("a process died or hung")
        if isinstance(answer := self._pipe.recv(), RuntimeError):
            raise answer
        return answer

    def stop(self) -> None:
        if self.process.is_alive():
            self._pipe.send(None)
        self.process.join(10)
        self.process.kill()


class Pass(NamedTuple):
    count: int
    seconds: float
    cpu_seconds: float


def _timed(prepare: Callable[[], Callable[[int], object]]) -> Callable[[int], tuple[float, float, float]]:
    work = prepare()

    def serve(count: int) -> tuple[float, float, float]:
        start, cpu = time.monotonic(), time.process_time()
        work(count)
        return start, time.monotonic(), time.process_time() - cpu

    return serve


def passes(sides: Sequence[Callable[[], Callable[[int], object]]], unit: int) -> tuple[Pass, Pass]:
    """The first pass, over cold memory, and a warm one of about TRIAL_SECONDS.

    Each side is a process. All are given the same count, a multiple of `unit`, and start with nothing in flight.
    """
    workers = [Worker(lambda side=side: _timed(side)) for side in sides]

    def run(count: int) -> Pass:
        for worker in workers:
            worker.ask(count)
        starts, ends, cpus = zip(*(worker.answer() for worker in workers), strict=True)
        return Pass(count, max(ends) - min(starts), sum(cpus))

    try:
        for worker in workers:
            worker.answer()
        cold, warm = run(unit), run(unit)
        while warm.seconds < TRIAL_SECONDS / 10:
            warm = run(4 * warm.count)
        return cold, run(max(round(warm.count * TRIAL_SECONDS / warm.seconds / unit), 2) * unit)
    finally:
        for worker in workers:
            worker.stop()


def isolated(trial: Callable[[], Figures]) -> Figures:
    worker = Worker(lambda: lambda _: trial())
    try:
        worker.answer()
        worker.ask(True)
        return worker.answer()
    finally:
        worker.stop()


def measure(case: Case, repeats: int) -> dict[str, dict[str, Any]]:
    """Per contender: the median of each figure and the range of the first, or why it has none."""
    trials: dict[str, list[Figures]] = {name: [] for name in case.contenders}
    places: dict[str, list[str | None]] = {name: [] for name in case.contenders}
    failures: dict[str, str] = {}
    for _ in range(repeats):
        for name, trial in random.sample(list(case.contenders.items()), len(trials)):  # a host's modes come by turns
            try:
                if name not in failures:
                    figures, place = _placed(trial) if case.by_distance else (isolated(trial), None)
                    trials[name].append(figures)
                    places[name].append(place)
            except RuntimeError as error:
                failures[name] = str(error).strip().splitlines()[-1]
    return {
        name: {"failed": failures[name]} if name in failures else _summary(trials[name], places[name])
        for name in trials
    }


def _placed(trial: Callable[[], Figures]) -> tuple[Figures, str | None]:
    before, figures, after = distance.nanoseconds(), isolated(trial), distance.nanoseconds()
    return figures | {"ns between the cores": (before + after) / 2}, distance.placement(before, after)


def _summary(trials: list[Figures], places: list[str | None]) -> dict[str, Any]:
    firsts = [next(iter(trial.values())) for trial in trials]
    medians = {unit: statistics.median(trial[unit] for trial in trials) for unit in trials[0]}
    summary = {"median": statistics.median(firsts), "least": min(firsts), "most": max(firsts), "figures": medians}
    for place in filter(None, places):
        there = [first for first, found in zip(firsts, places, strict=True) if found == place]
        summary[place] = {"median": statistics.median(there), "trials": len(there)}
    return summary
