"""How an op reaches its container: by name, through a cache of handles."""

import contextlib
import copy
import dataclasses
import os
import types
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from shmstage._base.arguments import Deadline, flag
from shmstage._base.errors import AlreadyExistsError, DeadlineExceededError, InvalidArgumentError
from shmstage._broker import abandoned, files, handle, kinds, names, runs
from shmstage._containers.base import wrap
from shmstage._containers.options import Request
from shmstage._schema import dtypes as dtype_rules
from shmstage._schema import elements
from shmstage._schema.schema import Schema


class Where(TypedDict, total=False):
    """The keywords that every staging and map op takes."""

    capacity: int | None
    memory_limit: int | str | None
    container: str
    shared_name: str
    temporary: bool | None


WHERE: Where = {"capacity": None, "memory_limit": None, "container": "", "shared_name": "", "temporary": None}
MOST_CALLS = 32  # that are remembered for one name


@dataclasses.dataclass
class _Known:
    container: Any
    matched: set[Any] = dataclasses.field(default_factory=set)


ANY_DTYPES = object()
_known: dict[tuple[str, str], _Known] = {}
NAMESPACE = b"SHMSTAGE_CONTAINER"
environment = vars(os.environ)["_data"]  # its own `get` would cost as much as the whole op


class Call:
    """What an op's arguments have led to: the container's handle, and the components in the form that it takes."""

    __slots__ = ("components", "core", "dtypes", "handle", "indices", "join", "namespace", "types", "where")

    def __init__(self, container: Any, components: Any = None, join: Callable[[Any], Any] | None = None) -> None:
        self.handle, self.core, self.components, self.join = container._handle, container._core, components, join


class Calls:
    """The calls that one op has had. One that is repeated need not check its arguments, or look for its container.

    Attributes:
        last: The latest that was found, if comparing its arguments by `==` is enough. The quickest ops try it first.
    """

    def __init__(self) -> None:
        self.clear()
        _all_calls.append(self)

    def clear(self) -> None:
        self._by_name: dict[Any, list[Any]] = {}
        self.last: Any = types.SimpleNamespace(where=None)

    def find(self, where: Any, dtypes: Any, indices: Any) -> Call | None:
        try:
            for call in self._by_name[where.get("shared_name")]:
                if (
                    call.where == where
                    and call.dtypes == dtypes
                    and call.indices == indices
                    and call.namespace == environment.get(NAMESPACE)
                    and (not call.types or call.types == _types_in(where))  # as a bad 2.0 equals a good 2
                    and not call.core.unlinked
                ):
                    self.last = self.last if call.types else call
                    return call  # type: ignore[no-any-return]
        except (KeyError, TypeError, ValueError):  # it is new, or has arguments that cannot be compared
            pass
        return None

    def keep(self, call: Any, where: Any, dtypes: Any, indices: Any) -> Call:
        if not isinstance(indices, np.ndarray):
            call.where, call.dtypes, call.indices = where, copy.copy(dtypes), copy.copy(indices)
            has_numbers = any(type(value) is not str for value in where.values())
            call.namespace, call.types = environment.get(NAMESPACE), has_numbers and _types_in(where)
            name = where.get("shared_name")
            self._by_name[name] = [call, *self._by_name.get(name, ())][:MOST_CALLS]
        return call  # type: ignore[no-any-return]


_all_calls: list[Calls] = []


def _forget_calls() -> None:
    for calls in _all_calls:
        calls.clear()


runs.at_exit += [_forget_calls, _known.clear]  # an op in a later exit handler must not use a container that has gone


def _types_in(where: Any) -> list[type]:
    return [*map(type, where.values())]


def _name_or_default(kind_name: str, shared_name: str, temporary: bool | None) -> dict[str, Any]:
    named = bool(names.checked_name("shared_name", shared_name))
    return {
        "shared_name": shared_name if named else f"shmstage.default.{kind_name}",
        "temporary": (None if named else True) if temporary is None else flag("temporary", temporary),
    }


class Lookup:
    """One call's search. `dtypes` is ANY_DTYPES where any will do, or None for a kind that needs none."""

    def __init__(
        self,
        kind: kinds.Kind,
        ordered: bool,
        dtypes: Any,
        /,
        *,
        capacity: int | None = None,
        memory_limit: int | str | None = None,
        container: str = "",
        shared_name: str = "",
        temporary: bool | None = None,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(
                f"this op has no option {next(iter(unknown))!r}. It takes {', '.join(Where.__annotations__)}, "
                "and if it can wait, a timeout in seconds."
            )
        self._kind = kind
        takes_any = (dtypes is None and not kind.needs_dtypes) or dtypes is ANY_DTYPES
        self._dtypes = None if takes_any else dtypes
        self.expected = None if takes_any else elements.expectation(dtypes)
        self._options: dict[str, Any] = {
            "ordered": ordered,
            "capacity": capacity,
            "memory_limit": memory_limit,
            "container": names.resolve_container(container),
            **_name_or_default(f"Ordered{kind.name}" if ordered else kind.name, shared_name, temporary),
            "is_for_an_op": True,
        }
        self._key = self._options["container"], self._options["shared_name"]

    def existing(self) -> Any:
        """The container if it exists, or None."""
        known = _known.get(self._key)
        if known is None or known.container._core.unlinked:
            Request(self._kind, **self._options).limits()
            for key, stale in list(_known.items()):
                if stale.container._core.unlinked:
                    _known.pop(key, None)
                    _forget_calls()
            abandoned.remove_some(address := names.Address.of(*self._key))
            if (found := handle.find(address)) is None:
                return None
            found.look_for_broken_run()
            known = _known[self._key] = _Known(wrap(found))
        if (asked := (self._kind.name, self.expected, repr(self._options))) not in known.matched:
            self._require_match(known.container)
            known.matched.add(asked)
        return known.container

    def created(self, check: Callable[[Schema], object]) -> Any:
        """The container, which is created if need be.

        `check` sees the call's arguments first, so that a bad call creates nothing.
        """
        while (found := self.existing()) is None:
            check(self._schema())
            with contextlib.suppress(AlreadyExistsError):
                request = Request(self._kind, dtypes=self._dtypes, if_exists="error", **self._options)
                _known[self._key] = _Known(wrap(request.open()))
        return found

    def awaited(self, check: Callable[[Schema], object], deadline: Deadline) -> Any:
        if (found := self.existing()) is not None:
            return found
        check(self._schema())
        for _ in files.pauses(deadline.left()):
            if (found := self.existing()) is not None:
                return found
        raise DeadlineExceededError(
            f"timed out waiting for {names.label(*self._key)} to be created. Its first insert creates it."
        )

    def _schema(self) -> Schema:
        return Schema.parse(self._dtypes)

    def _require_match(self, container: Any) -> None:
        Request(self._kind, **self._options).require_match(container._handle, Schema())
        if container._callbacks.schema.branches:
            raise InvalidArgumentError(
                f"{names.label(*self._key)} has nested dtypes, and ops take flat lists. Use its methods."
            )
        has, asked = container._callbacks.schema.dtypes, self._schema().dtypes
        if has and asked and has != asked:
            shown = [", ".join(map(dtype_rules.show, dtypes)) for dtypes in (has, asked)]
            raise InvalidArgumentError(
                f"{names.label(*self._key)} has dtypes [{shown[0]}], but the op asks for [{shown[1]}]"
            )
