"""A worker's exception, carried to the caller with its type and its traceback."""

import contextlib
import dataclasses
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from shmstage._base.errors import DeadlineExceededError, PeerLostError
from shmstage._containers import codec


class WorkerLost(PeerLostError, RuntimeError):
    """A loader's worker has died. It is a RuntimeError, as in torch."""


class TimedOut(DeadlineExceededError, RuntimeError):
    """A loader's timeout has passed. It is a RuntimeError, as in torch."""


class WorkerTraceback(Exception):
    pass


class _Verbatim(str):
    """Text whose repr is the text itself, for KeyError, which shows the repr of its argument."""

    def __repr__(self) -> str:
        return str(self)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _descendants(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in reversed(kind.__subclasses__()):
        yield from _descendants(child)


def _pickled(value: Any, dumps: Callable[[Any], bytes]) -> bytes:
    """The value as a pickle, or b"" if it cannot be pickled."""
    with contextlib.suppress(Exception):
        return dumps(value)
    return b""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Takes a class from a module that is there. An import would wait for a thread that is still running it."""
        with contextlib.suppress(KeyError, AttributeError):
            return functools.reduce(getattr, name.split("."), sys.modules[module])
        return super().find_class(module, name)


def _set(error: BaseException, name: str, value: Any) -> None:
    """Sets `args` or `__cause__`, also on a frozen dataclass."""
    vars(BaseException)[name].__set__(error, value)


def summary_of(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


@dataclasses.dataclass(frozen=True)
class Failure:
    text: str
    ancestry: list[str]
    pickled: bytes  # the whole error
    attributes: dict[str, bytes]  # each by itself, for an error that does not unpickle
    message: str  # likewise

    @classmethod
    def of(cls, error: BaseException, where: str, dumps: Callable[[Any], bytes] = codec.dumps) -> "Failure":
        original = "".join(traceback.format_exception(error))
        unshown = "".join(f"{note}\n" for note in vars(error).get("__notes__", []) if note not in original)
        text = f"Caught {type(error).__name__} in {where}.\nOriginal {original}{unshown}"
        message = summary_of(error).partition(": ")[2]
        attributes = {name: _pickled(value, dumps) for name, value in vars(error).items()}
        return cls(text, [_name(kind) for kind in type(error).__mro__], _pickled(error, dumps), attributes, message)

    def _rebuilt(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = _Unpickler(io.BytesIO(self.pickled)).load()
            if _name(type(error)) == self.ancestry[0]:
                return error
        known = {_name(kind): kind for kind in reversed(list(_descendants(Exception)))}
        for name in self.ancestry:
            with contextlib.suppress(Exception):
                error = known[name].__new__(known[name])
                _set(error, "args", (self.message,))
                for attribute, value in self.attributes.items():
                    vars(error)[attribute] = None
                    with contextlib.suppress(Exception):
                        vars(error)[attribute] = pickle.loads(value)
                str(error)
                return error
        return RuntimeError(self.message)

    def as_raised(self) -> BaseException:
        """The error with its own arguments, and the traceback as its cause, as `concurrent.futures` gives it."""
        error = self._rebuilt()
        _set(error, "__cause__", WorkerTraceback(f"\n{self.text}"))
        return error

    def error(self) -> BaseException:
        """The error with the traceback in its message, as torch's loader gives it."""
        if isinstance(error := self._rebuilt(), StopIteration):  # it would end the caller's loop without a word
            error = RuntimeError()
        arguments = error.args
        _set(error, "args", (_Verbatim(self.text),))
        with contextlib.suppress(Exception):
            if self.text in str(error):
                vars(error).pop("__notes__", None)  # the text has them
                return error
        # This type words its own message.
        _set(error, "args", arguments)
        _set(error, "__cause__", WorkerTraceback(self.text))
        return error
