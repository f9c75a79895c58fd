"""A loader's life from epoch to epoch: where each begins, with which seeds and workers, and its saved state."""

from __future__ import annotations

import copy
import dataclasses
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage import _torch_internals as torch_internals
from shmstage._errors import CancelledError, InvalidArgumentError
from shmstage._loader import frameworks, pipes, randomness, sampling
from shmstage._loader.epoch import Epoch, IndexedEpoch, ParallelEpoch, StreamedEpoch
from shmstage._loader.pool import Pool
from shmstage._loader.schedule import STATE_ERRORS, Samplers, Schedule
from shmstage._loader.settings import Settings
from shmstage._loader.state import Position
from shmstage._loader.stats import LoaderStats
from shmstage._loader.worker import Job

SPENT_SEEDS_KEPT = 256  # a restarted program draws its first base seeds again, so the first ones matter


class Driver:
    """It holds no reference to its loader, so that dropping a loader ends its workers at once.

    Args:
        resumable: If false, the loader has no state_dict, and nothing is recorded for one.
    """

    def __init__(self, counter: sampling.EpochCounter, *, resumable: bool) -> None:
        self.counter, self._resumable = counter, resumable
        self.stats = LoaderStats()
        self._position = Position()  # of the latest epoch, or else of the one that is waiting to begin
        self._waiting = True  # `_position` has had no iterator
        self._loaded = False  # it comes from a state
        self._left = False  # set_epoch has been called since its iterator was made
        self._dataset_epoch: int | None = None  # what we last told the dataset
        self._epoch_at_fork: int | None = None  # the dataset's own attribute, when the workers started
        self._seeds_of_state: set[int] = set()
        self._running: Callable[[], Epoch | None] = type(None)
        self._seed_group: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": type(None), "_seed_group": None}

    def begin(self, loader: Any, settings: Settings, pool: Pool | None) -> Epoch:
        """`pool` has the persistent workers of the last epoch."""
        if settings.persistent_workers and (running := self._running()) is not None:
            running.end(CancelledError("a newer iterator has taken over this loader's persistent workers"))
        samplers = Samplers(settings)
        position = self._upcoming(loader, settings, samplers)
        if pool and (self._loaded or not pool.is_running() or (settings.stream and pool.dead())):
            pool.stop()
            pool = None
        if not self._loaded and not pool:
            position.base_seed = None
            position.places = [] if settings.num_workers else position.places
        self._position, self._waiting, self._left = position, False, False
        if samplers.seeded is not None and not samplers.seeded.counts_epochs:
            samplers.seeded.set_epoch(position.epoch)
        self.counter.upcoming = position.epoch + 1
        if self._dataset_epoch is not None:
            position.dataset_epoch = self._dataset_epoch
        for name, timeout in (("timeout", settings.timeout), ("worker_timeout", settings.options.worker_timeout)):
            if timeout and not settings.num_workers:
                warnings.warn(f"{name} has no effect with num_workers=0, where nothing is waited for.", stacklevel=3)

        schedule = None
        if settings.stream:
            self._prepare_stream(settings, position)
        else:
            schedule = Schedule(samplers, position, settings.options.seed, self.counter, self._resumable)
        if settings.num_workers:
            epoch = self._in_workers(settings, samplers, schedule, pool)
        else:
            epoch = self._in_process(settings, samplers, schedule)
        self._running, self.stats = weakref.ref(epoch), epoch.stats
        return epoch

    def _upcoming(self, loader: Any, settings: Settings, samplers: Samplers) -> Position:
        position = self._position
        lightning_epoch = frameworks.lightning_epoch(loader) if self._resumable else None
        if self._loaded and self._waiting:
            later = (samplers.epoch() or 0) > (position.sampler_epoch or 0) or self.counter.upcoming > position.epoch
            if position.finished and later:  # the sampler has been told of a later epoch than the state's
                self.counter.upcoming = max(self.counter.upcoming, position.epoch + 1)
                self._leave_loaded_epoch(settings, samplers)
            return self._position
        if self._loaded and lightning_epoch is not None and not position.asked and not self._left:
            return copy.deepcopy(position)  # after some checkpoints, Lightning drops its first iterator unused
        self._loaded = False
        if lightning_epoch is not None and self._waiting and not self._left:
            self.counter.upcoming = lightning_epoch
        return self._successor(settings)

    def _successor(self, settings: Settings) -> Position:
        """The position of the epoch that would begin now, if the latest is not to be resumed."""
        last = self._position
        following = Position(self.counter.upcoming, dataset_epoch=self._dataset_epoch, spent_seeds=last.spent_seeds)
        if last.begun and last.base_seed is not None and last.base_seed not in last.spent_seeds:
            following.spent_seeds = [*last.spent_seeds, last.base_seed][:SPENT_SEEDS_KEPT]
        # Like torch's, persistent workers keep the seed that they started with.
        if settings.persistent_workers and (settings.options.seed is None or settings.stream):
            following.base_seed = last.base_seed
        if not last.begun:
            following.places = last.places
        elif last.passed and (settings.persistent_workers or not settings.num_workers):
            following.places = [last.next_places.get(number) for number in range(len(last.places))]
        return following

    def _leave_loaded_epoch(self, settings: Settings, samplers: Samplers) -> None:
        position = self._position
        if position.finished and position.generators:
            # The sampler's generators are as the saved epoch began. Drawing it again brings them to its end.
            told, skipped = samplers.epoch(), dataclasses.replace(position, delivered=sys.maxsize)
            Schedule(samplers, skipped, settings.options.seed, self.counter, resumable=False).next_task()
            if told is not None:
                samplers.set_epoch(told)
        self._position = self._successor(settings)

    def _prepare_stream(self, settings: Settings, position: Position) -> None:
        rank = (sampling.process_rank() or (0, 1))[0]
        if position.rank != rank and (position.delivered or position.to_discard):
            warnings.warn(
                f"the state was saved by rank {position.rank}, so rank {rank} loads and drops as many batches of its "
                "own iterable dataset. That is exact only if the dataset gives the same samples as before. "
                "Save each rank's state to avoid this.",
                RuntimeWarning,
                stacklevel=4,
            )
            position.to_discard, position.delivered = position.to_discard + position.delivered, 0
        if position.rank != rank or not position.places:
            position.places, position.next_worker = [None] * max(settings.num_workers, 1), 0
        position.rank, position.first_batch = rank, 0

    def _in_process(self, settings: Settings, samplers: Samplers, schedule: Schedule | None) -> Epoch:
        position = self._position
        self._draw_seeds(settings, samplers, schedule)
        pipes.apply_seed(settings.dataset, position.pipe_seed)
        pipes.apply_sharding(settings.dataset, pipes.rank_and_world(settings.dataset), 0, 1)
        if not schedule:
            return StreamedEpoch(settings, position, resumed=self._loaded, resumable=self._resumable)
        if position.begun or not settings.draws_as_torch:  # torch's loader leaves it to the first next()
            schedule.draw_first()
        return IndexedEpoch(settings, position, schedule)

    def _in_workers(
        self, settings: Settings, samplers: Samplers, schedule: Schedule | None, pool: Pool | None
    ) -> Epoch:
        """torch starts its workers between two calls of iter() on the sampler, and uses the second."""
        position = self._position
        if pool:
            if schedule and settings.draws_as_torch:
                schedule.open()
            position.pipe_seed = self._draw_pipe_seed(settings)
            pool.begin_round(self._dataset_epoch, position.pipe_seed)
            self._warn_of_changes(settings, pool)
            return ParallelEpoch(settings, position, schedule, pool)
        is_new = position.base_seed is None
        self._draw_seeds(settings, samplers, schedule)
        if schedule and not settings.draws_as_torch:
            schedule.draw_first()
        pool, self._epoch_at_fork = Pool(self._job(settings), settings), _epoch_attribute(settings.dataset)
        if schedule and settings.draws_as_torch:
            schedule.open()
        if is_new:
            self._draw_pipe_seed(settings)  # torch draws a second, which reaches no worker
        return ParallelEpoch(settings, position, schedule, pool)

    def _warn_of_changes(self, settings: Settings, pool: Pool) -> None:
        """To the dataset, of which persistent workers have a copy from before."""
        stale = "and persistent workers have a copy of the dataset from before"
        if pool.has_outdated_tensors():
            message = f"a tensor has been changed in place, {stale}. Call share_memory_() on it before the first epoch."
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        known_to_workers = self._epoch_at_fork if self._dataset_epoch is None else self._dataset_epoch
        if self._resumable and _epoch_attribute(settings.dataset) not in (None, known_to_workers):
            message = f"the dataset's epoch has been set, {stale}. Call the loader's set_epoch, which reaches them."
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _draw_seeds(self, settings: Settings, samplers: Samplers, schedule: Schedule | None) -> None:
        """Those that a state has not brought, in the order of torch's draws."""
        position, generator = self._position, settings.generator
        if position.pipe_seed is None:
            position.pipe_seed = self._draw_pipe_seed(settings)
        if position.base_seed is not None:
            return
        if settings.options.seed is not None:
            position.base_seed = randomness.mixed(settings.options.seed, position.epoch, samplers.rank)
            return
        if settings.draws_as_torch:
            if schedule:
                schedule.open()
            torch = sys.modules["torch"]
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        else:
            seed = int(generator.integers(2**63 - 1) if generator else np.random.randint(2**63 - 1))
        # A program that resumes without its random state draws the seeds of its first epochs again.
        position.base_seed = randomness.mixed(seed, position.epoch) if seed in self._seeds_of_state else seed

    def _draw_pipe_seed(self, settings: Settings) -> int | None:
        if not pipes.is_iterable_pipe(settings.dataset):
            return None
        if settings.options.seed is not None:
            return randomness.mixed(settings.options.seed, self._position.epoch)
        self._seed_group = self._seed_group or pipes.new_seed_group()
        return torch_internals.draw_pipe_seed(settings.generator if settings.draws_as_torch else None, self._seed_group)

    def _job(self, settings: Settings) -> Job:
        position, seeded = self._position, settings.options.seed is not None
        assert position.base_seed is not None
        salt = None
        if self._loaded:
            drawn_in_earlier_epochs = settings.persistent_workers and position.base_seed in position.spent_seeds
            drawn_in_this_epoch = not settings.stream and (position.delivered or position.also_delivered)
            if (drawn_in_earlier_epochs or drawn_in_this_epoch) and (settings.stream or not seeded):
                salt = randomness.mixed(position.epoch, position.delivered, len(position.also_delivered))
        return Job(
            fetcher=settings.fetcher(),
            worker_init_fn=settings.worker_init_fn,
            num_workers=settings.num_workers,
            stream=settings.stream,
            resumable=self._resumable,
            tensors=settings.tensors,
            with_torch=torch_internals.is_loaded(),
            seeded=seeded,
            max_errors=settings.options.max_errors,
            base_seed=position.base_seed,
            salt=salt,
            dataset_epoch=self._dataset_epoch,
            pipe_seed=position.pipe_seed,
            pipe_ranks=pipes.rank_and_world(settings.dataset),
            places=position.places,
        )

    def set_epoch(self, settings: Settings, epoch: int) -> None:
        samplers = Samplers(settings)
        samplers.set_epoch(epoch)
        self._tell_dataset(settings, epoch)
        self.counter.upcoming = epoch
        if self._loaded and self._waiting:
            if epoch != self._position.epoch:
                self._leave_loaded_epoch(settings, samplers)
        else:
            self._left = True

    def _tell_dataset(self, settings: Settings, epoch: int | None) -> None:
        if epoch is not None and callable(getattr(settings.dataset, "set_epoch", None)):
            settings.dataset.set_epoch(epoch)
            self._dataset_epoch = epoch

    def state_dict(self, loader: Any, settings: Settings) -> dict[str, Any]:
        samplers, position = Samplers(settings), self._position
        running = self._running()
        if running is not None and running.schedule and not position.begun and not self._waiting:
            running.schedule.draw_first()
        trained = position.as_trained_on()
        if trained.delivered and frameworks.lightning_epoch_is_over(loader):
            told = None if position.sampler_epoch is None else position.sampler_epoch + 1
            position = dataclasses.replace(self._successor(settings), epoch=position.epoch + 1, sampler_epoch=told)
        elif position.passed or self._left or (self._waiting and not self._loaded):
            position = self._successor(settings)
        else:
            position = trained
            position.finished |= position.begun and not settings.stream and _is_all(position.delivered, settings)
        if not position.begun:
            position.generators = samplers.generator_states()
            position.rank = (sampling.process_rank() or (0, 1))[0] if settings.stream else samplers.rank
        if not (self._loaded and self._waiting):
            position.random_now = _random_now(loader, settings, position)
        return position.to_state(_compared_settings(settings, samplers))

    def load_state_dict(self, settings: Settings, state: Any) -> None:
        samplers = Samplers(settings)
        compared = _compared_settings(settings, samplers)
        position = Position.from_state(state, compared)
        _require_sound(position, settings)
        if state["version"] == 1:
            samplers.migrate(position)
        samplers.restore_generators(position.generators or [])
        if not position.begun and position.sampler_epoch is not None:
            samplers.set_epoch(position.sampler_epoch)
        if position.random_now and (sampling.process_rank() or (0, 1))[1] == 1:  # ranks would all get one's state
            randomness.restore_globals(position.random_now)
        self._tell_dataset(settings, position.dataset_epoch)
        self._position, self._waiting, self._loaded, self._left = position, True, True, False
        self.counter.upcoming = position.epoch
        self._seeds_of_state = {*position.spent_seeds, position.base_seed or 0}


def _epoch_attribute(dataset: Any) -> int | None:
    epoch = getattr(dataset, "__dict__", {}).get("epoch")
    return epoch if type(epoch) is int and hasattr(dataset, "set_epoch") else None


def _is_all(delivered: int, settings: Settings) -> bool:
    try:
        return delivered >= settings.length()
    except (TypeError, NotImplementedError):
        return False


def _random_now(loader: Any, settings: Settings, position: Position) -> dict[str, Any] | None:
    if frameworks.lightning_epoch(loader) is not None:  # which saves none, though the next epochs' orders need them
        return randomness.global_states()
    if settings.stream and not settings.num_workers and position.global_random:
        now = randomness.global_states()
        return {name: now[name] for name in randomness.changed(position.global_random, now)}
    return None


def _require_sound(position: Position, settings: Settings) -> None:
    try:
        if position.first_draw is not None and position.first_draw.keys() != {"global", "own"}:
            raise ValueError("its first draw is incomplete")
        for states in (position.global_random, position.random_now, (position.first_draw or {}).get("global")):
            with randomness.borrowed(randomness.restore_globals, states or {}):
                pass
        if position.places and len(position.places) != max(settings.num_workers, 1):
            raise ValueError("it has the places of another number of workers")
    except STATE_ERRORS as error:
        raise InvalidArgumentError(f"the state is damaged ({error}). Start the epoch afresh.") from None


def _compared_settings(settings: Settings, samplers: Samplers) -> dict[str, Any]:
    """What a loader must have in common with the one whose state it loads."""
    sized = not settings.stream and hasattr(settings.dataset, "__len__")
    return {
        "kind of dataset": "iterable" if settings.stream else "map-style",
        "dataset length": len(settings.dataset) if sized else None,
        "batch_size": settings.batch_size,
        "drop_last": settings.drop_last,
        "seed": settings.options.seed,
        "world size": getattr(samplers.seeded, "num_replicas", 1),
        "number of ranks": (sampling.process_rank() or (0, 1))[1] if settings.stream else samplers.ranks,
        "num_workers": settings.num_workers if settings.stream else None,
    }
