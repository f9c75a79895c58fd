"""An emulator's containers, and what is left of them after a kill.

Each device has two feeds, an infeed and an outfeed, and the emulator has one more container for control.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shmstage._broker import listing
from shmstage._broker.info import ContainerInfo
from shmstage._broker.names import Address
from shmstage._containers.base import find
from shmstage._containers.internals import Internals, RoleWord
from shmstage._containers.staging import StagingArea
from shmstage._device.meter import DeviceStats

CONTROL = "shmstage.emulator"
INTERRUPTION = np.dtype([("shmstage_interrupted", "i8"), ("outputs", "i8")])
"""The dtype of the outfeed element that stands in for an interrupted step: inputs taken, outputs sent."""
_WRAP = 1 << 20
_BUSY_NS, _IDLE_NS = range(2)  # the counters of an infeed


def feed_name(side: str, ordinal: int) -> str:
    return f"shmstage.{side}.{ordinal}"


def label(container: str, ordinal: int | None = None) -> str:
    what = "the emulator" if ordinal is None else f"device {ordinal}"
    return what + (f" of container {container!r}" if container else "")


def mark(taken: int, sent: int, outputs: int) -> int:
    """The feeds' totals as a step begins, and how many outputs show that it has finished, in one word."""
    return (taken % _WRAP * _WRAP + sent % _WRAP) * _WRAP + min(outputs, _WRAP - 1)


class Area(Internals):
    def __init__(self, area: StagingArea) -> None:
        super().__init__(area)
        self.area = area


class Control(Area):
    """The emulator's control container. A live emulator holds its role lock."""

    device_count = RoleWord()  # 0 until the devices are ready


class Infeed(Area):
    """A device's infeed. The device holds its role lock, which tells the host that the device is alive."""

    mark = RoleWord()  # of the device's current step

    def show(self, device: DeviceStats) -> None:
        """Publishes a device's busy and idle times, for `times_shown`."""
        self.set_counter(_BUSY_NS, int(1e9 * device.busy_seconds))
        self.set_counter(
            _IDLE_NS, int(1e9 * (device.starved_seconds + device.blocked_seconds + device.transfer_seconds))
        )


def times_shown(info: ContainerInfo) -> tuple[int, int] | None:
    """If this is an infeed, for how many nanoseconds its device has been busy, and for how many not."""
    if not info.shared_name.startswith(feed_name("infeed", 0)[:-1]):
        return None
    busy, idle = listing.counters(Address.exactly(info.container, info.shared_name), (_BUSY_NS, _IDLE_NS))
    return busy, idle


class Outfeed(Area):
    """A device's outfeed. The device is its producer, so the host learns of its failure."""

    last_input_ns = RoleWord()  # when the device last took an input, by the monotonic clock


class Feeds(NamedTuple):
    infeed: Infeed
    outfeed: Outfeed

    @classmethod
    def of(cls, infeed: StagingArea, outfeed: StagingArea) -> "Feeds":
        return cls(Infeed(infeed), Outfeed(outfeed))

    def outputs_per_step(self) -> int:
        return self.infeed.mark % _WRAP

    def interrupted_step(self) -> tuple[int, int] | None:
        """The inputs taken and the outputs sent by a step that did not finish."""
        taken, sent = self.infeed.area.stats().total_out, self.outfeed.area.stats().total_in
        marked = self.infeed.mark
        inputs, outputs = (taken - marked // _WRAP**2) % _WRAP, (sent - marked // _WRAP) % _WRAP
        return (inputs, outputs) if inputs and outputs < self.outputs_per_step() else None

    def unread(self) -> int:
        return self.infeed.area.stats().size + self.outfeed.area.stats().size + bool(self.interrupted_step())


def left_behind(container: str) -> Iterator[Feeds]:
    for ordinal in itertools.count():
        infeed, outfeed = (find(container, feed_name(side, ordinal)) for side in Feeds._fields)
        if infeed is None and outfeed is None:
            return
        yield Feeds.of(infeed or StagingArea(), outfeed or StagingArea())  # a kill may have come between the two


def take_control(container: str) -> Control | None:
    """Takes the control container and its role lock, or returns None if an emulator is running."""
    while True:
        control = Control(StagingArea(shared_name=CONTROL, container=container, temporary=False))
        if not control.take_role():
            return None
        if not control.is_unlinked():
            return control


def remove(pairs: list[Feeds]) -> None:
    for pair in reversed(pairs):  # so that a kill leaves no gap in the ordinals
        pair.outfeed.area.unlink()
        pair.infeed.area.unlink()


def remove_unless_needed(container: str, control: Control) -> int:
    """Removes a dead emulator's containers, unless they hold elements. Returns how many they hold."""
    pairs = list(left_behind(container))
    if not (unread := sum(pair.unread() for pair in pairs)):
        remove(pairs)
        control.area.unlink()
    return unread
