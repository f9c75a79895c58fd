"""memoize: a function's results by its arguments, for the process that defines it and all its descendants."""

from __future__ import annotations

import collections
import functools
import inspect
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import psutil

from shmstage._adapters.reading import digest_of
from shmstage._base.arguments import refuse
from shmstage._cache import fingerprint, keys, relatives, results
from shmstage._cache.disk import Disk
from shmstage._cache.disk_space import DECODED
from shmstage._cache.store import CacheStats, Settings, Store, stats_of
from shmstage._containers.cache_memory import Memory
from shmstage._containers.digest import Digester

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

PATIENCE = 10.0  # seconds for a result that another process is computing
_IMPORTED_IN = os.getpid()
_defined = collections.Counter[bytes]()  # how often each function has been memoized in this process


class Memoized(Protocol[P, R_co]):
    """A function that `memoize` has wrapped."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def stats(self) -> CacheStats:
        """Return the cache's hits, misses and size, over all processes."""

    def clear(self) -> None:
        """Forget all results."""


def _name_of(function: Any) -> str:
    module = str(getattr(function, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(function, '__qualname__', type(function).__qualname__)}"


def _is_spawned() -> bool:
    """Whether multiprocessing has started this process without its parent's functions, so that it defines them anew."""
    if parent := multiprocessing.parent_process():
        return parent.pid != _IMPORTED_IN
    return getattr(multiprocessing.current_process(), "_inheriting", False)  # while it imports the main module


class _Cache:
    """One function's cache.

    A spawned child defines the function anew. It finds its ancestor's memory by the secret that multiprocessing hands
    down, and by the function's name, code, closure and place among equal ones.
    """

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self._settings, self._name = function, settings, _name_of(function)
        code = digest_of(Digester()(function), self._name, settings)
        _defined[code] += 1
        self._id = digest_of(code, _defined[code])
        self._store: Store | None = None
        if settings.path:  # so that a bad folder is refused now
            Disk(settings.path, settings.disk_limit, DECODED, holds_pickles=True)
        self._open_memory(may_be_inherited=_is_spawned())

    def _open_memory(self, *, may_be_inherited: bool) -> None:
        self._secret, self._store = bytes(multiprocessing.current_process().authkey), None
        settings, id = self._settings, digest_of(self._secret, self._id).hex()
        if settings.shared_name:
            self._memory = settings.open_memory()
            return
        ancestors = [psutil.Process(), *psutil.Process().parents()] if may_be_inherited else []
        found = relatives.find(id, [process.pid for process in ancestors])
        self._memory = found or Memory(settings.memory_limit, id=id)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cache, as cloudpickle does with a function that has no importable name."""
        state = {"_function": self._function, "_settings": self._settings, "_name": self._name, "_id": self._id}
        return object.__new__, (_Cache,), state | {"_secret": None}

    def _digested(self) -> Any:
        """What stands for this cache in the fingerprint of whatever calls its function."""
        return self._function, self._settings.version

    def memory(self) -> Memory:
        if self._secret != multiprocessing.current_process().authkey:  # it was pickled, or defined in a fork server
            self._open_memory(may_be_inherited=True)
        return self._memory

    def store(self) -> Store:
        memory, settings = self.memory(), self._settings
        if not self._store:
            code = fingerprint.of_function(self._function) if settings.is_shared else self._id
            self._store = Store(settings, memory, digest_of(code, self._name, settings.version))
        return self._store

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], named: Any) -> Any:
        store = self.store()
        digest = keys.digest_of_arguments(store.group or b"", named)
        compute = functools.partial(self._function, *args, **kwargs)
        result = results.result_of(store, digest, compute, f"the result of {self._name}", PATIENCE)
        store.require_room_for_any()
        return result


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=False)
    except ValueError:  # it is written in C
        return inspect.signature(lambda *args, **kwargs: None)


def memoize(
    memory_limit: int | str,
    *,
    shared_name: str = "",
    container: str = "",
    path: str | os.PathLike[str] | None = None,
    disk_limit: int | str | None = None,
    version: str = "",
) -> Callable[[Callable[P, R]], Memoized[P, R]]:
    """Keep a function's results by its arguments, for this process and all its descendants.

    Arguments count by type and value. Text or a path that names a file also counts by the file's size and times. Each
    call gets its own copy of the result, and an exception is not kept. The function gains `stats()` and `clear()`.

    Args:
        memory_limit: The most bytes that it takes, or text such as "8GiB". 0 is no limit.
        shared_name: Jobs on this host that give the same name share one cache, which goes with the last of them.
        container: The namespace of that name.
        path: A folder in which it also keeps the results, for later jobs and beyond `memory_limit`. With a name or a
            path, the function's code, closure and globals count too, as they are at its first call.
        disk_limit: The most bytes in that folder. 0 is no limit. By default it leaves a fifth of the disk free.
        version: Change it when the results change for any other reason.

    Raises:
        TypeError: On a call: an argument is no number, text, bytes, path, array or tensor, nor a tuple, list or dict
            of them.
        InvalidArgumentError: On a call: the result cannot be pickled.
    """
    if callable(memory_limit):
        raise refuse("memory_limit", memory_limit, 'a size, as in @shmstage.memoize("8GiB")')
    settings = Settings.checked(memory_limit, shared_name, container, path, disk_limit, version)

    def decorate(function: Callable[P, R]) -> Memoized[P, R]:
        if not callable(function):
            raise refuse("what memoize is given", function, "a function")
        cache, signature = _Cache(function, settings), _signature_of(function)

        @functools.wraps(function)
        def memoized(*args: Any, **kwargs: Any) -> Any:
            return cache.call(args, kwargs, signature.bind(*args, **kwargs).arguments.items())

        vars(memoized).update(
            stats=lambda: stats_of(cache.memory()), clear=lambda: cache.store().clear(all_groups=False)
        )
        return cast("Memoized[P, R]", memoized)

    return decorate
