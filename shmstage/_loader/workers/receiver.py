"""Taking workers' results out of shared memory: in the caller's thread, or ahead of it in one that pins them."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from shmstage._base.errors import DeadlineExceededError
from shmstage._containers.array_map import ArrayMap
from shmstage._containers.map import MapStagingArea
from shmstage._loader.batch import records
from shmstage._loader.batch.records import NOTHING_TO_NOTE, Note
from shmstage._loader.stats import Costs
from shmstage._workers.failures import Failure
from shmstage._workers.status import Status

LOOK_AGAIN_SECONDS = 0.1


class Pinning(NamedTuple):
    pin: Callable[[Any], Any]  # gives a batch in page-locked memory
    prepare: Callable[[], Callable[[], None]]  # is called after the forks, and gives what prepares the pinning thread


class Result(NamedTuple):
    key: int
    batch: Any
    note: Note
    nbytes: int  # in shared memory
    costs: Costs


class Receiver:
    def __init__(self, results: ArrayMap, notes: MapStagingArea, status: Status) -> None:
        self._results, self._notes, self._status = results, notes, status
        self._reader = records.BatchReader()

    def take(self, key: int | None, timeout: float) -> Result | None:
        """Takes that key's result, or with no key any. It returns None if none comes in time."""
        try:
            key, element = self._results.get(key, timeout=timeout)
        except DeadlineExceededError:
            return None
        note_key, costs = records.read_trailer(element)
        note = self._note(key, note_key) if note_key else NOTHING_TO_NOTE
        try:
            batch = None if note.replaces_batch else self._reader.read(element)
            return Result(key, batch, note, sum([array.nbytes for array in element]), costs)
        except Exception as error:
            return Result(key, None, note._replace(failure=Failure.of(error, "unpickling a batch")), 0, costs)

    def _note(self, key: int, note_key: int) -> Note:
        # A note is put before its element, so it is missing only if its epoch has been given up.
        while key >= self._status.least_wanted:
            with contextlib.suppress(DeadlineExceededError):
                note: Note = pickle.loads(self._notes.get(note_key, timeout=LOOK_AGAIN_SECONDS)[1])
                return note
        return Note(exhausted=True)

    def has(self, key: int) -> bool:
        try:
            self._results.peek(key, timeout=0)
        except DeadlineExceededError:
            return False
        return True

    def drop_unwanted(self) -> None:
        self._results.clear()
        self._notes.clear()


class PinningReceiver(Receiver):
    """Receives batches and pins them, in a thread.

    Pinned batches that wait to be read are held to `memory_limit` too.
    """

    def __init__(
        self, results: ArrayMap, notes: MapStagingArea, status: Status, pinning: Pinning, memory_limit: int | None
    ) -> None:
        super().__init__(results, notes, status)
        self._pinning, self._memory_limit = pinning, memory_limit
        self._changed = threading.Condition()
        self._pinned: dict[int, Result] = {}
        self._in_hand: int | None = None
        self._stopping = False
        self._fatal: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(pinning.prepare(),), name="shmstage-pin-memory", daemon=True
        )
        self._thread.start()

    def _run(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
            while not self._stopping:
                self._pin_one()
        except BaseException as error:
            with self._changed:
                self._fatal = error
                self._changed.notify_all()

    def _pin_one(self) -> None:
        with self._changed:
            needed = self._status.least_wanted
            full = self._memory_limit and sum(one.nbytes for one in self._pinned.values()) >= self._memory_limit
            if full and needed in self._pinned:
                self._changed.wait(LOOK_AGAIN_SECONDS)
                return
        if not (result := super().take(needed if full else None, LOOK_AGAIN_SECONDS)):
            return
        self._in_hand = result.key
        if not result.note.replaces_batch and result.key >= self._status.least_wanted:
            try:
                result = result._replace(batch=self._pinning.pin(result.batch))
            except Exception as error:
                failure = Failure.of(error, "the pin memory thread")
                result = result._replace(batch=None, note=result.note._replace(failure=failure))
        with self._changed:
            self._pinned[result.key], self._in_hand = result, None
            self._drop_stale()
            self._changed.notify_all()

    def _drop_stale(self) -> None:
        for key in [key for key in self._pinned if key < self._status.least_wanted]:
            del self._pinned[key]

    def take(self, key: int | None, timeout: float) -> Result | None:
        def has_come() -> bool:
            return bool(self._pinned) if key is None else key in self._pinned

        with self._changed:
            self._changed.notify_all()  # the thread may wait for `least_wanted` to move on
            self._changed.wait_for(lambda: has_come() or self._fatal, timeout)
            if has_come():
                self._changed.notify_all()
                return self._pinned.pop(min(self._pinned) if key is None else key)
        if self._fatal:
            raise RuntimeError(f"the pin memory thread has ended: {self._fatal!r}") from self._fatal
        return None

    def has(self, key: int) -> bool:
        """Whether this key's result has come.

        One that the thread has only just taken is missed, and is then made twice and delivered once.
        """
        return super().has(key) or key == self._in_hand or key in self._pinned

    def drop_unwanted(self) -> None:
        super().drop_unwanted()
        with self._changed:
            self._drop_stale()

    def join(self) -> None:
        """Ends the thread. Unlinking the containers first wakes it."""
        self._stopping = True
        if threading.current_thread() is not self._thread:  # a collection may run in any thread
            with self._changed:
                self._changed.notify_all()
            self._thread.join()  # an interpreter that ended while it is inside torch would abort
        self._pinned.clear()
