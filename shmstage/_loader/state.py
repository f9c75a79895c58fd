"""Where an epoch stands, and that as versioned plain data."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

from shmstage._arguments import INT64_MAX, integer, refuse
from shmstage._errors import InvalidArgumentError
from shmstage._loader.fetch import Task
from shmstage._loader.stream import Place

VERSION = 2
_FIELDS_OF_VERSION_1 = 10  # the first of Position's. A state of that version gets the defaults of the rest.
_ONLY_WITHIN_AN_EPOCH = ("batch_size", "drop_last", "world size", "number of ranks", "num_workers")


def checksum(indices: Any) -> int:
    """Of the numbers and strings among them. Other objects need not look the same in another process."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, list | tuple):
        return zlib.crc32(repr([index if type(index) is int else checksum(index) for index in indices]).encode())
    return zlib.crc32(ascii(indices).encode()) if isinstance(indices, int | str) else 0


@dataclasses.dataclass
class Position:
    """An epoch, how much of it was delivered, and what it takes to draw the same samples again."""

    epoch: int = 0
    delivered: int = 0  # every batch before this one
    also_delivered: list[int] = dataclasses.field(default_factory=list)  # out of order
    base_seed: int | None = None  # of the workers
    global_random: dict[str, Any] | None = None  # the global generators, before the sampler or stream began
    generators: list[Any] | None = None  # the samplers' own, likewise
    sampler_epoch: int | None = None
    rank: int = 0
    first_batch: int | None = None  # a checksum of that rank's first indices; None until the epoch has begun
    last_batch: list[int] | None = None  # the number and checksum of its latest, when the state was saved

    first_draw: dict[str, Any] | None = None  # both kinds of generator at the first index, if iter() had drawn too
    finished: bool = False  # as many batches were delivered as the sampler's length
    dataset_epoch: int | None = None  # what set_epoch last told the dataset
    pipe_seed: int | None = None  # of a DataPipe's shufflers
    spent_seeds: list[int] = dataclasses.field(default_factory=list)  # base seeds of earlier epochs
    random_now: dict[str, Any] | None = None  # the global generators at the save, where later samples depend on them
    places: list[Place | None] = dataclasses.field(default_factory=list)  # of an iterable dataset, by worker
    next_worker: int = 0  # whose turn it is, among those
    to_discard: int = 0  # batches that another rank had consumed when it saved this state

    def __post_init__(self) -> None:
        self.asked = False  # for a batch, since this position was made or loaded
        self.read_ahead = False  # whoever asked keeps one batch in hand, on which it has not trained
        self.passed = False  # the iterator has reported the end
        self.next_places: dict[int, Place] = {}  # where workers that have ended would begin the next epoch
        self._latest: Task | None = None
        self._before_latest: dict[str, Any] = {}

    @property
    def begun(self) -> bool:
        return self.first_batch is not None

    def deliver(self, task: Task) -> None:
        self._remember("delivered", "also_delivered", "_latest")
        self._latest = task
        waiting = [*self.also_delivered, task.number]
        while self.delivered in waiting:
            waiting.remove(self.delivered)
            self.delivered += 1
        self.also_delivered = waiting

    def deliver_from_stream(self, worker: int, place: Place | None) -> None:
        """`place` is None if it is just one batch further on."""
        self._remember("delivered", "places", "next_worker")
        self.places = list(self.places)
        self.places[worker] = place or (self.places[worker] or Place()).advanced()
        self.delivered, self.next_worker = self.delivered + 1, (worker + 1) % len(self.places)

    def _remember(self, *names: str) -> None:
        """Their values are replaced and never changed in place, so they need no copy."""
        self._before_latest = {name: getattr(self, name) for name in names}

    def as_trained_on(self) -> Position:
        """A copy for a state, without any batch that was only read ahead."""
        position = copy.copy(self)
        vars(position).update(self._before_latest if self.read_ahead else {})
        if task := position._latest:
            position.last_batch = [task.number, checksum(task.indices) if task.checksum is None else task.checksum]
        return position

    def to_state(self, settings: dict[str, Any]) -> dict[str, Any]:
        fields = {field.name: copy.deepcopy(getattr(self, field.name)) for field in dataclasses.fields(self)}
        places = [place and place.to_plain() for place in self.places]
        return {"version": VERSION, "settings": settings, **fields, "places": places}

    @classmethod
    def from_state(cls, state: Any, settings: dict[str, Any]) -> Position:
        position = cls(**_checked_fields(state))
        stored = state["settings"]
        differing = [name for name, value in settings.items() if stored.get(name, value) != value]
        if state["version"] == 1:
            if settings["kind of dataset"] != "map-style":
                raise _other_loader("kind of dataset", "map-style", settings["kind of dataset"])
            position.spent_seeds = [position.base_seed] if position.epoch and position.base_seed is not None else []
        between_epochs = position.finished or not position.begun
        for name in differing:
            if not (between_epochs and name in _ONLY_WITHIN_AN_EPOCH):
                raise _other_loader(name, stored[name], settings[name])
        if differing:
            position.places = []
            if position.finished:
                position.delivered = INT64_MAX  # all of them, however many there are now
        return position


def _other_loader(name: str, stored: object, here: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the state is of a loader with {name} {stored!r}, and this one has {here!r}. "
        "Build the loader as it was, or start the epoch afresh."
    )


def _checked_fields(state: Any) -> dict[str, Any]:
    version = state.get("version", VERSION) if isinstance(state, Mapping) else VERSION
    if version not in (1, VERSION):
        raise refuse("the state's version", version, f"1 to {VERSION}. If it is newer, upgrade shmstage.")
    fields = dataclasses.fields(Position)[: _FIELDS_OF_VERSION_1 if version == 1 else None]
    if not isinstance(state, Mapping) or not state.keys() >= {"version", "settings", *(field.name for field in fields)}:
        raise refuse("the state", state, "what a loader's state_dict() returned")
    if not isinstance(state["settings"], Mapping) or "seed" not in state["settings"]:
        raise refuse("the state's settings", state["settings"], "what a loader's state_dict() returned")
    for field in fields:
        value, label = state[field.name], f"the state's {field.name}"
        kind = {"list": list, "dict": dict, "bool": bool}.get(str(field.type)[:4])
        if value is None and field.default is None:
            continue
        if kind is None:
            integer(label, value)
        elif not isinstance(value, kind):
            raise refuse(label, value, f"a {kind.__name__}")
        elif str(field.type).startswith("list[int]"):
            for number in value:  # type: ignore[attr-defined]
                integer(f"one of {label}", number)
    values = {field.name: copy.deepcopy(state[field.name]) for field in fields}
    return values | {"places": list(map(_checked_place, values.get("places", [])))}


def _checked_place(plain: Any) -> Place | None:
    if plain is None:
        return None
    if not isinstance(plain, dict) or plain.keys() != set(Place._fields):
        raise refuse("one of the state's places", plain, "what a loader's state_dict() returned")
    integer("the batches to skip in the state", plain["skip"])
    return Place.from_plain(plain)
