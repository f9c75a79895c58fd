"""Waiting on an event loop. All of a loop's waiters on one handle share one semaphore and one thread.

The thread only passes wake-ups on. Each attempt runs on the loop, in the step that returns its result,
so a cancelled call has taken nothing.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import threading
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from shmstage import _core

R = TypeVar("R")
LONGEST_TURN = 0.002  # seconds


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class _Listener:
    def __init__(self, core: _core.Handle, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = core.notifier()
        self._loop = loop
        # For each kind of waiter, in order of arrival: what each sleeps on. A plain dict is slow to find its first.
        self._queues: dict[int, OrderedDict[_core.Waiter, asyncio.Future[None]]] = defaultdict(OrderedDict)
        self._unfound = 0  # posts heard, less woken waiters found
        self._listening = False
        self._is_checking = False  # a call of _check is on its way to the loop
        self._handover = threading.Lock()

    async def sleep(self, waiter: _core.Waiter) -> None:
        future = self._queues[waiter.kind][waiter] = self._loop.create_future()
        timer = self._loop.call_later(waiter.delay_ns / 1e9, _resolve, future)
        try:
            with self._handover:
                if not self._listening:
                    threading.Thread(target=self._listen, name="shmstage-aio", daemon=True).start()
                    self._listening = True
            await future
        finally:
            timer.cancel()

    def forget(self, waiter: _core.Waiter) -> None:
        waiter.withdraw()
        for queue in self._queues.values():
            queue.pop(waiter, None)
        if self._queues and self._loop.is_running():
            self._wake(0)  # this call may have woken other tasks, and passing that on now saves the thread's fallback

    def _listen(self) -> None:
        while not self._loop.is_closed():
            woken = self.notifier.listen(1)
            with self._handover:
                if not woken and not any(list(self._queues.values())):
                    self._listening = False
                    return
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                if woken:
                    self._loop.call_soon_threadsafe(self._wake, woken)
                elif not self._is_checking:
                    self._is_checking = True
                    self._loop.call_soon_threadsafe(self._check)
        for queue in list(self._queues.values()):  # their tasks will never run again
            for waiter in list(queue):
                waiter.withdraw()

    def _wake(self, posts: int) -> None:
        """Wakes the tasks whose waiters were posted.

        Those are mostly first in their queues, so it starts there, and stops once it has found one for each post so
        far. It may find one before its post has been heard.
        """
        self._unfound += posts
        for sleepers in itertools.zip_longest(*(queue.items() for queue in self._queues.values())):
            for waiter, future in filter(None, sleepers):
                if not future.done() and waiter.is_woken():
                    future.set_result(None)
                    self._unfound -= 1
            if self._unfound <= 0:
                return
        self._unfound = 0

    def _check(self) -> None:
        """Has the first waiter of each queue try again when all is quiet.

        In a crowd, each waiter seldom does so for itself.
        """
        self._is_checking = False
        self._wake(sys.maxsize)  # a waker may have been killed before its post
        for queue in self._queues.values():
            for future in itertools.islice(queue.values(), 1):
                _resolve(future)


_listeners: weakref.WeakValueDictionary[tuple[int, int, int], _Listener] = weakref.WeakValueDictionary()


class _Turn(threading.local):
    """The iteration that this thread's event loop is in."""

    began: float | None = None  # when it made its first call

    def end(self) -> None:
        self.began = None


_turn = _Turn()


async def share_the_loop() -> None:
    """Lets other tasks and timers run now and then, which calls that need not wait would otherwise never do.

    A call does this before it takes effect, so that cancelling it loses nothing.
    """
    if _turn.began is None:
        _turn.began = time.monotonic()
        asyncio.get_running_loop().call_soon(_turn.end)
    elif time.monotonic() - _turn.began > LONGEST_TURN:
        await asyncio.sleep(0)
        _turn.end()


async def retry(core: _core.Handle, attempt: Callable[[Any], R], timeout: float | None) -> R:
    """Calls `attempt`, with a Waiter, until it no longer would block."""
    loop = asyncio.get_running_loop()
    key = id(core), id(loop), os.getpid()
    if (listener := _listeners.get(key)) is None:
        listener = _listeners[key] = _Listener(core, loop)
    waiter = listener.notifier.new_waiter(timeout)
    try:
        await share_the_loop()
        while True:
            with contextlib.suppress(_core.WouldBlock):
                return attempt(waiter)
            await listener.sleep(waiter)
    except asyncio.CancelledError as cancellation:
        vars(cancellation)["enqueued"] = waiter.rows_done
        raise
    finally:
        listener.forget(waiter)
