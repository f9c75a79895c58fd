"""What every container does: its life, its end of stream, and being found again."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, get_origin, overload

from shmstage import _core
from shmstage._base import arguments
from shmstage._base.errors import CancelledError, InvalidArgumentError, OutOfRangeError
from shmstage._broker import handle, kinds, messages
from shmstage._broker.info import ContainerInfo, Snapshot, info_of
from shmstage._broker.kinds import Kind
from shmstage._broker.names import Address
from shmstage._containers import shared_array
from shmstage._containers.options import OnPeerLost, peer_lost_rule
from shmstage._containers.reservation import Reservation
from shmstage._schema import elements

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
C = TypeVar("C", bound="Container | shared_array.SharedArray")
TRACEBACK_BYTES = 32 << 10
CLASSES: dict[Kind, type[Container]] = {}
_OF_ONE_HANDLE = frozenset(("_handle", "_core", "_callbacks", "_fixed_sources", "_arrived_late", "_closed_in"))


def failure_text(error: BaseException) -> bytes | None:
    """What peers are told of the exception that has ended a block, or None if that was `sys.exit(0)`."""
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    return "".join(traceback.format_exception(error)).encode(errors="backslashreplace")[-TRACEBACK_BYTES:]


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
        if_exists: If the name is taken: "attach" if all options match, "error", or "replace". The default attaches
            too, but its `producing()` refuses to go on behind the unread elements of a run that broke off.
        temporary: When a named container goes. See below.
        producers: It closes once this many `producing()` blocks have ended well.
        mode: The permissions of its file. The default is 0o600.
        on_peer_lost: With "wait", this handle goes on waiting when a producer or consumer is lost. With "ignore",
            it warns of a lost producer, and counts it as one that has finished.
        on_full: With "drop_oldest", inserts never wait, and drop the oldest elements that are in their way.
            It is for StagingArea, the two tensor queues and Queue.

    Lifetime:
        An object is one handle, which ends with `detach()`, its `with` block or its process. A private container goes
        with its last handle. So does a named one, once it is closed and empty and a reader has been told of the end.
        With `temporary=False` it stays until `unlink()`. With `temporary=True` it goes with its last handle whatever it
        holds, unless it was closed well and waits for its first reader. Arrays stay valid for as long as they are kept.

    Raises:
        InvalidArgumentError: An argument is wrong, or does not match the container that has the name.
        AlreadyExistsError: The name is taken, and `if_exists` is "error".
        ResourceExhaustedError: Shared memory is full.
        DeadlineExceededError: From any call with a `timeout`, once so many seconds have passed.
        CancelledError: From any call, once the handle has detached or the container is unlinked.
    """

    __slots__ = ("__dict__", "__weakref__", "_core")  # so that `direct_put` finds `_core` without a lookup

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
        if opened.address and not opened.found_broken_run:
            self._core.join_run()
        with contextlib.suppress(CancelledError):
            size, _, closed = self._core.shown(False)
            self._arrived_late = closed and not size

    def size(self) -> int:
        """Return how many elements can be read. It never waits."""
        return self._core.shown(False)[0]

    def is_closed(self) -> bool:
        """Whether the stream has been closed. It never waits."""
        if self._core.shown(False)[2]:
            return True
        if not self._core.ignores_lost or not (awaited := self._handle.description.producers):
            return False
        return (seen := Snapshot.of(self._core)).producers_ended() >= awaited and not seen.of_kind(
            _core.TICKET_PRODUCER
        )

    def stats(self) -> ContainerInfo:
        """Return the container's sizes and totals, and who is attached and waiting. It never waits."""
        self._core.shown(True)
        return info_of(self._handle.description, self._core)

    def clear(self, *, timeout: float | None = None) -> None:
        """Drop every staged element, which lets blocked inserts go on. Reservations and leases stay."""
        self._core.clear(timeout)

    def close(self, cancel_pending_enqueues: bool = False, *, timeout: float | None = None) -> None:
        """End the stream for every process. It never waits for room, and may be repeated.

        Reservations and blocked inserts still finish, unless they are cancelled.
        """
        self._core.close(arguments.flag("cancel_pending_enqueues", cancel_pending_enqueues), timeout)

    def producing(self, *, timeout: float | None = None) -> contextlib.AbstractContextManager[Self]:
        """Count as one of the `producers`. If the block fails or its process dies, readers learn of it.

        Raises:
            AlreadyExistsError: It holds unread elements of a run that broke off, and `if_exists` was not given.
        """
        return self._taking_part(lambda: self._begin_producing(timeout))

    def _begin_producing(self, timeout: float | None) -> _core.Participant:
        if self._handle.found_broken_run:
            if self._handle.holds_broken_run():
                raise messages.broken_run(self._handle.description.label)
            self._handle.join_run()
        return self._core.begin_producing(timeout)

    def consuming(self, *, timeout: float | None = None) -> contextlib.AbstractContextManager[Self]:
        """Count as a consumer. Once the last such block has ended, and until another begins, an insert that would wait
        raises: PeerLostError if that block failed or its process died, and CancelledError if it ended well."""
        return self._taking_part(lambda: self._core.begin_consuming(timeout), GeneratorExit)

    @contextlib.contextmanager
    def _taking_part(
        self, begin: Callable[[], _core.Participant], *clean_endings: type[BaseException]
    ) -> Iterator[Self]:
        participant = begin()
        try:
            yield self
        except BaseException as error:
            participant.finish(None if isinstance(error, clean_endings) else failure_text(error))
            raise
        participant.finish(None)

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
        subclass = None if type(self) in CLASSES.values() else type(self)
        arguments = reference, subclass, self._core.is_patient, self._handle.found_broken_run, self._core.ignores_lost
        recipe = (_unpickle_passed, (passed, *arguments)) if passed else (_unpickle, arguments)
        state = self.__getstate__() if subclass else None
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name not in _OF_ONE_HANDLE}
        return *recipe, state

    def __getstate__(self) -> Any:
        """The attributes to pickle, of which only a subclass's own are kept."""
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if type(self) in CLASSES.values():  # only a stored pickle gives these classes a state
            self._core.is_patient = state["on_peer_lost"] == "wait"
        else:
            vars(self).update(state)

    def __repr__(self) -> str:
        description = self._handle.description
        return f"<shmstage.{description.kind.name} {description.label if description.shared_name else '(private)'}>"

    def _reserve(self, key: int, shapes: Any, timeout: float | None, *, replace: bool = False) -> Reservation:
        sources = self._fixed_sources if shapes is None else None
        if sources is None:
            sources = self._callbacks.labelled(elements.reserved_sources, self._callbacks.schema, shapes)
            if shapes is None:
                self._fixed_sources = sources
        reserved, arrays = (self._core.reserve_replacing if replace else self._core.reserve)(key, sources, timeout)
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


def wrap(opened: handle.Handle, subclass: type[Container] | None = None) -> Any:
    if opened.description.kind not in CLASSES:
        raise InvalidArgumentError(f"{opened.description.label} is a {opened.description.kind.name}. Use another name.")
    container = object.__new__(subclass or CLASSES[opened.description.kind])
    container._adopt(opened)
    return container


def find(container: str, shared_name: str) -> Any:
    """Attaches to the container of that name, or returns None."""
    opened = handle.find(Address.of(container, shared_name))
    return opened and wrap(opened)


def _unpickle(
    reference: handle.Reference,
    subclass: type[Container] | None = None,
    patient: bool = False,
    found_broken_run: bool = False,
    ignores_lost: bool = False,
    *,
    restore: Callable[[handle.Reference], handle.Handle] = handle.restore,
) -> Any:
    """Attaches to a pickled container. Stored pickles name this function, so it can be neither renamed nor moved."""
    opened = restore(reference)
    opened.core.is_patient, opened.core.ignores_lost = patient, ignores_lost
    if found_broken_run:
        opened.note_broken_run()
    return wrap(opened, subclass)


def _unpickle_passed(descriptor: Any, *arguments: Any) -> Any:
    return _unpickle(*arguments, restore=lambda reference: handle.restore_passed(reference, descriptor.detach()))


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
    kind: type[Any] | None = None,
) -> Any:
    """Open an existing container or SharedArray as its own class, with no schema needed.

    Args:
        owner: The name or id of another user, whose container this is.
        timeout: How long to wait for its creation. None is for ever.
        on_peer_lost: As for a container.
        kind: The class that it must be of, which also tells a type checker.

    Raises:
        InvalidArgumentError: It is of another kind.
        NotFoundError: It has not been created.
        DataLossError: Its segment is damaged, foreign, or of a newer format.
    """
    seconds = None if timeout is None else arguments.seconds("timeout", timeout)
    rule = peer_lost_rule(on_peer_lost)
    classes = {**CLASSES, kinds.SHARED_ARRAY: shared_array.SharedArray}
    wanted = get_origin(kind) or kind or object  # as of Queue[int]
    if kind is not None and wanted is not Container and wanted not in classes.values():
        raise arguments.refuse("kind", kind, "one of shmstage's classes of containers, such as shmstage.StagingArea")
    opened = handle.attach(Address.of(container, shared_name, owner), seconds)
    if (found := opened.description.kind).is_a_store or not issubclass(classes[found], wanted):
        opened.detach()
        remedy = f"Open it with shmstage.{found.name}." if found.is_a_store else f"kind asks for a {wanted.__name__}."
        raise InvalidArgumentError(f"{opened.description.label} is a {found.name}. {remedy}")
    opened.core.is_patient, opened.core.ignores_lost = rule
    return shared_array.whole(opened) if found is kinds.SHARED_ARRAY else wrap(opened)
