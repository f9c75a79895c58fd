"""What every container does: its life, its end of stream, and being found again."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, get_origin, overload

from shmstage import _arguments, _core
from shmstage._broker import handle, messages
from shmstage._broker.info import ContainerInfo, Snapshot, info_of
from shmstage._broker.kinds import Kind
from shmstage._broker.names import Address
from shmstage._containers.options import OnPeerLost, is_patient
from shmstage._containers.reservation import Reservation
from shmstage._errors import CancelledError, InvalidArgumentError, OutOfRangeError
from shmstage._schema import elements

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
C = TypeVar("C", bound="Container")
TRACEBACK_BYTES = 32 << 10
CLASSES: dict[Kind, type[Container]] = {}


def failure_text() -> bytes:
    """What readers are told of the exception that is being handled."""
    return traceback.format_exc().encode(errors="backslashreplace")[-TRACEBACK_BYTES:]


def until_closed(read: Callable[[], T]) -> Iterator[T]:
    with contextlib.suppress(OutOfRangeError):
        while True:
            yield read()


class Container:
    """What all containers have in common.

    Options:
        shared_name: Other programs reach it by this name. Without one it is private, and is reached by fork or pickle.
        container: The namespace of that name. The default is $SHMSTAGE_CONTAINER.
        memory_limit: Inserts wait while they would take what is staged above so many bytes, or text such as "2GiB".
        if_exists: If the name is taken: "attach" if all options match, "error", or "replace".
        temporary: A named container goes with its last process.
        producers: It closes once this many `producing()` blocks have ended well.
        mode: The permissions of its file. The default is 0o600.
        on_peer_lost: With "wait", this handle goes on waiting when a producer or consumer is lost.

    Lifetime:
        An object is one handle, which ends with `detach()`, its `with` block or its process. A named container stays,
        like a file, until `unlink()`, unless it is temporary. A private one goes with its last handle. Arrays that
        have been read stay valid for as long as they are kept.

    Raises:
        InvalidArgumentError: An argument is wrong, or does not match the container that has the name.
        AlreadyExistsError: The name is taken, and `if_exists` is "error".
        ResourceExhaustedError: Shared memory is full.
        DeadlineExceededError: From any call with a `timeout`, once so many seconds have passed.
        CancelledError: From any call, once the handle has detached or the container is unlinked.
    """

    def __init_subclass__(cls, kind: Kind | None = None) -> None:
        super().__init_subclass__()
        if kind:
            CLASSES[kind] = cls
            shared = (Container.__doc__ or "").partition("\n")[2]
            cls.__doc__ = f"{(cls.__doc__ or '').rstrip()}\n{shared}"  # so that help() needs no second look

    def _adopt(self, opened: handle.Handle) -> None:
        self._handle = opened
        self._core = opened.core
        self._callbacks = opened.callbacks
        self._fixed_sources: list[Any] | None = None
        self._arrived_late = False
        with contextlib.suppress(CancelledError):
            size, _, closed = self._core.shown(False)
            self._arrived_late = closed and not size

    def size(self) -> int:
        """How many elements are staged. It never waits."""
        return self._core.shown(False)[0]

    def is_closed(self) -> bool:
        """Whether the stream has been closed. It never waits."""
        return self._core.shown(False)[2]

    def stats(self) -> ContainerInfo:
        """Sizes, totals, and who is attached and waiting. It never waits."""
        self._core.shown(True)
        return info_of(self._handle.description, self._core)

    def clear(self, *, timeout: float | None = None) -> None:
        """Drop every staged element, which lets blocked inserts go on. Reservations and leases stay."""
        self._core.clear(timeout)

    def close(self, cancel_pending_enqueues: bool = False, *, timeout: float | None = None) -> None:
        """End the stream for every process. It never waits for room, and may be repeated.

        Reservations and blocked inserts still finish, unless they are cancelled.
        """
        self._core.close(_arguments.flag("cancel_pending_enqueues", cancel_pending_enqueues), timeout)

    def producing(self) -> contextlib.AbstractContextManager[Self]:
        """Count as one of the `producers`. If the block fails or its process dies, readers learn of it."""
        return self._taking_part(self._core.begin_producing)

    def consuming(self) -> contextlib.AbstractContextManager[Self]:
        """Count as a consumer. Once the last such block has ended, and until another begins, an insert that would wait
        raises: PeerLostError if that block failed or its process died, and CancelledError if it ended well."""
        return self._taking_part(self._core.begin_consuming, GeneratorExit)

    @contextlib.contextmanager
    def _taking_part(self, begin: Callable[[], _core.Party], *clean_endings: type[BaseException]) -> Iterator[Self]:
        party = begin()
        try:
            yield self
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
            party.finish(None if is_clean_exit or isinstance(error, clean_endings) else failure_text())
            raise
        party.finish(None)

    def detach(self) -> None:
        """Give up this handle. Its blocked calls raise CancelledError, and its arrays stay valid."""
        self._handle.detach()

    def unlink(self) -> None:
        """Destroy this container, and never a later one of its name. Every blocked call wakes."""
        self._handle.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        reference, passed = self._handle.reference(), handle.pass_to_new_process(self._handle)
        recipe = (_unpickle_passed, (reference, passed)) if passed else (_unpickle, (reference,))
        return (*recipe, {"on_peer_lost": "wait"}) if self._core.is_patient else recipe

    def __setstate__(self, options: dict[str, Any]) -> None:
        self._core.is_patient = is_patient(options["on_peer_lost"])

    def __repr__(self) -> str:
        description = self._handle.description
        return f"<shmstage.{description.kind.name} {description.label if description.shared_name else '(private)'}>"

    def _reserve(self, key: int, shapes: Any, timeout: float | None) -> Reservation:
        sources = self._fixed_sources if shapes is None else None
        if sources is None:
            sources = self._callbacks.labelled(elements.reserved_sources, self._callbacks.schema, shapes)
            if shapes is None:
                self._fixed_sources = sources
        reserved, arrays = self._core.reserve(key, sources, timeout)
        return Reservation(self._handle, reserved, arrays, timeout)

    def _is_readable(self, patience: Any) -> bool:
        return self._core.is_readable(None, patience)

    def _warn_if_late(self) -> None:
        if self._arrived_late and not ((seen := Snapshot.of(self._core)).size or seen.leased):
            self._arrived_late = False
            description = self._handle.description
            warnings.warn(
                f"{description.label} {messages.closing(seen)}, and was empty before this handle attached."
                + messages.start_afresh(description),
                RuntimeWarning,
                stacklevel=3,
            )

    def _until_closed(self, read: Callable[[], T]) -> Iterator[T]:
        self._warn_if_late()
        yield from until_closed(read)


def wrap(opened: handle.Handle) -> Any:
    container = object.__new__(CLASSES[opened.description.kind])
    container._adopt(opened)
    return container


def find(container: str, shared_name: str) -> Any:
    """The container, or None."""
    opened = handle.find(Address.of(container, shared_name))
    return opened and wrap(opened)


def _unpickle(reference: handle.Reference) -> Any:
    """Stored pickles name this function, so it can be neither renamed nor moved."""
    return wrap(handle.restore(reference))


def _unpickle_passed(reference: handle.Reference, descriptor: Any) -> Any:
    return wrap(handle.restore_passed(reference, descriptor.detach()))


@overload
def attach(
    shared_name: str,
    container: str = "",
    *,
    owner: str | int | None = None,
    timeout: float | None = 0,
    on_peer_lost: OnPeerLost = "raise",
    kind: None = None,
) -> Any: ...
@overload
def attach(
    shared_name: str,
    container: str = "",
    *,
    owner: str | int | None = None,
    timeout: float | None = 0,
    on_peer_lost: OnPeerLost = "raise",
    kind: type[C],
) -> C: ...
def attach(
    shared_name: str,
    container: str = "",
    *,
    owner: str | int | None = None,
    timeout: float | None = 0,
    on_peer_lost: OnPeerLost = "raise",
    kind: type[Container] | None = None,
) -> Any:
    """Open an existing container as its own class, with no schema needed.

    Args:
        owner: The name or id of another user, whose container this is.
        timeout: How long to wait for its creation. None is for ever.
        on_peer_lost: With "wait", this handle's calls go on waiting when a producer or consumer is lost.
        kind: The class that it must be of, which also tells a type checker.

    Raises:
        InvalidArgumentError: It is of another kind.
        NotFoundError: It has not been created.
        DataLossError: Its segment is damaged, foreign, or of a newer format.
    """
    seconds = None if timeout is None else _arguments.seconds("timeout", timeout)
    patient = is_patient(on_peer_lost)
    wanted = get_origin(kind) or kind or Container  # as of Queue[int]
    if wanted is not Container and wanted not in CLASSES.values():
        raise _arguments.refuse("kind", kind, "one of shmstage's classes of containers, such as shmstage.StagingArea")
    opened = handle.attach(Address.of(container, shared_name, owner), seconds)
    if (found := opened.description.kind).is_a_store or not issubclass(CLASSES[found], wanted):
        opened.detach()
        remedy = f"Open it with shmstage.{found.name}." if found.is_a_store else f"kind asks for a {wanted.__name__}."
        raise InvalidArgumentError(f"{opened.description.label} is a {found.name}. {remedy}")
    opened.core.is_patient = patient
    return wrap(opened)
