"""From a user's names to a file name. Hashing keeps any text out of the path."""

from __future__ import annotations

import hashlib
import os
from typing import Any, NamedTuple

from shmstage._base.arguments import integer, refuse
from shmstage._base.errors import InvalidArgumentError

DEFAULT_DIRECTORY = "/dev/shm"
NAME_BYTES = 1024
_SCRATCH = "shmstage-new"


def directory() -> str:
    path = os.path.abspath(os.environ.get("SHMSTAGE_DIR") or DEFAULT_DIRECTORY)
    if not os.path.isdir(path):
        raise InvalidArgumentError(f"{path!r} is not a directory. Point SHMSTAGE_DIR at one on a tmpfs.")
    return path


def checked_name(what: str, name: Any) -> str:
    if not isinstance(name, str):
        raise refuse(what, name, "a string")
    if (size := len(name.encode(errors="surrogatepass"))) > NAME_BYTES:
        raise InvalidArgumentError(f"{what} has {size} UTF-8 bytes, and the limit is {NAME_BYTES}. Shorten it.")
    return name


def resolve_container(container: Any) -> str:
    return checked_name("container", container) or checked_name(
        "SHMSTAGE_CONTAINER", os.environ.get("SHMSTAGE_CONTAINER", "")
    )


def user_id(owner: Any) -> int:
    if owner is None:
        return os.geteuid()
    if not isinstance(owner, str):
        return integer("owner", owner, most=2**32 - 1)
    import pwd

    try:
        return pwd.getpwnam(owner).pw_uid
    except (KeyError, ValueError):
        raise refuse("owner", owner, "the name or id of a user on this machine") from None


def label(container: str, shared_name: str) -> str:
    return repr(shared_name) + (f" in container {container!r}" if container else "")


def file_name(uid: int, container: str, shared_name: str) -> str:
    # The length keeps ("a", "bc") and ("ab", "c") apart, whatever characters they hold.
    text = f"{len(container)}:{container}{shared_name}".encode(errors="surrogatepass")
    return f"shmstage-{uid}-{hashlib.sha256(text).hexdigest()[:32]}"


class OwnFiles(NamedTuple):
    """The paths of this user's files."""

    containers: list[str]
    scratch: list[str]  # of segments that are being made, or whose creator was killed


def own_files() -> OwnFiles:
    folder, uid = directory(), os.geteuid()
    found = os.listdir(folder)

    def starting_with(prefix: str) -> list[str]:
        return [os.path.join(folder, name) for name in found if name.startswith(prefix)]

    return OwnFiles(starting_with(f"shmstage-{uid}-"), starting_with(f"{_SCRATCH}-{uid}-"))


class Address(NamedTuple):
    """Where a container's file is. Pickled handles name this class and have these fields, so neither can change."""

    path: str
    uid: int
    label: str

    @classmethod
    def of(cls, container: Any, shared_name: Any, owner: Any = None) -> Address:
        return cls.exactly(resolve_container(container), shared_name, owner)

    @classmethod
    def exactly(cls, container: str, shared_name: Any, owner: Any = None) -> Address:
        """Like `of`, but an empty `container` does not stand for the environment's."""
        uid = user_id(owner)
        if not checked_name("shared_name", shared_name):
            raise InvalidArgumentError("shared_name is empty. A private container is reached by its handle.")
        path = os.path.join(directory(), file_name(uid, container, shared_name))
        return cls(path, uid, label(container, shared_name))

    @classmethod
    def of_own_file(cls, path: str) -> Address:
        return cls(path, os.geteuid(), repr(path))

    def scratch_path(self, container_id: str) -> str:
        return os.path.join(os.path.dirname(self.path), f"{_SCRATCH}-{self.uid}-{container_id}")
