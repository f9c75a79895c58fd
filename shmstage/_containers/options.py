"""A constructor's options: checking them, and then creating the container or matching the existing one."""

import dataclasses
import inspect
import os
from typing import Any, Literal, TypedDict

from shmstage._base.arguments import byte_count, flag, integer, refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._broker import handle, names
from shmstage._broker.description import Description
from shmstage._broker.kinds import Kind
from shmstage._schema import dtypes as dtype_rules
from shmstage._schema.schema import Schema

OnPeerLost = Literal["raise", "wait", "ignore"]


class Options(TypedDict, total=False):
    """The keywords that every container takes, which `Container` explains."""

    shared_name: str
    container: str
    memory_limit: int | str | None
    if_exists: Literal["attach", "error", "replace"] | None
    temporary: bool | None
    producers: int | None
    mode: int
    on_peer_lost: OnPeerLost
    on_full: Literal["wait", "drop_oldest"] | None


def peer_lost_rule(on_peer_lost: Any) -> tuple[bool, bool]:
    """A core's `is_patient` and `ignores_lost`."""
    if not isinstance(on_peer_lost, str) or on_peer_lost not in ("raise", "wait", "ignore"):
        raise refuse("on_peer_lost", on_peer_lost, '"raise", "wait" or "ignore"')
    return on_peer_lost == "wait", on_peer_lost == "ignore"


def checked(container: object, options: Options) -> Options:
    """Refuses keywords that are not among every container's options.

    A Request would take more than any one container does.
    """
    if unknown := [name for name in options if name not in Options.__annotations__]:
        own = [
            name
            for name, each in inspect.signature(type(container)).parameters.items()
            if each.kind != each.VAR_KEYWORD
        ]
        known = ", ".join(own + list(Options.__annotations__))
        raise TypeError(f"a {type(container).__name__} has no option {unknown[0]!r}. It takes {known}.")
    return options


@dataclasses.dataclass(frozen=True)
class Request:
    """What a constructor asks for. None means whatever the existing container has, or else no limit."""

    kind: Kind
    dtypes: Any = None
    shapes: Any = None
    capacity: int | None = None
    padding_values: Any = None
    ordered: bool = False
    shared_name: str = ""
    container: str = ""
    memory_limit: int | str | None = None
    if_exists: str | None = None
    temporary: bool | None = None
    producers: int | None = None
    mode: int = 0o600
    on_peer_lost: str = "raise"
    on_full: str | None = None
    subscribers: int | None = None
    is_for_an_op: bool = False
    address_range: int = 0  # by default as large as memory
    id: str = ""  # by default a random one

    def limits(self) -> dict[str, int | None]:
        return {
            "capacity": None if self.capacity is None else integer("capacity", self.capacity),
            "memory_limit": None if self.memory_limit is None else byte_count("memory_limit", self.memory_limit),
            "producers": None if self.producers is None else integer("producers", self.producers, least=1),
            "subscribers": None if self.subscribers is None else integer("subscribers", self.subscribers),
        }

    def _drops_oldest(self, limits: dict[str, int]) -> bool:
        if not isinstance(self.on_full, str | None) or self.on_full not in (None, "wait", "drop_oldest"):
            raise refuse("on_full", self.on_full, '"wait" or "drop_oldest"')
        if self.on_full != "drop_oldest":
            return False
        if not self.kind.may_drop:
            remedy = "Subscribe with depth= instead." if self.kind.is_broadcast else "Use a StagingArea or a Queue."
            raise InvalidArgumentError(f'a {self.kind.name} cannot have on_full="drop_oldest". {remedy}')
        if not limits["capacity"] and not limits["memory_limit"]:
            raise InvalidArgumentError(
                'with no limit it is never full. Give on_full="drop_oldest" a capacity or a memory_limit.'
            )
        return True

    def open(self, fill: handle.Fill | None = None) -> handle.Handle:
        schema = Schema.parse(self.dtypes, self.shapes, self.padding_values)
        limits: dict[str, Any] = {name: value or 0 for name, value in self.limits().items()}
        patient, ignores_lost = peer_lost_rule(self.on_peer_lost)
        if self.if_exists not in (None, "attach", "error", "replace"):
            raise refuse("if_exists", self.if_exists, '"attach", "error", "replace" or None')
        if integer("mode", self.mode, most=0o777) & 0o600 != 0o600:
            raise refuse("mode", oct(self.mode), "one that lets the owner read and write, such as 0o600")
        if not schema.dtypes and self.kind.needs_dtypes:
            raise InvalidArgumentError(
                f"a {self.kind.name} needs dtypes. To open an existing one, use shmstage.attach."
            )
        if not self.kind.allows_free_dimensions and any(-1 in (shape or ()) for shape in schema.shapes):
            raise refuse("shapes", self.shapes, "fully known ones. For free dimensions use PaddingFIFOQueue.")
        name = names.checked_name("shared_name", self.shared_name)
        description = Description(
            id=self.id or os.urandom(16).hex(),
            kind=self.kind,
            container=names.resolve_container(self.container),
            shared_name=name,
            temporary=(self.temporary is not None and flag("temporary", self.temporary)) or not name,
            until_finished=self.temporary is None and bool(name),
            until_empty=self.temporary is None and bool(name) and self.is_for_an_op,
            drops_oldest=self._drops_oldest(limits),
            ordered=flag("ordered", self.ordered),
            schema=schema.to_json(),
            **limits,
        )
        address = names.Address.of(self.container, name) if name else None
        opened = handle.create(
            description, address, self.mode, self.if_exists or ("attach" if patient else None), self.address_range, fill
        )
        try:
            self.require_match(opened, schema)
        except InvalidArgumentError:
            opened.detach()
            raise
        opened.core.is_patient, opened.core.ignores_lost = patient, ignores_lost
        return opened

    def require_match(self, opened: handle.Handle, schema: Schema) -> None:
        stored, existing = opened.description, opened.callbacks.schema
        if self.kind.is_a_store or stored.kind.is_a_store:
            self._require_same_store(stored)
            return
        pairs: dict[str, Any] = {"kind": (stored.kind.name, self.kind.name), "ordered": (stored.ordered, self.ordered)}
        pairs |= {name: (getattr(stored, name), value) for name, value in self.limits().items() if value is not None}
        if self.on_full is not None:
            pairs["on_full"] = ("drop_oldest" if stored.drops_oldest else "wait", self.on_full)
        if self.dtypes is not None:
            pairs["dtypes"] = (_named_dtypes(existing), _named_dtypes(schema))
        if self.shapes is not None:
            pairs["shapes"] = (existing.declared_shapes(), schema.declared_shapes())
        if self.padding_values is not None:
            pairs["padding_values"] = (existing.join(existing.padding), schema.join(schema.padding))
        if differences := [
            f"{name} {has} (asked for {wanted})" for name, (has, wanted) in pairs.items() if has != wanted
        ]:
            raise InvalidArgumentError(
                f"{stored.label} exists with {', '.join(differences)}. "
                'Match it, use shmstage.attach, or discard it with `shmstage rm` or its class\'s if_exists="replace".'
            )

    def _require_same_store(self, stored: Description) -> None:
        if (has := stored.kind.name) != (asked := self.kind.name):
            raise InvalidArgumentError(f"{stored.label} is a {has}, and this is a {asked}. Use another shared_name.")


def _named_dtypes(schema: Schema) -> Any:
    return schema.join([dtype_rules.show(dtype) for dtype in schema.dtypes])
