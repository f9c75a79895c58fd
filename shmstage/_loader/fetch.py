"""Loading one batch, in a worker or in the caller's process."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Task(NamedTuple):
    number: int  # of the batch, in its epoch
    indices: Any = None
    checksum: int | None = 0  # of the indices; None if they are our own list, so that it can wait for a state
    seed: int | None = None  # for this batch alone


class Exhausted(Exception):
    """The epoch, or one worker's iterable dataset, has ended."""


def show_indices(indices: Any) -> str:
    shown = reprlib.Repr()
    shown.maxlist = shown.maxtuple = 1024
    return shown.repr(indices)


def add_note(error: BaseException, note: str) -> None:
    """BaseException.add_note, which Python 3.10 lacks."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:  # a dataset may raise one object again and again
        notes.append(note)


@dataclasses.dataclass(frozen=True)
class Fetcher:
    dataset: Any
    batches: bool
    batch_size: int
    drop_last: bool
    collate: Callable[[Any], Any]

    def fetch(self, indices: Any) -> Any:
        """A batch of a map-style dataset. An error gets a note of the samples that it came from."""
        dataset, index, samples = self.dataset, indices, []
        one_sample = not self.batches
        try:
            if not self.batches:
                return self.collate(dataset[index])
            if get_many := getattr(dataset, "__getitems__", None):
                return self.collate(get_many(indices))
            one_sample = True
            for index in indices:
                samples.append(dataset[index])
            one_sample = False
            return self.collate(samples)
        except Exception as error:
            what = f"sample {show_indices(index)}" if one_sample else f"samples {show_indices(indices)}"
            add_note(error, f"The loader was loading {what}.")
            raise
