"""The host's side of the rings: finding them, and saying what is wrong with a device."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shmstage import _core
from shmstage._arguments import Deadline
from shmstage._broker import files, messages
from shmstage._broker.info import Snapshot
from shmstage._containers.base import find
from shmstage._containers.staging import StagingArea
from shmstage._device.rings import CONTROL, INTERRUPTION, label, ring_name
from shmstage._errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    PeerLostError,
)
from shmstage._schema.elements import Expected, expectation

T = TypeVar("T")
WARNING_SECONDS = 10.0

_seen_alive: set[str] = set()
_controls: dict[str, StagingArea] = {}
_feeds: dict[tuple[str, str, int], "Feed"] = {}


def device_lost(container: str, ordinal: int, outfeed: StagingArea) -> PeerLostError:
    lost = messages.producer_lost("", Snapshot.of(outfeed._segment))
    fate = f"failed:\n{lost.traceback}" if lost.traceback else "has died. A new emulator with resume=True goes on."
    return PeerLostError(f"{label(container, ordinal)} (pid {lost.pid}) {fate}", lost.pid, lost.traceback)


def _device_count(container: str, feeding: bool) -> int:
    """0 if there is no emulator. A dead one's outfeed can be read, and those who knew it hear of its death."""
    control = _controls.get(container)
    if control is None or control._segment.unlinked:
        forget_removed()
        if (control := find(container, CONTROL)) is None:
            return 0
        _controls[container] = control
    identity, count = control._handle.description.id, control._segment.note
    if count and control._handle.role_is_taken():
        _seen_alive.add(identity)
    return count if not feeding or identity in _seen_alive else 0


def forget_removed() -> None:
    """A cached handle would keep a removed ring's memory."""
    caches: list[dict[Any, Any]] = [_controls, _feeds]
    for cache in caches:
        for key, entry in list(cache.items()):
            if entry._segment.unlinked:
                cache.pop(key, None)


def _await_emulator(container: str, deadline: Deadline, attempt: Callable[[], T | None]) -> T:
    advice = "Start a DeviceEmulator, or `shmstage device`, with the same container."
    warn_at = time.monotonic() + WARNING_SECONDS
    for _ in files.pauses(deadline.left()):
        if found := attempt():
            return found
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            text = f"waited {WARNING_SECONDS:g} s for {label(container)}, but no emulator is running. {advice}"
            warnings.warn(text, RuntimeWarning, stacklevel=5)
    raise DeadlineExceededError(f"timed out waiting for {label(container)}: no emulator is running. {advice}")


def device_count(container: str, feeding: bool, deadline: Deadline) -> int:
    return _await_emulator(container, deadline, functools.partial(_device_count, container, feeding))


def connect(container: str, side: str, ordinal: int, timeout: float | None) -> tuple["Feed", float | None]:
    """The ring, and what is left of the timeout."""
    feed = _feeds.get((container, side, ordinal))
    if feed is not None and not feed._segment.unlinked:
        return feed, timeout

    def attempt() -> Feed | None:
        if 0 < (count := _device_count(container, side == "infeed")) <= ordinal:
            raise InvalidArgumentError(f"device_ordinal is {ordinal}, but {label(container)} has 0 to {count - 1}")
        ring = find(container, ring_name(side, ordinal)) if count else None
        # Asked again, because a new emulator may have begun to replace the rings.
        return Feed(container, ordinal, ring) if ring and _device_count(container, side == "infeed") else None

    deadline = Deadline(timeout)
    feed = _feeds[container, side, ordinal] = _await_emulator(container, deadline, attempt)
    return feed, deadline.left()


class _Watch:
    """What a host asks about a device. It holds no handle, so a ring's rules may refer to it."""

    def __init__(self, container: str, ordinal: int) -> None:
        self._container, self._ordinal = container, ordinal
        self.label = label(container, ordinal)
        self._warned_at = -1

    def _outfeed(self) -> StagingArea:
        outfeed: StagingArea | None = find(self._container, ring_name("outfeed", self._ordinal))
        if outfeed is None:
            raise self.stopped()
        return outfeed

    def stopped(self) -> CancelledError:
        return CancelledError(f"{self.label} takes no more, because its emulator has stopped")

    def lost(self) -> PeerLostError:
        return device_lost(self._container, self._ordinal, self._outfeed())

    def require_device(self, infeed: _core.Segment) -> None:
        if not files.is_locked(infeed.fd, _core.BYTE_ROLE):
            raise self.stopped() if infeed.shown(False)[2] else self.lost()

    def still_waiting(self, infeed: _core.Segment, side: int, seconds: float) -> None:
        self.require_device(infeed)
        if seconds < WARNING_SECONDS or self._warned_at == (info := self._outfeed().stats()).total_out:
            return
        if any(wait.side == "producer" and wait.seconds >= WARNING_SECONDS for p in info.peers for wait in p.waits):
            self._warned_at = info.total_out
            warnings.warn(
                f"{self.label} is blocked on a full outfeed that nobody reads, so its infeed is full too. Dequeue "
                "results while you feed, from another thread or process if need be, or raise the capacity.",
                RuntimeWarning,
                stacklevel=6,
            )

    def timed_out(self, error: DeadlineExceededError) -> DeadlineExceededError:
        outfeed = self._outfeed()
        device = next((peer for peer in outfeed.stats().peers if peer.producing), None)
        if device is None:
            return error
        last = outfeed._segment.note / 1e9
        state = f"last took an input {time.monotonic() - last:.1f} s ago" if last else "has taken no input yet"
        if blocked := [wait.seconds for wait in device.waits if wait.side == "producer"]:
            state += f", and has been blocked on its full outfeed for {blocked[0]:.1f} s"
        return DeadlineExceededError(f"{self.label} (pid {device.pid}) {state}. {error}")


class Feed:
    """One ring, as a host uses it."""

    def __init__(self, container: str, ordinal: int, ring: StagingArea) -> None:
        self.ring = ring
        self._segment = ring._segment
        self._watch = _Watch(container, ordinal)
        if ring._handle.description.shared_name == ring_name("infeed", ordinal):
            ring._rules.on_wait = self._watch.still_waiting

    def insert(self, call: Callable[..., T], *arguments: Any) -> T:
        self._watch.require_device(self._segment)
        try:
            return call(*arguments)
        except CancelledError:
            raise self._watch.stopped() from None
        except DeadlineExceededError as error:
            raise self._watch.timed_out(error) from None

    def read(self, expected: Expected, timeout: float | None, peek: bool = False) -> Any:
        """The next outfeed element, or (not raised) the error that stands in its place."""
        position = 0 if peek else None
        while True:
            try:
                return self._segment.get(None, timeout, position, None, peek, expected)
            except InvalidArgumentError as mismatch:
                if str(INTERRUPTION) not in str(mismatch):
                    raise
            except PeerLostError:
                raise self._watch.lost() from None
            except CancelledError:
                raise OutOfRangeError(f"{self._watch.label} sends no more: its emulator has stopped") from None
            except DeadlineExceededError as error:
                raise self._watch.timed_out(error) from None
            try:
                (report,) = self._segment.get(None, 0, position, None, peek, expectation([INTERRUPTION]))
            except (InvalidArgumentError, DeadlineExceededError):  # another reader was quicker
                continue
            return PeerLostError(
                "{} was interrupted in a step that had taken {} inputs and sent {} outputs. This error stands for "
                "the rest of that step's outputs; the next read is the next step's.".format(
                    self._watch.label, *report.item()
                )
            )
