"""What both loaders hold: their position, and how a pass begins, with which seeds and workers."""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable
from typing import Any

from shmstage._base import torch_internals
from shmstage._base.errors import CancelledError, warn_caller
from shmstage._loader import integrations
from shmstage._loader.integrations import datapipes
from shmstage._loader.integrations.carried_options import EpochCounter
from shmstage._loader.iterators import ParallelIterator, PassIterator
from shmstage._loader.order import randomness
from shmstage._loader.order.draws import Draws, FromGenerators, FromSeed
from shmstage._loader.order.position import Pass, Phase, Position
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
        self._pipe_seeds = datapipes.PipeSeeds()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": type(None), "_pipe_seeds": datapipes.PipeSeeds()}

    def copy(self, counter: EpochCounter) -> Core:
        self._fix_order()
        clone = copy.copy(self)
        clone.position = self.position.copy(counter)
        return clone

    def begin(self, loader: Any, plan: Plan, pool: Pool | None) -> PassIterator:
        """Makes the iterator of the next pass. `pool` has the persistent workers of the last."""
        called_at = time.monotonic()
        _check(plan)
        if plan.persistent_workers and (running := self._running()) is not None:
            running.end(CancelledError("a newer iterator has taken over this loader's persistent workers"))
        current = self._next_pass(loader, plan)
        is_resumed = current.phase is Phase.RESUMED
        if pool and (is_resumed or not plan.can_reuse(pool)):
            pool.stop()
            pool = None
        if is_new := not pool and not is_resumed:
            self.position.forget_base_seed()
        draws = self._draws(plan, current)
        schedule = plan.schedule(draws, resumable=self._resumable, afresh=is_new and bool(plan.num_workers))
        iterator: PassIterator
        if plan.num_workers:
            pool = self._reuse(plan, draws, pool) if pool else self._start_workers(plan, draws, schedule)
            iterator = ParallelIterator(plan, current, schedule, pool)
        else:
            iterator = self._in_process(plan, draws, schedule)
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
            samplers.set_epoch(current.epoch if current.order.sampler_epoch is None else current.order.sampler_epoch)
        if samplers.seeded is not None and not samplers.seeded.counts_epochs:
            samplers.seeded.set_epoch(current.number)
            self.position.counter.upcoming = current.epoch + 1
        return current

    def _draws(self, plan: Plan, current: Pass) -> Draws:
        is_pipe = datapipes.is_iterable_pipe(plan.dataset)
        if plan.options.seed is not None:
            return FromSeed(plan.samplers, current, is_pipe, plan.options.seed)
        return FromGenerators(
            plan.samplers,
            current,
            is_pipe,
            generator=plan.generator,
            as_torch=plan.draws_as_torch,
            has_sampler=not plan.stream,
            resumable=self._resumable,
            used_seeds=self.position.loaded_seeds or frozenset(),
            draw_pipe_seed=self._pipe_seeds.draw,
        )

    def _in_process(self, plan: Plan, draws: Draws, schedule: Schedule) -> PassIterator:
        draws.at_iter()
        datapipes.apply_seed(plan.dataset, draws.current.seeds.pipe)
        datapipes.apply_sharding(plan.dataset, datapipes.rank_and_world(plan.dataset), 0, 1)
        if draws.current.is_drawn or not draws.is_order_late:
            schedule.fix_order()
        iterator: PassIterator = plan.in_process(draws.current, schedule, resumable=self._resumable)
        return iterator

    def _start_workers(self, plan: Plan, draws: Draws, schedule: Schedule) -> Pool:
        draws.at_iter()
        if not draws.is_order_late:
            schedule.fix_order()
        job, limit = self._job(plan, draws.current), plan.options.memory_limit
        pool = Pool(job, plan.multiprocessing_context, limit, plan.pinning, take_turns=plan.takes_turns)
        self._epoch_at_fork = _epoch_attribute(plan.dataset)
        draws.after_workers_start()
        return pool

    def _reuse(self, plan: Plan, draws: Draws, pool: Pool) -> Pool:
        draws.for_reused_workers()
        current = draws.current
        pool.begin_round(current.dataset_epoch, current.seeds.pipe)
        if pool.supervisor.has_outdated_tensors():
            warn_caller(
                f"a tensor has been changed in place, {_STALE}. Call share_memory_() on it before the first epoch."
            )
        known_to_workers = self._epoch_at_fork if current.dataset_epoch is None else current.dataset_epoch
        if self._resumable and _epoch_attribute(plan.dataset) not in (None, known_to_workers):
            warn_caller(f"the dataset's epoch has been set, {_STALE}. Call the loader's set_epoch, which reaches them.")
        return pool

    def _job(self, plan: Plan, current: Pass) -> Job:
        assert current.seeds.base is not None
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
            base_seed=current.seeds.base,
            salt=plan.salt(current) if current.phase is Phase.RESUMED else None,
            dataset_epoch=current.dataset_epoch,
            pipe_seed=current.seeds.pipe,
            pipe_ranks=datapipes.rank_and_world(plan.dataset),
            stream_states=current.cursor.states,
        )

    def set_epoch(self, plan: Plan, epoch: int) -> None:
        plan.samplers.set_epoch(epoch)
        self.position.set_epoch(plan.rules, epoch)
        if _tell_dataset(plan.dataset, epoch):
            self.position.note_dataset_epoch(epoch)

    def _fix_order(self) -> None:
        """Has a running iterator draw its order if it has not yet, so that its position can be known."""
        running, latest = self._running(), self.position.latest
        if running is not None and not latest.is_drawn and latest.phase is not Phase.LOADED:
            running.schedule.fix_order()

    def state_dict(self, loader: Any, plan: Plan) -> dict[str, Any]:
        self._fix_order()
        caller = integrations.caller(loader)
        saved = self.position.to_save(plan.rules, caller)
        if not saved.is_drawn:
            saved = saved.copy(order=saved.order._replace(generators=plan.samplers.generator_states(), rank=plan.rank))
        elif plan.is_finished(saved):
            saved = saved.copy(cursor=saved.cursor._replace(finished=True))
        if self.position.latest.phase is not Phase.LOADED:
            # Lightning does not save the global generators, though the orders of later epochs depend on them.
            generators = plan.generators_to_save(saved) if caller.epoch is None else randomness.global_states()
            saved = saved.copy(random_at_save=generators)
        return states.dump(saved, plan.compared())

    def load_state_dict(self, plan: Plan, state: Any) -> None:
        saved = states.parse(state, plan.compared(), plan.samplers)
        plan.samplers.restore_generators(saved.order.generators or [])
        if not saved.is_drawn:
            plan.samplers.set_epoch(saved.order.sampler_epoch)
        if saved.random_at_save and rank_of_process()[1] == 1:  # or else every rank would get one rank's generators
            randomness.restore_globals(saved.random_at_save)
        self.position.load(saved)
        _tell_dataset(plan.dataset, saved.dataset_epoch)


def _check(plan: Plan) -> None:
    """Refuses a sampler that does not fit the dataset, and warns of options that have no effect."""
    if plan.samplers.seeded is not None:
        plan.samplers.seeded.require_fit(plan.dataset)
    for name, timeout in (("timeout", plan.timeout), ("worker_timeout", plan.options.worker_timeout)):
        if timeout and not plan.num_workers:
            warn_caller(f"{name} has no effect with num_workers=0, where nothing is waited for.", UserWarning)
    if plan.options.num_threads > 1 and not plan.can_use_threads:
        warn_caller("num_threads has no effect on a dataset whose __getitems__ loads whole batches.", UserWarning)


def _tell_dataset(dataset: Any, epoch: int | None) -> bool:
    if is_told := epoch is not None and callable(getattr(dataset, "set_epoch", None)):
        dataset.set_epoch(epoch)
    return is_told


def _epoch_attribute(dataset: Any) -> int | None:
    epoch = getattr(dataset, "__dict__", {}).get("epoch")
    return epoch if type(epoch) is int and hasattr(dataset, "set_epoch") else None
