"""Waiting on an event loop. All of a loop's waiters on one handle share one semaphore and one thread.

The thread only passes wake-ups on. Each attempt runs on the loop, in the step that returns its result,
so a cancelled call has taken nothing.
"""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from shmstage import _core

R = TypeVar("R")


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Listener:
    def __init__(self, core: _core.Handle, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = core.bell()
        self._loop = loop
        self._sleepers: dict[asyncio.Future[None], _core.Waiter] = {}
        self._listening = False
        self._handover = threading.Lock()

    async def sleep(self, waiter: _core.Waiter) -> None:
        future = self._loop.create_future()
        timer = self._loop.call_later(waiter.delay_ns / 1e9, _resolve, future)
        try:
            with self._handover:
                self._sleepers[future] = waiter
                if not self._listening:
                    threading.Thread(target=self._listen, name="shmstage-aio", daemon=True).start()
                    self._listening = True
            await future
        finally:
            timer.cancel()
            del self._sleepers[future]

    def _listen(self) -> None:
        while not self._loop.is_closed():
            if self.bell.listen():
                with contextlib.suppress(RuntimeError):  # the loop has just closed
                    self._loop.call_soon_threadsafe(self._wake)
                continue
            with self._handover:
                self._listening = bool(self._sleepers)
                if not self._listening:
                    return

    def _wake(self) -> None:
        for future, waiter in self._sleepers.items():
            if waiter.is_woken():
                _resolve(future)


_listeners: weakref.WeakValueDictionary[tuple[int, int, int], _Listener] = weakref.WeakValueDictionary()


async def retry(core: _core.Handle, attempt: Callable[[Any], R], timeout: float | None) -> R:
    """Calls `attempt`, with a Waiter, until it no longer would block."""
    loop = asyncio.get_running_loop()
    key = id(core), id(loop), os.getpid()
    if (listener := _listeners.get(key)) is None:
        listener = _listeners[key] = _Listener(core, loop)
    waiter = listener.bell.new_waiter(timeout)
    try:
        while True:
            with contextlib.suppress(_core.WouldBlock):
                return attempt(waiter)
            await listener.sleep(waiter)
    except asyncio.CancelledError as cancellation:
        vars(cancellation)["enqueued"] = waiter.rows_done
        raise
    finally:
        waiter.withdraw()
