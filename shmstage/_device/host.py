"""The host's side of the feeds: finding them, and saying what is wrong with a device."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shmstage._base.arguments import Deadline
from shmstage._base.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OtherElement,
    OutOfRangeError,
    PeerLostError,
    reason_of,
    warn_caller,
)
from shmstage._broker import files
from shmstage._broker.names import resolve_container
from shmstage._containers.base import find
from shmstage._containers.staging import StagingArea
from shmstage._device.feeds import CONTROL, INTERRUPTION, Area, Control, Outfeed, feed_name, label
from shmstage._schema.elements import Expected, expectation

T = TypeVar("T")
WARNING_SECONDS = 10.0

_seen_alive: set[str] = set()
_controls: dict[str, Control] = {}
_feeds: dict[tuple[str, str, int], "Feed"] = {}


def device_lost(container: str, ordinal: int, outfeed: Outfeed) -> PeerLostError:
    lost = outfeed.producer_lost()
    outcome = f"failed:\n{lost.traceback}" if lost.traceback else "has died. A new emulator with resume=True goes on."
    return PeerLostError(f"{label(container, ordinal)} (pid {lost.pid}) {outcome}", lost.pid, lost.traceback)


def device_count(container: str, feeding: bool) -> int:
    """How many devices the emulator has, or 0 if there is none.

    A dead one's outfeed can be read, and those who knew it hear of its death.
    """
    control = _controls.get(container)
    if control is None or control.is_unlinked():
        forget_removed()
        if (area := find(container, CONTROL)) is None:
            return 0
        control = _controls[container] = Control(area)
    identity, count = control.description.id, control.device_count
    if count and identity not in _seen_alive and control.is_role_taken():
        _seen_alive.add(identity)
    return count if not feeding or identity in _seen_alive else 0


def forget_removed() -> None:
    """Drops the cached handles of removed feeds, which would keep their memory."""
    for container, control in list(_controls.items()):
        if control.is_unlinked():
            _controls.pop(container, None)
    for key, feed in list(_feeds.items()):
        if feed.internals.is_unlinked():
            _feeds.pop(key, None)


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


def all_feeds(container: str, side: str, deadline: Deadline, check: Callable[[], object]) -> list["Feed"]:
    """Finds every device's feed. Before it waits for an emulator, it has `check` look at the call's arguments."""
    container = resolve_container(container)
    if not (count := device_count(container, side == "infeed")):
        check()
        count = _await_emulator(container, deadline, functools.partial(device_count, container, side == "infeed"))
    return [connect(container, side, ordinal, deadline.left())[0] for ordinal in range(count)]


def connect(container: str, side: str, ordinal: int, timeout: float | None) -> tuple["Feed", float | None]:
    """Finds a device's feed, waiting for an emulator. It returns the feed, and what is left of the timeout."""
    feed = _feeds.get((container, side, ordinal))
    if feed is not None and not feed.internals.is_unlinked():
        return feed, timeout

    def attempt() -> Feed | None:
        if 0 < (count := device_count(container, side == "infeed")) <= ordinal:
            raise InvalidArgumentError(f"device_ordinal is {ordinal}, but {label(container)} has 0 to {count - 1}")
        area = find(container, feed_name(side, ordinal)) if count else None
        # Asked again, because a new emulator may have begun to replace the feeds.
        return Feed(container, side, ordinal, area) if area and device_count(container, side == "infeed") else None

    deadline = Deadline(timeout)
    feed = _feeds[container, side, ordinal] = _await_emulator(container, deadline, attempt)
    return feed, deadline.left()


class _Watch:
    """What a host asks about a device. It holds no handle, so the handle of a feed may refer to it."""

    def __init__(self, container: str, ordinal: int) -> None:
        self._container, self._ordinal = container, ordinal
        self.label = label(container, ordinal)
        self._warned_at = -1

    def _outfeed(self) -> Outfeed:
        outfeed: StagingArea | None = find(self._container, feed_name("outfeed", self._ordinal))
        if outfeed is None:
            raise self.stopped()
        return Outfeed(outfeed)

    def stopped(self) -> CancelledError:
        return CancelledError(f"{self.label} takes no more, because its emulator has stopped")

    def lost(self) -> PeerLostError:
        return device_lost(self._container, self._ordinal, self._outfeed())

    def gone(self, is_closed: bool) -> Exception:
        """The error for an infeed whose role lock nobody holds."""
        return self.stopped() if is_closed else self.lost()

    def still_waiting(self, has_device: bool, is_closed: bool, seconds: float) -> None:
        if not has_device:
            raise self.gone(is_closed)
        if seconds < WARNING_SECONDS or self._warned_at == (info := self._outfeed().area.stats()).total_out:
            return
        if any(wait.side == "producer" and wait.seconds >= WARNING_SECONDS for p in info.peers for wait in p.waits):
            self._warned_at = info.total_out
            warn_caller(
                f"{self.label} is blocked on a full outfeed that nobody reads, so its infeed is full too. Dequeue "
                "results while you feed, from another thread or process if need be, or raise the capacity."
            )

    def timed_out(self, error: DeadlineExceededError) -> DeadlineExceededError:
        outfeed = self._outfeed()
        device = next((peer for peer in outfeed.area.stats().peers if peer.producing), None)
        if device is None:
            return error
        last = outfeed.last_input_ns / 1e9
        state = f"last took an input {time.monotonic() - last:.1f} s ago" if last else "has taken no input yet"
        if blocked := [wait.seconds for wait in device.waits if wait.side == "producer"]:
            state += f", and has been blocked on its full outfeed for {blocked[0]:.1f} s"
        return DeadlineExceededError(f"{self.label} (pid {device.pid}) {state}. {error}")


class Feed:
    """One feed, as a host uses it."""

    def __init__(self, container: str, side: str, ordinal: int, area: StagingArea) -> None:
        self.internals = Area(area)
        self._watch = _Watch(container, ordinal)
        if side == "infeed":
            self.internals.watch_role(self._watch.still_waiting)

    def put(self, values: Any, timeout: float | None) -> None:
        self._insert(self.internals.area.put, values, timeout)

    def reserve_filled(self, values: Any, timeout: float | None) -> Any:
        return self._insert(self.internals.reserve_filled, values, timeout)

    def publish(self, reservation: Any) -> None:
        """Publishes a reserved element. It waits only for the container's lock."""
        try:
            reservation.publish(None)
        except CancelledError:
            raise self._watch.stopped() from None

    def _insert(self, call: Callable[..., T], what: Any, timeout: float | None) -> T:
        if not self.internals.is_role_taken():
            raise self._watch.gone(self.internals.area.is_closed())
        try:
            return call(what, timeout=timeout)
        except CancelledError:
            raise self._watch.stopped() from None
        except DeadlineExceededError as error:
            raise self._watch.timed_out(error) from None

    def read(self, expected: Expected, timeout: float | None, *, peek: bool = False) -> Any:
        """The next outfeed element, or (not raised) the error that stands in its place."""
        read = functools.partial(self.internals.peek_expected, 0) if peek else self.internals.get_expected
        while True:
            try:
                return read(expected, timeout)
            except InvalidArgumentError as error:
                if reason_of(error) != OtherElement((INTERRUPTION,)):
                    raise
            except PeerLostError:
                raise self._watch.lost() from None
            except CancelledError:
                raise OutOfRangeError(f"{self._watch.label} sends no more: its emulator has stopped") from None
            except DeadlineExceededError as error:
                raise self._watch.timed_out(error) from None
            try:
                (report,) = read(expectation([INTERRUPTION]), 0)
            except (InvalidArgumentError, DeadlineExceededError):  # another reader was quicker
                continue
            return PeerLostError(
                "{} was interrupted in a step that had taken {} inputs and sent {} outputs. This error stands for "
                "the rest of that step's outputs; the next read is the next step's.".format(
                    self._watch.label, *report.item()
                )
            )
