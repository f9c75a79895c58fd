"""A run that is saved, loaded and copied at any point yields what one that is never interrupted does."""

import contextlib
import copy
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shmstage
from shmstage import Loader
from shmstage._loader import integrations
from shmstage._loader.integrations import Caller
from tests.loader.datasets import Buckets, Counting, Noisy


class Stateful:
    """Each iter() starts over, unless a state has just been loaded."""

    done = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        return self.numbers_after(start)

    def numbers_after(self, start):
        for self.done in range(start + 1, 11):
            yield self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Continuing:
    """Each iter() goes on where the last was left, and set_epoch moves it."""

    done = 0

    def __iter__(self):
        while True:
            self.done += 1
            yield self.done
            if not self.done % 10:
                return

    def set_epoch(self, epoch):
        self.done += 100 * epoch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


LOADERS = {
    "seed": lambda: Loader(Noisy(10), 3, True, seed=1),
    "shard": lambda: Loader(Noisy(20), 3, True, shard=(1, 2)),
    "lengths": lambda: Loader(Noisy(10), batch_sampler=shmstage.LengthBatches([1, 2] * 5, 5, seed=1), seed=1),
    "late draws": lambda: Loader(Noisy(64), 20, sampler=Buckets(), seed=1),
    "generator": lambda: Loader(range(10), 3, True, generator=np.random.default_rng(1)),
    "stream": lambda: Loader(Counting(10), 3),
    "stream with a state": lambda: Loader(Stateful(), 3),
}
STEPS = st.sampled_from(["iter", "next", "next", "next", "finish", "break", "cycle"]) | st.integers(0, 3)
INTERRUPTIONS = st.sampled_from(["save", "load", "load twice", "load after reading ahead", "copy", "use a copy"])


def called_by(**doing):
    return mock.patch.object(integrations, "caller", lambda loader: Caller(**doing))


def plain(batch):
    return [plain(part) for part in batch] if isinstance(batch, list | tuple) else np.asarray(batch).tolist()


class Run:
    """A training loop. A number as a step is a call of set_epoch."""

    def __init__(self, make):
        self.make, self.loader = make, make()
        self.iterator, self.is_in_a_pass, self.seen = None, False, []

    def step(self, step):
        if isinstance(step, int):
            self.loader.set_epoch(step)
            self.iterator, self.is_in_a_pass = None, False
        elif step == "iter":
            self.iterator, self.is_in_a_pass = iter(self.loader), True
        elif step == "break":
            self.iterator = None
        elif self.iterator is None:
            pass
        elif step == "next":
            self.seen.append(batch := plain(next(self.iterator, "end")))
            if batch == "end":
                self.iterator, self.is_in_a_pass = None, False
        else:
            self.seen.append(plain(list(self.iterator)))
            self.iterator, self.is_in_a_pass = None, False
            if step == "cycle":
                with called_by(is_cycling=True):
                    self.step("iter")

    def interrupt(self, how):
        if how == "save":
            self.loader.state_dict()
        elif how == "use a copy":
            clone = copy.copy(self.loader)
            assert clone.state_dict() == self.loader.state_dict()
            clone.set_epoch(9)
            if clone.generator is None and not isinstance(clone.dataset, Stateful):  # a shallow copy shares those
                list(clone)
        elif how == "copy":
            self.loader = copy.copy(self.loader) if self.iterator is None else self.loader
        else:
            self.restart(how)

    def restart(self, how):
        state = self.loader.state_dict()
        if how == "load after reading ahead" and self.iterator is not None:
            with contextlib.suppress(StopIteration):
                next(self.iterator)
                self.loader._shmstage.position.latest.is_read_ahead = True
                state = self.loader.state_dict()
        for _ in range(1 + (how == "load twice")):
            self.loader = self.make()
            self.loader.load_state_dict(json.loads(json.dumps(state)))
            state = self.loader.state_dict()
        if self.is_in_a_pass:
            resumed = iter(self.loader)
            self.iterator = None if self.iterator is None else resumed


@pytest.mark.parametrize("kind", LOADERS)
@settings(max_examples=150)
@example([("cycle", "load"), ("next", "load after reading ahead"), ("cycle", "load twice")])
@given(st.lists(st.tuples(STEPS, st.none() | INTERRUPTIONS), max_size=20))
def test_no_interruption_changes_what_a_run_yields(kind, program):
    whole, interrupted = Run(LOADERS[kind]), Run(LOADERS[kind])
    for step, how in [("iter", None), *program, ("finish", None), ("iter", None), ("finish", None)]:
        whole.step(step)
        interrupted.step(step)
        if how:
            interrupted.interrupt(how)
    assert interrupted.seen == whole.seen


@pytest.mark.parametrize("kind", ["seed", "shard", "lengths", "late draws"])
def test_each_cycle_has_draws_of_its_own_and_leaves_the_next_epoch_as_it_is(kind):
    cycled, plainly = Run(LOADERS[kind]), Run(LOADERS[kind])
    for step in ["iter", "cycle", "cycle", "finish"] * 3:
        cycled.step(step)
    for step in ["iter", "finish"] * 3:
        plainly.step(step)
    assert len(set(map(repr, cycled.seen))) == 9 and cycled.seen[::3] == plainly.seen


@pytest.mark.parametrize("kind", [Continuing, Stateful])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}])
@pytest.mark.parametrize("then", [[1], ["iter"], [1, "iter", "next", "break", 2], ["iter", "break", "iter"]])
def test_a_stream_that_is_saved_after_a_break_goes_on_as_it_would_have(kind, workers, then):
    whole, interrupted = (Run(lambda: Loader(kind(), 2, **workers)) for _ in range(2))
    for run in (whole, interrupted):
        for step in ["iter", "next", "next", "break", *then]:
            run.step(step)
        if run is interrupted:
            run.restart("load twice")
        for step in ["iter"] * (run.iterator is None) + ["finish"]:
            run.step(step)
    assert interrupted.seen == whole.seen
