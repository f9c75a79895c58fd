"""The errors. They carry TensorFlow's names, and derive from the built-in that users would catch."""

import itertools
import sys
import traceback
import warnings
from typing import Any, NamedTuple


class OtherElement(NamedTuple):
    """The next element is not what the read expects."""

    dtypes: tuple[Any, ...]  # of that element


class Error(Exception):
    """The base of every shmstage error."""

    enqueued: int = 0
    """How many elements an `enqueue_many` inserted before it failed."""


class InvalidArgumentError(Error, ValueError):
    """A wrong dtype, shape, structure, index, option or ordinal, or a mismatch on attach."""

    _reason: OtherElement | None = None


class DuplicateKeyError(InvalidArgumentError):
    """A map has this key or one of these components already, or someone is writing or has leased it."""


class OutOfRangeError(Error, EOFError):
    """The container is closed, and too few elements are left."""


class CancelledError(Error):
    """An insert into a closed container, or any use of an unlinked or detached one."""


class DeadlineExceededError(Error, TimeoutError):
    """The timeout passed."""


class ResourceExhaustedError(Error):
    """An element can never fit, shared memory is full, or a stated limit is reached."""


class NotFoundError(Error, LookupError):
    """There is no such container."""


class AlreadyExistsError(Error):
    """The name is taken."""


class PeerLostError(Error):
    """A producer, device or worker failed. `pid` and `traceback` are None where unknown."""

    def __init__(self, message: str, pid: int | None = None, traceback: str | None = None) -> None:
        super().__init__(message)
        self.pid = pid
        self.traceback = traceback


class DataLossError(Error):
    """The segment is damaged, foreign, or of a newer format."""


def add_note(error: BaseException, note: str) -> None:
    """Adds a note to an error, as BaseException.add_note does from Python 3.11."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:  # a dataset may raise one object again and again
        notes.append(note)


def warn_caller(text: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the first frame outside this package and torch's loader, however deep the call has gone."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda module: module.startswith(("shmstage.", "torch.utils.data.")), modules)
    warnings.warn(text, category, stacklevel=len(list(ours)) + 1)


def with_reason(error: InvalidArgumentError, reason: OtherElement) -> InvalidArgumentError:
    """Marks an error that our own code must tell from others. A subclass would change the type that users see."""
    error._reason = reason
    return error


def reason_of(error: InvalidArgumentError) -> OtherElement | None:
    return error._reason


for _error in (Error, DuplicateKeyError, *Error.__subclasses__()):
    _error.__module__ = "shmstage"
