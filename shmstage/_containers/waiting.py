"""Waiting for any of several containers.

No thread can sleep on several semaphores. So each handle gets a thread that sleeps on one, and passes its posts on. It
stays for a while after the wait, as programs wait in a loop.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from shmstage import _core
from shmstage._base.arguments import Deadline, refuse
from shmstage._base.errors import CancelledError
from shmstage._containers.base import Container
from shmstage._containers.broadcast import Subscription

R = TypeVar("R")
LINGERING_INTERVALS = 10  # of the core's, which are 200 ms
SHORTEST_PAUSE = 0.0002  # seconds
LOOKING_INTERVALS = 2  # a death wakes nobody, so a wait must look for the dead this often


class _Relay:
    def __init__(self, core: _core.Handle) -> None:
        self.notifier = core.notifier()
        self._wakers: set[Callable[[], None]] = set()
        self._is_listening = False
        self._handover = threading.RLock()  # a signal handler may wait too

    def add(self, wake: Callable[[], None]) -> None:
        with self._handover:
            self._wakers.add(wake)
            if not self._is_listening:
                threading.Thread(target=self._listen, name="shmstage-wait", daemon=True).start()
                self._is_listening = True

    def remove(self, wake: Callable[[], None]) -> None:
        with self._handover:
            self._wakers.discard(wake)

    def _listen(self) -> None:
        while True:
            posts = self.notifier.listen(LINGERING_INTERVALS)
            with self._handover:
                if not self._wakers:
                    self._is_listening = False
                    return
                for wake in self._wakers if posts else ():
                    wake()


_relays: weakref.WeakValueDictionary[tuple[int, int], _Relay] = weakref.WeakValueDictionary()


def _relay_of(core: _core.Handle) -> _Relay:
    key = id(core), os.getpid()
    if (relay := _relays.get(key)) is None:
        relay = _relays[key] = _Relay(core)
    return relay


def _is_readable(readable: Any, patience: Any) -> bool:
    try:
        return bool(readable._is_readable(patience))
    except CancelledError:  # it has detached, so a read would raise at once
        return True


def _checked(readables: Any, timeout: float | None) -> list[Any]:
    if isinstance(readables, Container | Subscription) or not isinstance(readables, Iterable):
        raise refuse("readables", readables, "a list of containers and subscriptions")
    listed = list(readables)
    for readable in listed:
        if not isinstance(readable, Container | Subscription):
            raise refuse("a readable", readable, "a container or a subscription. wait() does not work through Ray.")
    if not listed and timeout is None:
        raise refuse("readables", listed, "at least one, or a timeout. This would wait for ever.")
    return listed


def _pauses(readables: list[Any], deadline: Deadline, wake: Callable[[], None]) -> Generator[float, None, list[Any]]:
    """Yields how long to sleep unless `wake` is called, and returns those that are ready."""
    relays: list[_Relay] = []
    waiters: list[_core.Waiter] = []
    try:
        with contextlib.suppress(CancelledError):  # one has detached, which the last look finds
            relays = [_relay_of(readable._core) for readable in readables if deadline.left() != 0]
            waiters = [relay.notifier.new_waiter(None) for relay in relays]
            while (left := deadline.left()) != 0:
                if ready := [
                    each for each, waiter in zip(readables, waiters, strict=True) if _is_readable(each, waiter)
                ]:
                    return ready
                for relay in relays:
                    relay.add(wake)
                interval = LOOKING_INTERVALS * min((waiter.delay_ns / 1e9 for waiter in waiters), default=1.0)
                if any(waiter.is_woken() for waiter in waiters):  # perhaps before its relay knew of us
                    interval = SHORTEST_PAUSE
                yield interval if left is None else min(left, interval)
    finally:
        for relay in relays:
            relay.remove(wake)
        for waiter in waiters:
            waiter.withdraw()
    return [readable for readable in readables if _is_readable(readable, 0.0)]


def wait(readables: Iterable[R], timeout: float | None = None) -> list[R]:
    """Wait until a read of some of these containers or subscriptions would not block, and return those.

    At the timeout, return [].

    A read that would raise, as at the end of a stream, would not block. This takes nothing, so another reader may
    come first: where there are several, read with `timeout=0`.
    """
    woken = threading.Event()
    with contextlib.closing(_pauses(_checked(readables, timeout), Deadline(timeout), woken.set)) as pauses:
        try:
            while True:
                woken.wait(next(pauses))
                woken.clear()
        except StopIteration as end:
            return list(end.value)


async def wait_on_loop(readables: Iterable[R], timeout: float | None = None) -> list[R]:
    """`shmstage.wait` as a coroutine."""
    import asyncio  # it is slow to import

    from shmstage._containers.listener import share_the_loop

    await share_the_loop()
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    with contextlib.closing(_pauses(_checked(readables, timeout), Deadline(timeout), wake)) as pauses:
        try:
            while True:
                timer = loop.call_later(next(pauses), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
                woken.clear()
        except StopIteration as end:
            return list(end.value)
