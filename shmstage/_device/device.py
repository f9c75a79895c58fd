"""One emulated device: it calls the program step after step, and keeps the mark that a resume needs."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmstage._base.errors import AlreadyExistsError, InvalidArgumentError, OutOfRangeError
from shmstage._containers.base import attach
from shmstage._device import meter
from shmstage._device.feeds import INTERRUPTION, Feeds, feed_name, label, mark
from shmstage._schema.elements import Expected


@dataclasses.dataclass(frozen=True)
class Settings:
    program: bytes  # pickled, so that each device gets a copy of its own
    num_devices: int
    container: str
    capacity: int
    memory_limit: int
    resume: bool
    processes: bool
    step_time: float
    bandwidth: int


class Device:
    def __init__(self, settings: Settings, ordinal: int, table: meter.Table) -> None:
        self.settings = settings
        self.ordinal = ordinal
        self.feeds = Feeds.of(*(attach(feed_name(side, ordinal), settings.container) for side in Feeds._fields))
        self._table, self._row = table, table.rows[ordinal]
        self._switch = functools.partial(table.switch, ordinal)
        self._infeed, self._outfeed = self.feeds
        self._taken = self._sent = self._sent_at_mark = 0
        self._usual_outputs = self.feeds.outputs_per_step() or 1  # of the last step that sent any
        self._has_taken = False
        self._due = 0.0  # the total of busy time at which this step may end

    def run(self) -> None:
        current.set(self)
        self._row[meter.PID] = os.getpid()
        # The outfeed carries a failure to the host, so it is recorded before the infeed's role goes.
        with contextlib.suppress(BaseException), self._infeed.area, self._outfeed.area.producing():
            if not self._infeed.take_role():
                raise AlreadyExistsError(f"{label(self.settings.container, self.ordinal)} is still running")
            program = pickle.loads(self.settings.program) or self._echo
            self._switch(meter.BUSY)
            self._report_interruption()
            try:
                self._step_until_closed(program)
            except SystemExit as error:  # even with code 0, since the host would wait for more
                raise RuntimeError("the program has called sys.exit()") from error
        self._switch(meter.STOPPED)

    def _report_interruption(self) -> None:
        interrupted = self.feeds.interrupted_step()
        self._taken = self._infeed.area.stats().total_out
        self._sent = self._outfeed.area.stats().total_in
        if interrupted:
            # The report counts as the step's one output. So if we are killed too, it is still sent exactly once.
            self._infeed.mark = mark(self._taken - interrupted[0], self._sent, 1)
            self._switch(meter.BLOCKED)
            self._outfeed.area.put([np.array(interrupted, INTERRUPTION)])
            self._switch(meter.BUSY)
            self._sent += 1
        self._sent_at_mark = self._sent

    def _step_until_closed(self, program: Callable[[], object]) -> None:
        infeed, row = self._infeed.area, self._row
        while True:
            self._mark()
            taken = self._taken
            self._due = row[meter.BUSY] + self.settings.step_time
            try:
                program()
            except OutOfRangeError:
                if not infeed.is_closed() or infeed.size():
                    raise
                return
            self._use_up_step_time()
            self._switch(meter.BUSY)
            row[meter.STEPS] += 1
            if taken == self._taken and infeed.is_closed():
                return

    def _mark(self) -> None:
        self._usual_outputs = self._sent - self._sent_at_mark or self._usual_outputs
        self._sent_at_mark = self._sent
        self._infeed.mark = mark(self._taken, self._sent, self._usual_outputs)

    def _use_up_step_time(self) -> None:
        if self.settings.step_time:
            self._switch(meter.BUSY)
            time.sleep(max(self._due - self._row[meter.BUSY], 0))

    def _transfer(self, column: int, nbytes: int) -> None:
        self._row[column] += nbytes
        if self.settings.bandwidth:
            self._switch(meter.TRANSFER)
            time.sleep(nbytes / self.settings.bandwidth)

    def _begin_figures(self) -> None:
        """Starts the figures and the step's time at the first input, so that the program's own start is in neither."""
        self._has_taken, self._due = True, self._row[meter.BUSY] + self.settings.step_time
        if not self._row[meter.HAS_BEEN_FED]:
            self._table.note_first_infeed()

    def _echo(self) -> None:
        self.send(self.take(None, None), None)

    def take(self, expected: Expected | None, timeout: float | None) -> Any:
        if self._sent != self._sent_at_mark:  # the program loops by itself
            self._mark()
        began = self._switch(meter.STARVED)
        try:
            arrays = self._infeed.get_expected(expected, timeout)
            self._taken += 1
            if not self._has_taken:
                self._begin_figures()
            self._transfer(meter.BYTES_IN, sum([array.nbytes for array in arrays]))
        except OutOfRangeError:
            self._row[meter.LAST_WAIT_BEGAN], self._row[meter.LAST_WAIT_ENDED] = began, time.monotonic()
            raise
        finally:
            now = self._switch(meter.BUSY)
        self._outfeed.last_input_ns = int(now * 1e9)
        return arrays

    def send(self, values: Sequence[Any], timeout: float | None) -> None:
        self._use_up_step_time()
        try:
            self._transfer(meter.BYTES_OUT, sum([getattr(value, "nbytes", 0) for value in values]))
            self._switch(meter.BLOCKED)
            self._outfeed.area.put(values, timeout=timeout)
        finally:
            self._switch(meter.BUSY)
        self._sent += 1


current: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)


def current_ordinal() -> int:
    """Return the ordinal of the device whose program is running.

    Raises:
        InvalidArgumentError: This is not a device program.
    """
    if (device := current.get()) is None:
        raise InvalidArgumentError("current_ordinal() works only inside a device program")
    return device.ordinal
