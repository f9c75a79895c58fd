"""Looking at, and removing, containers that this process has not attached to."""

from collections.abc import Iterable

from shmstage import _core
from shmstage._base.errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from shmstage._broker import abandoned, files, handle, kinds, names
from shmstage._broker.info import ContainerInfo, info_of
from shmstage._broker.names import Address


def not_found(address: Address) -> NotFoundError:
    return NotFoundError(f"{address.label} does not exist. `shmstage ls` shows what does.")


def look(address: Address) -> ContainerInfo | None:
    with files.opened(address) as fd:
        if fd is None:
            return None
        description = files.read_description(fd, address)
        core = _core.Handle(fd, None)
        return None if core.unlinked else info_of(description, core)


def counters(address: Address, which: Iterable[int]) -> list[int]:
    """Reads some of a container's shared counters without attaching. They are zeros if it has gone."""
    with files.opened(address) as fd:
        if fd is None:
            return [0 for _ in which]
        files.read_description(fd, address)  # which refuses a file that is not safe to map
        core = _core.Handle(fd, None)
        return [core.add_to_counter(each, 0) for each in which]


def check(address: Address, *, may_lock: bool = True) -> str | None:
    """What is wrong with a container, or None. One that is in use is checked under its lock, or else not at all."""
    with files.opened(address) as fd:
        if fd is None:
            raise not_found(address)
        description = files.read_description(fd, address)
        if not files.is_locked(fd, _core.BYTE_ATTACHED):
            core = _core.Handle(fd, None)
            problem = core.check() and core.check()  # a process may have come and gone during the first
            if not problem or not files.is_locked(fd, _core.BYTE_ATTACHED):
                return problem
        if not may_lock:
            return None
        joined = handle.Handle(fd, description, address)
        try:
            return joined.core.check()
        finally:
            joined.detach()


def survey(container: str | None) -> tuple[list[ContainerInfo], list[Error]]:
    wanted = None if container is None else names.resolve_container(container)
    found: list[ContainerInfo] = []
    unreadable: list[Error] = []
    for path in names.own_files().containers:
        try:
            info = look(Address.of_own_file(path))
            if info and wanted in (None, info.container) and kinds.BY_NAME[info.kind].is_listed:
                found.append(info)
        except (DataLossError, InvalidArgumentError) as error:
            unreadable.append(error)
    return sorted(found, key=lambda info: (info.container, info.shared_name)), unreadable


def list_containers(container: str | None = None) -> list[ContainerInfo]:
    """List this user's named containers, in one namespace or (None) in all. Looking changes nothing."""
    return survey(container)[0]


def unlink(shared_name: str, container: str = "") -> None:
    """Destroy a container, even a damaged one, and wake every call that is blocked in it.

    Raises:
        NotFoundError: There is no such container.
    """
    address = Address.of(container, shared_name)
    if not handle.unlink(address):
        raise not_found(address)


def reset(container: str) -> None:
    """Unlink every container in a namespace."""
    for info in list_containers(names.resolve_container(container)):
        handle.unlink(Address.of(info.container, info.shared_name))


def gc() -> int:
    """Remove the temporary and the finished containers whose processes have all died, and return how many."""
    return abandoned.remove_all()
