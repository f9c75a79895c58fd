"""The states of random generators: reading them, noticing that some code has drawn a number, and undoing that."""

import ctypes
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

MOST_SEARCHED = 500  # objects
_KINDS = (random.Random, np.random.RandomState, np.random.Generator)
_TWISTER_BYTES = 4 * 625  # the Mersenne Twister's words, and its position among them


def global_generators() -> dict[str, Any]:
    """The global generators of `random`, NumPy and torch, with the current GPU's once the process uses one."""
    found = {"random": vars(random)["_inst"], "numpy": np.random.mtrand._rand}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def has_state(value: Any) -> bool:
    """Whether this is a generator of `random`, NumPy or torch whose state can be saved."""
    kinds = (*_KINDS, getattr(sys.modules.get("torch"), "Generator", random.Random))
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def held_by(holder: Any, is_wanted: Callable[[Any], bool] = has_state) -> list[Any]:
    """The random generators, or whatever is wanted, among an object's attributes, their attributes and short lists."""
    queue = [holder]
    for value in itertools.islice(queue, MOST_SEARCHED):
        if type(value) in (list, tuple):
            queue += value if len(value) < 64 else ()
        elif not isinstance(value, type | types.ModuleType) and not is_wanted(value):
            queue += getattr(value, "__dict__", {}).values()
    return list({id(value): value for value in queue if is_wanted(value)}.values())


def get_state(generator: Any) -> Any:
    """A generator's state, in the form that its own library gives."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _full_state(generator: Any) -> Any:
    return generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else get_state(generator)


def _fields(instance: Any, kind: type) -> bytes:
    """The memory of an object of a class that is written in C, without its reference count."""
    return ctypes.string_at(id(instance) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


def _comparable(generator: Any) -> Any:
    """A generator's state, in a form that == compares.

    A Mersenne Twister's is read from memory, as asking takes 15 to 90 µs.
    """
    kind = type(generator)
    if kind is random.Random:
        return _fields(generator, kind.__mro__[1]), generator.gauss_next
    if kind is np.random.RandomState and type(bits := generator._bit_generator) is np.random.MT19937:
        # The object itself has the normal deviate that it keeps for the next call.
        return _fields(generator, kind), ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    state = _full_state(generator)
    return state.numpy().tobytes() if hasattr(state, "numpy") else pickle.dumps(state)


class Generators:
    """The global generators and some others."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._others = list({id(one): one for one in others}.values())
        self._latest: dict[int, tuple[Any, Any, Any]] = {}

    def snapshot(self) -> "Snapshot":
        states = []
        for generator in (*global_generators().values(), *self._others):
            now, known = _comparable(generator), self._latest.get(id(generator))
            if not known or known[1] != now:
                known = self._latest[id(generator)] = generator, now, _full_state(generator)
            states.append(known)
        return Snapshot(states)


class Snapshot:
    """The states of some generators at one moment."""

    def __init__(self, states: list[tuple[Any, Any, Any]]) -> None:
        self._states = states

    def has_moved(self) -> bool:
        return any(_comparable(generator) != then for generator, then, _ in self._states)

    def restore(self) -> None:
        for generator, then, state in self._states:
            if _comparable(generator) != then:
                set_state(generator, state)
