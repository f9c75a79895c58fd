"""Containers on a Ray cluster: `expose` one to every node, or `stream` a Ray Data dataset into one."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shmstage.ray needs Ray. In the shmstage checkout, run: pip install '.[ray]'", name="ray"
    ) from error

from shmstage._base.arguments import flag, integer, refuse
from shmstage._base.cached import cached_property
from shmstage._base.errors import InvalidArgumentError, NotFoundError, PeerLostError
from shmstage._broker.description import Description
from shmstage._broker.kinds import Kind
from shmstage._containers.base import Container
from shmstage._containers.internals import Internals
from shmstage._containers.shared_array import SharedArray
from shmstage._ray import refusals
from shmstage._ray.gateway import Express, Gateway
from shmstage._ray.link import Actors, Link
from shmstage._ray.remote import Remote
from shmstage._schema.schema import Schema

__all__ = ["expose", "stream"]

_CONCURRENT_CALLS = 1_000_000


class _Exposed:
    """A handle for Ray's tasks.

    On its first use in a process it attaches directly if it can, and otherwise turns to the actors.
    """

    def __init__(self, actors: Actors, pickled: bytes, description: Description) -> None:
        self._actors, self._pickled, self._description = actors, pickled, description

    @cached_property
    def _target(self) -> Any:
        try:
            return pickle.loads(self._pickled)
        except (NotFoundError, InvalidArgumentError):
            return Remote(Link(self._actors, self._description.label), self._description)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = vars(self)[name] = refusals.guarded(self._description, self._target, name)
        return found

    def __iter__(self) -> Iterator[Any]:
        refusals.require_iterable(self._description)
        elements: Iterator[Any] = iter(self._target)
        return elements

    def __enter__(self) -> _Exposed:
        return self

    def __exit__(self, *exception: object) -> None:
        self._target.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Exposed, (self._actors, self._pickled, self._description)

    def __repr__(self) -> str:
        return f"<shmstage.ray handle of {self._description.label}>"


def expose(container: Any) -> Any:
    """Return a picklable handle with the container's methods, for any task or actor of the cluster.

    Call it on the container's host. It works for as long as this process lives.

    Raises:
        PeerLostError: The actor could not start, or could not reach the container.
    """
    if isinstance(container, _Exposed):
        return container
    if isinstance(container, SharedArray):
        raise InvalidArgumentError("a SharedArray is one host's memory. Attach to it by name there, or use ray.put.")
    if not isinstance(container, Container):
        raise refuse("container", container, "a shmstage container")
    pickled, description = cloudpickle.dumps(container), Internals(container).description
    if not ray.is_initialized():
        ray.init()
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
    actors = Actors(
        ray.remote(Gateway).options(scheduling_strategy=here, max_concurrency=_CONCURRENT_CALLS, **options).remote(),
        ray.remote(Express).options(scheduling_strategy=here, **options).remote(),
    )
    try:
        return _Exposed(actors, ray.get([actor.attach.remote(pickled) for actor in actors])[0], description)
    except ray.exceptions.RayError as error:
        raise PeerLostError(f"{description.label} cannot be exposed. Is its host a Ray node? {error}") from error


def _element(schema: Schema, kind: Kind, columns: dict[str, Any]) -> Any:
    if kind.holds_objects:
        return columns
    if schema.names:
        return {name: columns[name] for name in schema.names} if columns.keys() >= set(schema.names) else columns
    values = tuple(columns.values())
    return values[0] if len(values) == 1 and schema.structure != "tuple" else values


def stream(dataset: Any, container: Any, *, batch_size: int | None = None, drop_last: bool = False) -> int:
    """Run a Ray Data dataset into a container or an exposed handle, and return how many elements that made.

    An element is a row, or `batch_size` of them. Columns go by name into dict elements, and otherwise
    in order; a map's keys count from 0. The call is one producing() block, so readers learn of a failure.
    At the end the container is closed, unless it counts its `producers`.
    """
    if not isinstance(container, Container | _Exposed):
        raise refuse("container", container, "a shmstage container, or what expose returned")
    size = 256 if batch_size is None else integer("batch_size", batch_size, least=1)
    drop_last = flag("drop_last", drop_last) and batch_size is not None
    description = container._description if isinstance(container, _Exposed) else Internals(container).description
    schema, insert = Schema.from_json(description.schema), getattr(container, description.kind.insert)
    count = 0
    with container.producing():
        for batch in dataset.iter_batches(batch_size=size, batch_format="numpy", drop_last=drop_last):
            rows = (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
            for columns in [batch] if batch_size else rows:
                element = _element(schema, description.kind, columns)
                if description.kind.has_keys:
                    insert(count, element)
                else:
                    insert(element)
                count += 1
        if not description.producers:
            container.close()
    return count
