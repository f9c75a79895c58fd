"""`enable(cache=)`: the one store of a job's loaders, and the cache that each of them has in it."""

import os
from typing import Any

from shmstage._broker import names
from shmstage._containers.stores import SampleStore
from shmstage._datasets.automatic import AutomaticCache
from shmstage._loader.plan import Plan

_ATTRIBUTE = "_shmstage_cache"
_limit: int | None = None
_store: SampleStore | None = None


def set_limit(limit: int | None) -> None:
    """Sets the size of the automatic cache. None turns caching off."""
    global _limit, _store
    if limit != _limit:
        _limit, _store = limit, None


def _new_store(limit: int) -> SampleStore:
    """Creates the automatic cache's container.

    The processes of one run share it if /dev/shm has the room. Otherwise each rank gets its part of the limit.
    """
    room = os.statvfs(names.directory())
    if (run := os.environ.get("SHMSTAGE_RUN_ID")) and 0 < limit <= room.f_blocks * room.f_frsize / 2:
        return SampleStore(limit, f"run-{run}-{limit}", "", "")
    return SampleStore(-(-limit // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)), "", "", "")


class _Held:
    """A loader's cache, which its pickles and deep copies leave behind."""

    def __init__(self, cache: AutomaticCache) -> None:
        self.cache = cache

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def is_on() -> bool:
    return _limit is not None


def cache_for(loader: Any, plan: Plan) -> AutomaticCache | None:
    """A loader's automatic cache, which is the same for each of its passes; or None."""
    global _store
    if _limit is None or plan.stream:
        return None
    if _store is None:
        _store = _new_store(_limit)
    cache = held.cache if (held := vars(loader).get(_ATTRIBUTE)) else None
    if cache is None or cache.dataset is not plan.dataset or cache.store is not _store:
        vars(loader)[_ATTRIBUTE] = _Held(cache := AutomaticCache(plan.dataset, _store))
    return cache
