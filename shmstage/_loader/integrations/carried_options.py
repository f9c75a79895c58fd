"""How our options and epoch outlast a framework's rebuild of a loader.

Lightning and Accelerate hand a new loader the old one's `collate_fn` and samplers, and drop what torch does not know.
So the options ride on the `collate_fn`, and the epoch on that and on our samplers.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from shmstage._loader.options import PADDING, Options

_NO_OPTIONS = Options()
_COUNTER_HOLDERS = ("sampler", "batch_sampler", "collate_fn")


@dataclasses.dataclass
class EpochCounter:
    """The next epoch as samplers see it. A loader shares it with its seeded sampler, and with its rebuilds."""

    upcoming: int = 0

    def take(self) -> int:
        self.upcoming += 1
        return self.upcoming - 1


class Carrier:
    """The `collate_fn` of a loader that has options of ours. It stands in for `function`."""

    def __init__(self, function: Callable[[Any], Any], options: Options, counter: EpochCounter, dataset: Any) -> None:
        self.function, self.options, self.counter, self._dataset = function, options, counter, dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "function" not in vars(self):
            raise AttributeError(name)
        return getattr(self.function, name)


def split(collate_fn: Any) -> tuple[Any, Options]:
    """The program's own `collate_fn`, and the options that ride on it."""
    return (collate_fn.function, collate_fn.options) if isinstance(collate_fn, Carrier) else (collate_fn, _NO_OPTIONS)


def inherited(options: Options, collate_fn: Any, dataset: Any) -> Options:
    """A new loader's options, with those that it takes from its `collate_fn`.

    A rebuild takes all of them. A loader of another dataset, which only borrows the function, takes the padding.
    """
    if not isinstance(collate_fn, Carrier):
        return options
    carried = collate_fn.options.given()
    if collate_fn._dataset is not dataset:
        carried = {name: carried[name] for name in carried.keys() & PADDING}
    return Options(**carried | options.given())


def counter_of_rebuild(seeded_sampler: Any, collate_fn: Any) -> EpochCounter:
    """The counter for a loader of torch's class, which a framework may have rebuilt from ours."""
    if seeded_sampler is None and not isinstance(collate_fn, Carrier):
        return EpochCounter()
    counter: EpochCounter = (collate_fn if seeded_sampler is None else seeded_sampler).counter
    return counter


def holders_for_a_copy(attributes: dict[str, Any], old: EpochCounter, new: EpochCounter) -> dict[str, Any]:
    """A loader's samplers and `collate_fn`. Each that holds the old counter, or wraps one that does, is copied."""
    copies: dict[int, Any] = {}

    def with_new_counter(holder: Any) -> Any:
        if id(holder) not in copies:
            copies[id(holder)], held = holder, getattr(holder, "__dict__", {})
            changes = {"counter": new} if held.get("counter") is old else {}
            if "sampler" in held and (inner := with_new_counter(held["sampler"])) is not held["sampler"]:
                changes["sampler"] = inner
            if changes:
                vars(clone := copy.copy(holder)).update(changes)
                copies[id(holder)] = clone
        return copies[id(holder)]

    return {name: with_new_counter(attributes[name]) for name in _COUNTER_HOLDERS}
