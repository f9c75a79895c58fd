"""A worker's exception, carried to the caller with its type and its traceback."""

import contextlib
import dataclasses
import pickle
import traceback
from collections.abc import Iterator

from shmstage._errors import DeadlineExceededError, PeerLostError


class WorkerLost(PeerLostError, RuntimeError):
    """torch raises RuntimeError here."""


class TimedOut(DeadlineExceededError, RuntimeError):
    """torch raises RuntimeError here."""


class WorkerTraceback(Exception):
    pass


class _Verbatim(str):
    """KeyError shows the repr of its argument."""

    def __repr__(self) -> str:
        return str(self)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _descendants(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    yield kind
    for child in reversed(kind.__subclasses__()):
        yield from _descendants(child)


@dataclasses.dataclass(frozen=True)
class Failure:
    text: str
    ancestry: list[str]
    pickled: bytes

    @classmethod
    def of(cls, error: Exception, where: str) -> "Failure":
        text = f"Caught {type(error).__name__} in {where}.\nOriginal {''.join(traceback.format_exception(error))}"
        if isinstance(error, StopIteration):  # it would end the caller's loop without a word
            error = RuntimeError()
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(text, [_name(kind) for kind in type(error).__mro__], pickled)

    def _rebuilt(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.pickled)
            return error
        known = {_name(kind): kind for kind in reversed(list(_descendants(Exception)))}
        for name in self.ancestry:
            with contextlib.suppress(Exception):
                error = known[name].__new__(known[name])
                str(error)
                return error
        return RuntimeError()

    def error(self) -> BaseException:
        error = self._rebuilt()
        arguments, error.args = error.args, (_Verbatim(self.text),)
        with contextlib.suppress(Exception):
            if self.text in str(error):
                return error
        # This type words its own message.
        error.args, error.__cause__ = arguments, WorkerTraceback(self.text)
        return error
