"""The loader's arguments that torch's DataLoader does not have."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from shmstage._base.arguments import byte_count, flag, integer, refuse, seconds, spelled_out
from shmstage._base.errors import InvalidArgumentError

MOST_THREADS, MOST_MULTIPLE = 1024, 1 << 20
PADDING = ("pad", "pad_to_multiple_of", "padding_values", "return_shapes")


def forbid(cause: str, **given: object) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise InvalidArgumentError(f"{cause} excludes {' and '.join(names)}. Leave one of them out.")


class OptionKeywords(TypedDict, total=False):
    """The keywords that both loaders take beyond torch's. `shmstage.Loader` explains them."""

    seed: int | None
    memory_limit: int | str | None
    pad: bool
    pad_to_multiple_of: int | None
    padding_values: Any
    return_shapes: bool
    max_restarts: int
    shard: bool | tuple[int, int]
    max_errors: int
    worker_timeout: float | None
    num_threads: int
    fast_images: bool


def _option(default: Any, check: Callable[[str, Any], Any] = lambda name, value: value) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def _positive_seconds(name: str, value: Any) -> float:
    if not (checked := seconds(name, value)):
        raise refuse(name, value, "more than 0 seconds, or None")
    return checked


@dataclasses.dataclass(frozen=True)
class Options:
    """Those keywords with their defaults and checks. `shard` is not among them, because it belongs to the sampler."""

    seed: int | None = _option(None, integer)
    memory_limit: int | None = _option(None, byte_count)
    pad: bool = _option(False, flag)
    pad_to_multiple_of: int | None = _option(None, functools.partial(integer, least=1, most=MOST_MULTIPLE))
    padding_values: Any = _option(None)  # noqa: RUF009
    return_shapes: bool = _option(False, flag)
    max_restarts: int = _option(3, integer)
    max_errors: int = _option(0, integer)
    worker_timeout: float | None = _option(None, _positive_seconds)
    num_threads: int = _option(1, functools.partial(integer, least=1, most=MOST_THREADS))
    fast_images: bool = _option(True, flag)

    @classmethod
    def checked(cls, keywords: Mapping[str, Any]) -> Options:
        if unknown := [name for name in keywords if name not in OptionKeywords.__annotations__]:
            known = ", ".join(OptionKeywords.__annotations__)
            raise TypeError(f"a loader has no argument {unknown[0]!r}. It takes those of torch's, and {known}.")
        given = [
            field for field in dataclasses.fields(cls) if keywords.get(field.name, field.default) is not field.default
        ]
        values = {field.name: field.metadata["check"](field.name, keywords[field.name]) for field in given}
        if keywords.get("shard"):
            values.setdefault("seed", 0)  # ranks must shuffle alike
        if "pad_to_multiple_of" in values and "pad" not in keywords:
            values["pad"] = True
        if not values.get("pad"):
            forbid("pad=False", **{name: name in values for name in ("padding_values", "pad_to_multiple_of")})
        return cls(**values)

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {
            field.name: value
            for field, value in values
            if (value is not None if field.default is None else value != field.default)
        }

    def require_default_collation(self, *, batches: bool, custom_collate: bool) -> None:
        """Refuses padding unless there are batches and no `collate_fn`, since our own collation does it."""
        if not batches or custom_collate:
            forbid("collate_fn" if batches else "batch_size=None", pad=self.pad, return_shapes=self.return_shapes)

    def require_indexed_batches(self, *, batches: bool, stream: bool) -> None:
        """Refuses the options that need each sample to have an index: max_errors and num_threads."""
        if stream or not batches:
            cause = "an iterable dataset" if stream else "batch_size=None"
            forbid(cause, max_errors=self.max_errors, num_threads=self.num_threads > 1)


with_each_option = spelled_out(OptionKeywords, vars(Options()) | {"shard": False})
