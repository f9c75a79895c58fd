"""Where an epoch stands, and that as versioned plain data."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

from shmstage._arguments import integer, refuse
from shmstage._errors import InvalidArgumentError

VERSION = 1


def checksum(indices: Any) -> int:
    """Of the numbers and strings among them. Other objects need not look the same in another process."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, list | tuple):
        return zlib.crc32(repr([index if type(index) is int else checksum(index) for index in indices]).encode())
    return zlib.crc32(ascii(indices).encode()) if isinstance(indices, int | str) else 0


@dataclasses.dataclass
class Position:
    """An epoch, how much of it was delivered, and what it takes to draw the same order again."""

    epoch: int = 0
    delivered: int = 0  # every batch before this one
    also_delivered: list[int] = dataclasses.field(default_factory=list)
    base_seed: int | None = None
    global_random: dict[str, Any] | None = None  # as the epoch began
    generators: list[Any] | None = None  # the samplers' own, likewise
    sampler_epoch: int | None = None
    rank: int = 0
    first_batch: int | None = None  # a checksum of that rank's first indices; None until the epoch has begun
    last_batch: list[int] | None = None  # the number and checksum of its latest

    def deliver(self, number: int, indices: Any) -> None:
        self.last_batch = [number, checksum(indices)]
        self.also_delivered.append(number)
        while self.delivered in self.also_delivered:
            self.also_delivered.remove(self.delivered)
            self.delivered += 1

    def to_state(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"version": VERSION, "settings": settings, **copy.deepcopy(vars(self))}

    @classmethod
    def from_state(cls, state: Any, settings: dict[str, Any]) -> Position:
        fields = [field.name for field in dataclasses.fields(cls)]
        if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
            raise refuse("the state's version", state["version"], f"{VERSION}. If it is newer, upgrade shmstage.")
        if not isinstance(state, Mapping) or not state.keys() >= {"version", "settings", *fields}:
            raise refuse("the state", state, "what a loader's state_dict() returned")
        if not isinstance(stored := state["settings"], Mapping):
            raise refuse("the state's settings", stored, "a dict")
        for name, value in settings.items():
            if stored.get(name) != value:
                raise InvalidArgumentError(
                    f"the state is of a loader with {name} {stored.get(name)!r}, and this one has {value!r}. "
                    "Build the loader as it was, or start the epoch afresh."
                )
        kinds = {"also_delivered": list, "global_random": dict, "generators": list, "last_batch": list}
        for name in fields:
            value, optional = state[name], getattr(cls, name, ...) is None
            if name not in kinds and not (optional and value is None):
                integer(f"the state's {name}", value)
            elif name in kinds and not isinstance(value, kinds[name]) and not (optional and value is None):
                raise refuse(f"the state's {name}", value, f"a {kinds[name].__name__}")
        return cls(**{name: copy.deepcopy(state[name]) for name in fields})
