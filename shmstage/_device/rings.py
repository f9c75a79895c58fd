"""An emulator's containers, and what is left of them after a kill.

The control container's role belongs to the live emulator, and its note is the number of devices once
they are ready. A device has its infeed's role, and is its outfeed's producer. The infeed's note is the
device's `Mark`; the outfeed's is the time at which the device last took an input.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shmstage._containers.base import find
from shmstage._containers.staging import StagingArea

CONTROL = "shmstage.emulator"
INTERRUPTION = np.dtype([("shmstage_interrupted", "i8"), ("outputs", "i8")])
"""The dtype of the outfeed element that stands in for an interrupted step: inputs taken, outputs sent."""
_WRAP = 1 << 20


def ring_name(side: str, ordinal: int) -> str:
    return f"shmstage.{side}.{ordinal}"


def label(container: str, ordinal: int | None = None) -> str:
    what = "the emulator" if ordinal is None else f"device {ordinal}"
    return what + (f" of container {container!r}" if container else "")


def mark(taken: int, sent: int, outputs: int) -> int:
    """The rings' totals as a step begins, and how many outputs show that it has finished, in one word."""
    return (taken % _WRAP * _WRAP + sent % _WRAP) * _WRAP + min(outputs, _WRAP - 1)


class Rings(NamedTuple):
    infeed: StagingArea
    outfeed: StagingArea

    def outputs_per_step(self) -> int:
        return self.infeed._segment.note % _WRAP

    def interrupted_step(self) -> tuple[int, int] | None:
        """The inputs taken and the outputs sent by a step that did not finish."""
        taken, sent = self.infeed.stats().total_out, self.outfeed.stats().total_in
        marked = self.infeed._segment.note
        inputs, outputs = (taken - marked // _WRAP**2) % _WRAP, (sent - marked // _WRAP) % _WRAP
        return (inputs, outputs) if inputs and outputs < self.outputs_per_step() else None

    def unread(self) -> int:
        return self.infeed.stats().size + self.outfeed.stats().size + bool(self.interrupted_step())


def left_behind(container: str) -> Iterator[Rings]:
    for ordinal in itertools.count():
        infeed, outfeed = (find(container, ring_name(side, ordinal)) for side in ("infeed", "outfeed"))
        if infeed is None and outfeed is None:
            return
        yield Rings(infeed or StagingArea(), outfeed or StagingArea())  # a kill may have come between the two


def claim(container: str) -> StagingArea | None:
    """The control container with its role, or None if an emulator is running."""
    while True:
        control = StagingArea(shared_name=CONTROL, container=container)
        if not control._handle.claim_role():
            return None
        if not control._segment.unlinked:
            return control


def remove(all_rings: list[Rings]) -> None:
    for rings in reversed(all_rings):  # so that a kill leaves no gap in the ordinals
        rings.outfeed.unlink()
        rings.infeed.unlink()


def remove_unless_needed(container: str, control: StagingArea) -> int:
    """Removes a dead emulator's containers, unless they hold elements. Returns how many they hold."""
    all_rings = list(left_behind(container))
    if not (unread := sum(rings.unread() for rings in all_rings)):
        remove(all_rings)
        control.unlink()
    return unread
