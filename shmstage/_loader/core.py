"""What both loaders hold: their position, and how a pass begins, with which seeds and workers."""

from __future__ import annotations

import contextlib
import copy
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage._base import torch_internals
from shmstage._base.errors import CancelledError, warn_caller
from shmstage._loader import integrations
from shmstage._loader.integrations import datapipes
from shmstage._loader.iterators import IndexedIterator, ParallelIterator, PassIterator, StreamIterator
from shmstage._loader.order import randomness
from shmstage._loader.order.position import EpochCounter, Pass, Phase, Position
from shmstage._loader.order.sampling import rank_of_process
from shmstage._loader.order.schedule import Schedule
from shmstage._loader.plan import Plan
from shmstage._loader.resume import state as states
from shmstage._loader.stats import CacheWatch, LoaderStats
from shmstage._loader.workers.pool import Pool
from shmstage._loader.workers.worker import Job

_STALE = "and persistent workers have a copy of the dataset from before"


class Core:
    """A loader's position and running pass.

    It does not refer to the loader, so that dropping one ends its workers at once.

    Args:
        resumable: If false, the loader has no state_dict, and nothing is recorded for one.
    """

    def __init__(self, counter: EpochCounter, *, resumable: bool) -> None:
        self.position, self._resumable = Position(counter), resumable
        self.stats, self._cache_watch = LoaderStats(), CacheWatch()
        self._epoch_at_fork: int | None = None  # the dataset's own attribute, when the workers started
        self._running: Callable[[], PassIterator | None] = type(None)
        self._seed_group: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": type(None), "_seed_group": None}

    def copy(self, counter: EpochCounter) -> Core:
        self._fix_order()
        clone = copy.copy(self)
        clone.position = self.position.copy(counter)
        return clone

    def begin(self, loader: Any, plan: Plan, pool: Pool | None) -> PassIterator:
        """Makes the iterator of the next pass. `pool` has the persistent workers of the last."""
        called_at, samplers = time.monotonic(), plan.samplers
        if samplers.seeded is not None:
            samplers.seeded.require_fit(plan.dataset)
        for name, timeout in (("timeout", plan.timeout), ("worker_timeout", plan.options.worker_timeout)):
            if timeout and not plan.num_workers:
                warn_caller(f"{name} has no effect with num_workers=0, where nothing is waited for.", UserWarning)
        if plan.options.num_threads > 1 and not plan.can_use_threads:
            warn_caller("num_threads has no effect on a dataset whose __getitems__ loads whole batches.", UserWarning)
        if plan.persistent_workers and (running := self._running()) is not None:
            running.end(CancelledError("a newer iterator has taken over this loader's persistent workers"))
        current = self._next_pass(loader, plan)
        is_resumed = current.phase is Phase.RESUMED
        if pool and (is_resumed or not _can_go_on(pool, plan)):
            pool.stop()
            pool = None
        if not pool and not is_resumed:
            current.draws.base_seed = None
        if plan.stream:
            _prepare_stream(plan, current, afresh=bool(plan.num_workers) and not pool and not is_resumed)
        schedule = None if plan.stream else Schedule(samplers, current, plan.options.seed, self._resumable)
        iterator: PassIterator
        if plan.num_workers:
            pool = self._reuse(plan, current, schedule, pool) if pool else self._start_workers(plan, current, schedule)
            iterator = ParallelIterator(plan, current, schedule, pool)
        else:
            iterator = self._in_process(plan, current, schedule)
        self._running, self.stats = weakref.ref(iterator), iterator.stats
        iterator.cache_watch = self._cache_watch if plan.uses_the_runs_cache else None
        self.stats.first_batch_seconds = time.monotonic() - called_at
        return iterator

    def _next_pass(self, loader: Any, plan: Plan) -> Pass:
        """Begins the next pass, and tells the samplers that would not know its epoch."""
        is_affected = self._resumable or plan.options.seed is not None
        caller, samplers = integrations.caller(loader) if is_affected else integrations.Caller(), plan.samplers
        current = self.position.begin(plan.rules, caller, samplers.epoch())
        if self.position.overrules(caller):
            samplers.set_epoch(current.epoch if current.draws.sampler_epoch is None else current.draws.sampler_epoch)
        if samplers.seeded is not None and not samplers.seeded.counts_epochs:
            samplers.seeded.set_epoch(current.number)
            self.position.counter.upcoming = current.epoch + 1
        return current

    def _in_process(self, plan: Plan, current: Pass, schedule: Schedule | None) -> PassIterator:
        self._draw_seeds(plan, current, schedule)
        datapipes.apply_seed(plan.dataset, current.draws.pipe_seed)
        datapipes.apply_sharding(plan.dataset, datapipes.rank_and_world(plan.dataset), 0, 1)
        if not schedule:
            return StreamIterator(plan, current, resumable=self._resumable)
        if current.is_drawn or not plan.draws_as_torch:  # torch's loader leaves it to the first next()
            schedule.draw_first()
        return IndexedIterator(plan, current, schedule)

    def _start_workers(self, plan: Plan, current: Pass, schedule: Schedule | None) -> Pool:
        """Starts the workers. torch does so between two calls of iter() on the sampler, and uses the second."""
        has_new_seeds = current.draws.base_seed is None
        self._draw_seeds(plan, current, schedule)
        if schedule and not plan.draws_as_torch:
            schedule.draw_first()
        # Unless they take turns, what a worker's own generators draw for a batch would differ from run to run.
        context, limit, turns = plan.multiprocessing_context, plan.options.memory_limit, plan.stream or plan.in_order
        pool = Pool(self._job(plan, current), context, limit, plan.pinning, take_turns=turns)
        self._epoch_at_fork = _epoch_attribute(plan.dataset)
        if schedule and plan.draws_as_torch:
            schedule.open()
        if has_new_seeds:
            self._draw_pipe_seed(plan, current)  # torch draws a second, which reaches no worker
        return pool

    def _reuse(self, plan: Plan, current: Pass, schedule: Schedule | None, pool: Pool) -> Pool:
        if schedule and plan.draws_as_torch:
            schedule.open()
        current.draws.pipe_seed = self._draw_pipe_seed(plan, current)
        pool.begin_round(current.dataset_epoch, current.draws.pipe_seed)
        if pool.supervisor.has_outdated_tensors():
            warn_caller(
                f"a tensor has been changed in place, {_STALE}. Call share_memory_() on it before the first epoch."
            )
        known_to_workers = self._epoch_at_fork if current.dataset_epoch is None else current.dataset_epoch
        if self._resumable and _epoch_attribute(plan.dataset) not in (None, known_to_workers):
            warn_caller(f"the dataset's epoch has been set, {_STALE}. Call the loader's set_epoch, which reaches them.")
        return pool

    def _draw_seeds(self, plan: Plan, current: Pass, schedule: Schedule | None) -> None:
        """Draws the seeds that a state has not brought, in the order of torch's draws."""
        draws, generator = current.draws, plan.generator
        if draws.pipe_seed is None:
            draws.pipe_seed = self._draw_pipe_seed(plan, current)
        if draws.base_seed is not None:
            return
        if plan.options.seed is not None:
            draws.base_seed = randomness.mixed(plan.options.seed, current.number, plan.samplers.rank)
            return
        if plan.draws_as_torch:
            if schedule:
                schedule.open()
            torch = sys.modules["torch"]
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        else:
            seed = int(generator.integers(2**63 - 1) if generator else np.random.randint(2**63 - 1))
        # A program that resumes without its random state draws the seeds of its first epochs again.
        draws.base_seed = randomness.mixed(seed, current.number) if seed in (self.position.loaded_seeds or ()) else seed

    def _draw_pipe_seed(self, plan: Plan, current: Pass) -> int | None:
        if not datapipes.is_iterable_pipe(plan.dataset):
            return None
        if plan.options.seed is not None:
            return randomness.mixed(plan.options.seed, current.number)
        self._seed_group = self._seed_group or datapipes.new_seed_group()
        return torch_internals.draw_pipe_seed(plan.generator if plan.draws_as_torch else None, self._seed_group)

    def _job(self, plan: Plan, current: Pass) -> Job:
        assert current.draws.base_seed is not None
        return Job(
            fetcher=plan.fetcher(),
            worker_init_fn=plan.worker_init_fn,
            num_workers=plan.num_workers,
            stream=plan.stream,
            resumable=self._resumable,
            tensors=plan.tensors,
            with_torch=torch_internals.is_loaded(),
            seeded=plan.options.seed is not None,
            may_be_replaced=not plan.stream and bool(plan.options.max_restarts or plan.options.max_errors),
            max_errors=plan.options.max_errors,
            base_seed=current.draws.base_seed,
            salt=_salt(plan, current) if current.phase is Phase.RESUMED else None,
            dataset_epoch=current.dataset_epoch,
            pipe_seed=current.draws.pipe_seed,
            pipe_ranks=datapipes.rank_and_world(plan.dataset),
            stream_states=current.cursor.states if plan.stream else (),
        )

    def set_epoch(self, plan: Plan, epoch: int) -> None:
        plan.samplers.set_epoch(epoch)
        self.position.set_epoch(plan.rules, epoch)
        self._tell_dataset(plan.dataset, epoch)

    def _tell_dataset(self, dataset: Any, epoch: int | None) -> None:
        if epoch is not None and callable(getattr(dataset, "set_epoch", None)):
            dataset.set_epoch(epoch)
            self.position.latest.dataset_epoch = epoch

    def _fix_order(self) -> None:
        """Has a running iterator draw its order if it has not yet, so that its position can be known."""
        running, latest = self._running(), self.position.latest
        if running is not None and running.schedule and not latest.is_drawn and latest.phase is not Phase.LOADED:
            running.schedule.draw_first()

    def state_dict(self, loader: Any, plan: Plan) -> dict[str, Any]:
        self._fix_order()
        caller = integrations.caller(loader)
        saved = self.position.to_save(plan.rules, caller)
        if not saved.is_drawn:
            saved.draws.generators, saved.draws.rank = plan.samplers.generator_states(), plan.rank
        elif not plan.stream and not saved.is_finished:
            with contextlib.suppress(TypeError, NotImplementedError):  # the sampler has no length
                saved.cursor = saved.cursor._replace(finished=saved.cursor.delivered >= plan.length())
        if self.position.latest.phase is not Phase.LOADED:
            saved.draws.random_now = _random_now(plan, saved, caller)
        return states.dump(saved, plan.compared())

    def load_state_dict(self, plan: Plan, state: Any) -> None:
        saved = states.parse(state, plan.compared(), plan.samplers)
        plan.samplers.restore_generators(saved.draws.generators or [])
        if not saved.is_drawn:
            plan.samplers.set_epoch(saved.draws.sampler_epoch)
        if saved.draws.random_now and rank_of_process()[1] == 1:  # ranks would all get one's state
            randomness.restore_globals(saved.draws.random_now)
        self.position.load(saved)
        self._tell_dataset(plan.dataset, saved.dataset_epoch)


def _can_go_on(pool: Pool, plan: Plan) -> bool:
    is_as_planned = pool.is_running() and pool.job.num_workers == plan.num_workers
    return is_as_planned and not (plan.stream and pool.supervisor.dead())


def _prepare_stream(plan: Plan, current: Pass, *, afresh: bool) -> None:
    cursor, draws, rank, workers = current.cursor, current.draws, plan.rank, max(plan.num_workers, 1)
    if draws.rank != rank and (consumed := cursor.delivered + cursor.to_discard):
        warn_caller(
            f"the state was saved by rank {draws.rank}, so rank {rank} loads and drops as many batches of its own "
            "iterable dataset. That is exact only if the dataset gives the same samples as before. "
            "Save each rank's state to avoid this."
        )
        cursor = cursor._replace(delivered=0, to_discard=consumed)
    if afresh or draws.rank != rank or len(cursor.states) != workers:
        cursor = cursor._replace(states=(None,) * workers, next_worker=0)
    current.cursor, draws.rank, draws.first_batch = cursor, rank, 0


def _salt(plan: Plan, resumed: Pass) -> int | None:
    """A number that sets the workers' draws apart, if workers have drawn from this base seed before the state."""
    cursor, out_of_order = resumed.cursor, 0 if plan.stream else len(resumed.cursor.also_delivered)
    drawn_in_earlier_passes = plan.persistent_workers and resumed.draws.base_seed in resumed.spent_seeds
    drawn_in_this_pass = not plan.stream and (cursor.delivered or out_of_order)
    if (drawn_in_earlier_passes or drawn_in_this_pass) and (plan.stream or plan.options.seed is None):
        return randomness.mixed(resumed.number, cursor.delivered, out_of_order)
    return None


def _epoch_attribute(dataset: Any) -> int | None:
    epoch = getattr(dataset, "__dict__", {}).get("epoch")
    return epoch if type(epoch) is int and hasattr(dataset, "set_epoch") else None


def _random_now(plan: Plan, saved: Pass, caller: integrations.Caller) -> dict[str, Any] | None:
    """The global generators, as far as later samples depend on them and nobody else saves them."""
    if caller.epoch is not None:  # Lightning saves none, though the next epochs' orders need them
        return randomness.global_states()
    if plan.stream and not plan.num_workers and saved.draws.global_random:
        now = randomness.global_states()
        return {name: now[name] for name in randomness.changed(saved.draws.global_random, now)}
    return None
