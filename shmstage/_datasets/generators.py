"""Noticing that some code has drawn a random number, and undoing that."""

import gc
import pickle
import random
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    kinds = (*_KINDS, getattr(sys.modules.get("torch"), "Generator", random.Random))
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def of_this_process() -> list[Any]:
    """Wherever they are kept. Look before a fork, since this writes to every object's reference count."""
    names = getattr(vars(tempfile).get("_name_sequence"), "_rng", None)  # those of temporary files are no samples
    found = [one for one in gc.get_objects() if issubclass(type(one), _KINDS)]
    watched_anyway = (vars(random)["_inst"], np.random.mtrand._rand)
    return [one for one in found if is_generator(one) and one not in (names, *watched_anyway)]


def _state(generator: Any) -> Any:
    """In a form that == compares."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if _is_numpys(generator):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


def _is_numpys(generator: Any) -> bool:
    return generator is np.random or isinstance(generator, np.random.RandomState)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "getstate"):
        generator.setstate(state)
    elif _is_numpys(generator):
        generator.set_state(pickle.loads(state))
    else:
        generator.set_state(sys.modules["torch"].ByteTensor(list(state)))


class Snapshot:
    """The states of the global generators and of some others."""

    def __init__(self, others: Iterable[Any]) -> None:
        torch = sys.modules.get("torch")
        watched = (random, np.random, *([torch.default_generator] if torch else ()), *others)
        self._states = [(generator, _state(generator)) for generator in watched]

    def has_moved(self) -> bool:
        return any(_state(generator) != state for generator, state in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            if _state(generator) != state:
                _restore(generator, state)
