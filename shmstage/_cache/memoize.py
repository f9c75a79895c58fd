"""memoize: a function's results by its arguments, for the process that defines it and all its descendants."""

from __future__ import annotations

import collections
import functools
import inspect
import multiprocessing
import os
import pathlib
import types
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
from shmstage._containers.digest import Digester, is_filled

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


def _cells(function: Any) -> list[Any]:
    """What a function has taken from the call that defined it."""
    cells = [cell.cell_contents if is_filled(cell) else cell for cell in function.__closure__ or ()]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return cells + defaults if "<locals>" in function.__qualname__ else cells


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a function closes over nothing that can change in place, so that an equal one elsewhere is the same."""
    if type(value) in (types.FunctionType, tuple) and depth < 8:
        return all(_is_plain(part, depth + 1) for part in (value if type(value) is tuple else _cells(value)))
    return depth > 0 and isinstance(value, int | float | str | bytes | pathlib.PurePath | type | None)


def _is_spawned() -> bool:
    """Whether multiprocessing has started this process without its parent's functions, so that it defines them anew."""
    if parent := multiprocessing.parent_process():
        return parent.pid != _IMPORTED_IN
    return getattr(multiprocessing.current_process(), "_inheriting", False)  # while it imports the main module


class _Cache:
    """One function's cache.

    A spawned child defines the function anew. It finds its ancestor's memory by the secret that multiprocessing hands
    down, and by the function's name, code, closure and place among equal ones. A function that closes over an object
    that can change is found only if it is pickled.
    """

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self._settings, self._name = function, settings, _name_of(function)
        self._is_plain, self._id = _is_plain(function), os.urandom(16)
        if self._is_plain:
            code = digest_of(Digester()(function), self._name, settings)
            _defined[code] += 1
            self._id = digest_of(code, _defined[code])
        self._store: Store | None = None
        if settings.path:  # so that a bad folder is refused now
            Disk(settings.path, settings.disk_limit, DECODED, holds_pickles=True)
        self._open_memory(may_be_inherited=self._is_plain and _is_spawned())

    def _open_memory(self, *, may_be_inherited: bool) -> None:
        secret, settings = bytes(multiprocessing.current_process().authkey), self._settings
        id, pids = digest_of(secret, self._id).hex(), []
        if settings.shared_name:
            self._memory = settings.open_memory()
        else:
            if may_be_inherited:
                pids = [os.getpid(), *(process.pid for process in psutil.Process().parents())]
            self._memory = relatives.find(id, pids) or Memory(settings.memory_limit, id=id)
        self._store, self._secret = None, secret

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cache, as cloudpickle does with a function that has no importable name."""
        return object.__new__, (_Cache,), vars(self) | {"_secret": None, "_memory": None, "_store": None}

    def _digested(self) -> Any:
        """What stands for this cache in the fingerprint of whatever calls its function."""
        return self._function, self._settings.version

    def memory(self) -> Memory:
        if self._secret != multiprocessing.current_process().authkey:  # it was pickled, or defined in a fork server
            self._open_memory(may_be_inherited=True)
        return self._memory

    def store(self) -> Store:
        memory, settings = self.memory(), self._settings
        if not (store := self._store):
            if settings.is_shared:
                code = fingerprint.of_function(self._function)
            else:  # a cell may have been given another value since the definition
                code = self._id + (Digester()(_cells(self._function)) if self._is_plain else b"")
            store = self._store = Store(settings, memory, digest_of(code, self._name, settings.version))
        return store

    def clear(self) -> None:
        """Forgets all results. The next call counts as the first, since the function's globals may have changed."""
        self.store().clear(all_groups=False)
        self._store = None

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
        defaults = {name: each.default for name, each in signature.parameters.items()}
        paths = {name: each for name, each in defaults.items() if isinstance(each, str | pathlib.PurePath)}

        @functools.wraps(function)
        def memoized(*args: Any, **kwargs: Any) -> Any:
            return cache.call(args, kwargs, (paths | signature.bind(*args, **kwargs).arguments).items())

        vars(memoized).update(stats=lambda: stats_of(cache.memory()), clear=cache.clear)
        return cast("Memoized[P, R]", memoized)

    return decorate
