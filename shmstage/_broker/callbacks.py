"""What the core calls in Python when it leaves its usual path: to convert input, to warn, and to word errors."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmstage import _core
from shmstage._base import arguments
from shmstage._base.errors import DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError, warn_caller
from shmstage._broker import messages
from shmstage._broker.description import Description
from shmstage._broker.info import Snapshot, Want, traceback_of
from shmstage._schema import dtypes, elements, strings
from shmstage._schema.schema import Schema

P = ParamSpec("P")
R = TypeVar("R")

ABSENT_PRODUCERS_SECONDS = 30.0


class Callbacks:
    def __init__(self, description: Description, path: str | None) -> None:
        self.description = description
        self.path = path
        self.schema = Schema.from_json(description.schema)
        self.unlinked_here = False
        self.has_counted_producers = False
        self._warned_of: set[tuple[int, int]] = set()
        self.on_wait: Callable[[_core.Handle, float], None] | None = None

    def labelled(self, check: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls a check whose errors do not know which container they are about."""
        try:
            return check(*args, **kwargs)
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            error.args = (f"{self.description.label}: {error}",)
            raise error from error.__cause__

    def schema_for_core(self) -> tuple[int, tuple[Any, ...], dict[Any, bytes], Mapping[bytes, np.dtype[Any]]]:
        return *self.schema.for_core(), dtypes.TEXTS, dtypes.BY_TEXT

    def convert(self, values: Any, indices: Any, many: int) -> elements.Converted:
        if type(values) is elements.Converted:
            return values
        if indices is None and self.description.kind.has_keys and self.schema.names and isinstance(values, Mapping):
            indices = list(values)
        return self.labelled(elements.convert, self.schema, values, indices, bool(many))

    def flatten(self, values: Any) -> Any:
        """The leaves of a nested element, or None to leave it to `convert`."""
        try:
            return None if type(values) is elements.Converted else self.schema.split("", values)
        except InvalidArgumentError:
            return None

    def join(self, arrays: tuple[NDArray[Any], ...]) -> Any:
        return self.schema.join(arrays)

    def seconds(self, timeout: Any) -> float:
        return self.labelled(arguments.seconds, "timeout", timeout)

    def key(self, key: Any) -> int:
        return self.labelled(arguments.integer, "key", key, -(2**63))

    def copy(self, copy: Any) -> bool:
        return self.labelled(arguments.copy_choice, copy)

    def decode(self, empty: NDArray[Any], payload: bytes) -> NDArray[Any]:
        return strings.decode(empty, payload)

    def pad_strings(self, batch: NDArray[Any], row: int, index: int, strings: NDArray[Any]) -> None:
        if strings.shape != batch.shape[1:]:
            batch[row, ...] = self.schema.padding_item(index)
        corner: Any = (row, *map(slice, strings.shape), ...)
        batch[corner] = strings

    def compare(self, arrays: tuple[NDArray[Any], ...], expected: elements.Expected | None) -> None:
        if expected is not None:
            self.labelled(elements.compare, arrays, expected)

    def _warn(self, text: str) -> None:
        warn_caller(f"{self.description.label}: {text}")

    def warn_of_loss(self) -> None:
        self._warn(
            "a read has failed, and what it had taken is lost. It could not be put back, because its key has been put "
            "again, another thread has read on in its subscription, shared memory is full, or a stopped process has "
            "the lock."
        )

    def warn_of_dropped_lease(self) -> None:
        self._warn(messages.DROPPED_LEASE)

    def warn_of_own_leases(self, elements: int) -> None:
        self._warn(
            f"it is closed, and this read waits only for the {elements} elements that its own handle has leased. "
            "Call ack() or abort() on each lease, or use it in a `with` block."
        )

    def warn_of_lost_producers(self, core: _core.Handle) -> None:
        """Warns of each once, for a handle that ignores them."""
        for lost in (seen := Snapshot.of(core)).of_kind(_core.TICKET_LOST):
            if (lost.owner, lost.since_ns) not in self._warned_of:
                self._warned_of.add((lost.owner, lost.since_ns))
                text = traceback_of(lost, core).decode(errors="replace").strip().rpartition("\n")[2]
                outcome = f"failed with {text}" if text else "died"
                self._warn(f"a producer (pid {lost.pid}) {outcome}. It counts as one that has finished.")
        while len(self._warned_of) < seen.producers_ended() - seen.producers_done:
            self._warned_of.add((0, len(self._warned_of)))
            self._warn("a producer was lost, and another has begun since. It counts as one that has finished.")

    def still_waiting(self, core: _core.Handle, ticket_kind: int, seconds: float) -> None:
        if core.ignores_lost and ticket_kind != _core.TICKET_WRITER:
            self.warn_of_lost_producers(core)
        if self.on_wait:
            self.on_wait(core, seconds)
        expected = self.description.producers
        is_long_read = ticket_kind != _core.TICKET_WRITER and seconds >= ABSENT_PRODUCERS_SECONDS
        if self.has_counted_producers or not expected or not is_long_read:
            return
        seen = Snapshot.of(core)
        came = seen.producers_done + len(seen.of_kind(_core.TICKET_PRODUCER, _core.TICKET_LOST))
        self.has_counted_producers = True
        if came < expected:
            self._warn(
                f"a read has waited {seconds:.0f} s, and only {came} of {expected} producers have come. "
                "Each must run inside `with container.producing():`."
            )

    def not_there_yet(self, wanted: int, leased: int, size: int) -> Exception:
        if self.description.kind.is_broadcast:
            return DeadlineExceededError(f"{self.description.label}: timed out waiting for a further element.")
        return DeadlineExceededError(messages.not_there_yet(self.description.label, wanted, leased, size))

    def error(
        self,
        core: _core.Handle,
        status: int,
        detail: int,
        problem: str | None,
        *want: int,
    ) -> Exception:
        if status == _core.ST_DETACHED and self.unlinked_here:
            status = _core.ST_UNLINKED
        if core.ignores_lost and status in (_core.ST_END, _core.ST_TIMEOUT):
            self.warn_of_lost_producers(core)
        return messages.explain(self.description, self.path, core, status, detail, problem, Want(*want))
