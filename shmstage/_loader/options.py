"""The loader's arguments that torch's DataLoader does not have."""

from __future__ import annotations

import dataclasses
from typing import Any

from shmstage._arguments import byte_count, flag, integer, refuse, seconds
from shmstage._errors import InvalidArgumentError


def forbid(cause: str, **given: object) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise InvalidArgumentError(f"{cause} excludes {' and '.join(names)}. Leave one of them out.")


@dataclasses.dataclass(frozen=True)
class Options:
    """`shmstage.Loader` explains each. `shard` is not among them, because it belongs to the sampler."""

    seed: int | None = None
    memory_limit: int | None = None
    pad: bool = False
    padding_values: Any = None
    return_shapes: bool = False
    max_restarts: int = 3
    max_errors: int = 0
    worker_timeout: float | None = None

    @classmethod
    def checked(
        cls,
        *,
        seed: Any,
        memory_limit: Any,
        pad: Any,
        padding_values: Any,
        return_shapes: Any,
        max_restarts: Any,
        max_errors: Any,
        worker_timeout: Any,
    ) -> Options:
        if not flag("pad", pad):
            forbid("pad=False", padding_values=padding_values is not None)
        if worker_timeout is not None and not seconds("worker_timeout", worker_timeout):
            raise refuse("worker_timeout", worker_timeout, "more than 0 seconds, or None")
        return cls(
            seed=None if seed is None else integer("seed", seed),
            memory_limit=None if memory_limit is None else byte_count("memory_limit", memory_limit),
            pad=bool(pad),
            padding_values=padding_values,
            return_shapes=flag("return_shapes", return_shapes),
            max_restarts=integer("max_restarts", max_restarts),
            max_errors=integer("max_errors", max_errors),
            worker_timeout=None if worker_timeout is None else seconds("worker_timeout", worker_timeout),
        )

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {
            field.name: value
            for field, value in values
            if (value is not None if field.default is None else value != field.default)
        }

    def require_default_collation(self, *, batches: bool, custom_collate: bool) -> None:
        """Padding is done by our own collation, so there must be batches and no other."""
        if not batches or custom_collate:
            forbid("collate_fn" if batches else "batch_size=None", pad=self.pad, return_shapes=self.return_shapes)

    def require_samples_to_leave_out(self, *, batches: bool, stream: bool) -> None:
        """An iterable dataset cannot go on after an error, and a sample that is its own batch leaves nothing."""
        if stream or not batches:
            forbid("an iterable dataset" if stream else "batch_size=None", max_errors=self.max_errors)
