"""The random generators that datasets and samplers draw from: seeding them, and their state as plain data."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def mixed(*numbers: int) -> int:
    """A seed from several. Stored states rely on it, so it can never change."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8], "little") >> 1


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _globals() -> dict[str, Any]:
    torch = {"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else {}
    return {"random": random, "numpy": np.random, **torch}


def _raw_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_raw_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return list(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state


def state_of(generator: Any) -> Any:
    return _plain(_raw_state(generator))


def restore(generator: Any, state: Any) -> None:
    current = _raw_state(generator)
    if isinstance(current, tuple):
        state = tuple(tuple(part) if isinstance(part, list) else part for part in state)
    _set_raw_state(generator, current.new_tensor(state) if hasattr(current, "new_tensor") else state)


def is_generator(value: Any) -> bool:
    return isinstance(value, np.random.Generator | random.Random) or hasattr(value, "get_state")


def global_states() -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in _globals().items()}


@contextlib.contextmanager
def borrowed(start: int | dict[str, Any]) -> Iterator[None]:
    """Runs a block from a seed or from stored states, and leaves the caller's random streams as they were."""
    generators = _globals()
    saved = {name: _raw_state(generator) for name, generator in generators.items()}
    try:
        if isinstance(start, int):
            seed_globals(start)
        else:
            for name in generators.keys() & start.keys():
                restore(generators[name], start[name])
        yield
    finally:
        for name, state in saved.items():
            _set_raw_state(generators[name], state)
