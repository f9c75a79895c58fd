"""How an op reaches its container: by name, through a cache of handles."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable
from typing import Any, TypedDict

from shmstage._base.arguments import Deadline
from shmstage._base.errors import AlreadyExistsError, DeadlineExceededError, InvalidArgumentError
from shmstage._broker import abandoned, files, kinds, names
from shmstage._containers.base import find, wrap
from shmstage._containers.internals import Internals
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


@dataclasses.dataclass
class _Known:
    container: Any
    matched: set[Any] = dataclasses.field(default_factory=set)


ANY_DTYPES = object()
_known: dict[tuple[str, str], _Known] = {}
_by_call: dict[Hashable, Internals] = {}


def call_key(kind: kinds.Kind, expected: elements.Expected | None, where: Where) -> Hashable:
    """A key that is equal for calls that find the same container.

    Options go by their repr, as a bad 2.0 would equal a good 2.
    """
    return kind.name, expected, repr(where), os.environ.get("SHMSTAGE_CONTAINER")


def found_before(call: Hashable) -> Internals | None:
    """The container that `remember` was given for this key, unless that is gone."""
    found = _by_call.get(call)
    return None if found is None or found.is_unlinked() else found


def remember(call: Hashable, container: Any) -> Internals:
    found = _by_call[call] = Internals(container)
    return found


def _name_or_default(kind_name: str, shared_name: str) -> dict[str, Any]:
    named = bool(names.checked_name("shared_name", shared_name))
    return {
        "shared_name": shared_name if named else f"shmstage.default.{kind_name}",
        "temporary": None if named else True,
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
            **_name_or_default(f"Ordered{kind.name}" if ordered else kind.name, shared_name),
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
                    _by_call.clear()
            if self._options["temporary"]:
                abandoned.remove_some(names.Address.of(*self._key))
            if (found := find(*self._key)) is None:
                return None
            known = _known[self._key] = _Known(found)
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
