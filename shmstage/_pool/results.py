"""The results of Pool's methods, with the interface of multiprocessing's."""

from __future__ import annotations

import collections
import itertools
import logging
import multiprocessing
import multiprocessing.pool
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
UNREAD_RESULTS = 512  # of an iterator that is being read, above which no more of its tasks are sent
Callback = Callable[[Any], object] | None


class Part:
    """One task of a result."""

    __slots__ = ("_index", "_whole", "kept", "key", "nbytes")

    def __init__(self, whole: AsyncResult[Any] | Results[Any], index: int) -> None:
        self._whole, self._index = whole, index
        self.key = self.nbytes = 0
        self.kept: Any = None

    def settle(self, result: Any, error: BaseException | None, is_unsent: bool = False) -> None:
        if is_unsent:
            cause, error = error, multiprocessing.pool.MaybeEncodingError(error, "the result")  # type: ignore[attr-defined]
            error.__cause__ = cause
        self._whole.note(self._index, result, error)

    def settle_as_cancelled(self) -> None:
        raise NotImplementedError("a Pool's tasks cannot be cancelled")


class AsyncResult(multiprocessing.pool.AsyncResult[T]):
    """The result of `apply_async`, or with `is_map` that of `map_async`. It keeps its pool alive until it is ready."""

    def __init__(self, pool: Any, callback: Callback, error_callback: Callback, *, is_map: bool = False) -> None:
        self._pool, self._callbacks, self._is_map = pool, (callback, error_callback), is_map
        self._parts: dict[int, Any] = {}
        self._length = -1 if is_map else 1
        self._value: Any = None
        self._error: BaseException | None = None
        self._event, self._lock = threading.Event(), threading.Lock()

    def note(self, index: int, result: Any, error: BaseException | None) -> None:
        """Takes one task's outcome. A map is ready when all its tasks have ended, and has the first error."""
        with self._lock:
            self._parts[index], self._error = result, error if self._error is None else self._error
            is_last = len(self._parts) == self._length
        if is_last:
            self._finish()

    def set_length(self, length: int) -> None:
        with self._lock:
            self._length, is_last = length, len(self._parts) == length
        if is_last:
            self._finish()

    def _finish(self) -> None:
        parts = [self._parts[index] for index in range(self._length)]
        try:
            if self._error is None:
                self._value = list(itertools.chain.from_iterable(parts)) if self._is_map else parts[0]
            if parts and (callback := self._callbacks[self._error is not None]) and not self._pool._inner.is_terminated:
                callback(self._value if self._error is None else self._error)
        except Exception:
            logging.getLogger("multiprocessing").exception("exception calling callback for %r", self)
        finally:
            self._parts, self._pool = {}, None
            self._event.set()

    def ready(self) -> bool:
        return self._event.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._event.wait(timeout)

    def get(self, timeout: float | None = None) -> T:
        if not self._event.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value


class Results(multiprocessing.pool.IMapIterator, Iterator[T]):  # type: ignore[type-arg]
    """The iterator of `imap` and `imap_unordered`. A task's error is raised in its turn, and iteration can go on."""

    def __init__(self, pool: Any, is_ordered: bool) -> None:
        self._pool, self._is_ordered = pool, is_ordered
        self.ready: collections.deque[tuple[Any, BaseException | None]] = collections.deque()
        self.on_reading: Callable[[], None] | None = None  # is called while few are left
        self.is_being_read = False
        self._early: dict[int, tuple[Any, BaseException | None]] = {}
        self._count, self._length, self._readers = 0, -1, 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def note(self, index: int, result: Any, error: BaseException | None) -> None:
        with self._lock:
            self._early[index if self._is_ordered else self._count] = result, error
            while self._count in self._early:
                self.ready.append(self._early.pop(self._count))
                self._count += 1
            self._notify()

    def set_length(self, length: int) -> None:
        with self._lock:
            self._length = length
            self._notify()

    def _notify(self) -> None:
        if self._count == self._length:
            self._pool = None
        if self._readers:
            self._changed.notify_all()

    def __iter__(self) -> Results[T]:
        return self

    def next(self, timeout: float | None = None) -> T:
        self.is_being_read = True
        with self._lock:
            if not self.ready:
                self._readers += 1
                try:
                    if not self._changed.wait_for(lambda: self.ready or self._count == self._length, timeout):
                        raise multiprocessing.TimeoutError
                finally:
                    self._readers -= 1
                if not self.ready:
                    raise StopIteration
            result, error = self.ready.popleft()
        if (resume := self.on_reading) and len(self.ready) < UNREAD_RESULTS // 2:
            resume()
        if error is not None:
            raise error
        value: T = result
        return value

    __next__ = next
