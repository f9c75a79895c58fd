"""Creating, opening and unlinking a named segment: by posix-ipc in /dev/shm, and as a plain file in SHMSTAGE_DIR.

Both ways raise the OSError that the system call gave.
"""

import errno
import os
from collections.abc import Callable
from typing import Any

import posix_ipc

from shmstage._broker.names import DEFAULT_DIRECTORY

_OWNER_ONLY = 0o600


def _posix_name(path: str) -> str | None:
    folder, name = os.path.split(path)
    return f"/{name}" if folder == DEFAULT_DIRECTORY else None


def _with_errno(path: str, existential: int, call: Callable[..., Any], *arguments: Any) -> Any:
    """Makes a call of posix-ipc, and gives its errors an errno.

    It has none, and one error for both "exists" and "does not exist".
    """
    try:
        return call(*arguments)
    except posix_ipc.ExistentialError:
        code = existential
    except posix_ipc.PermissionsError:
        code = errno.EACCES
    except ValueError:
        code = errno.EINVAL
    except MemoryError:
        code = errno.ENOMEM
    except OSError as error:
        code = error.errno or errno.EMFILE  # it has none only when descriptors have run out
    raise OSError(code, os.strerror(code), path)


def create(path: str) -> int:
    if name := _posix_name(path):
        return int(_with_errno(path, errno.EEXIST, posix_ipc.SharedMemory, name, posix_ipc.O_CREX, _OWNER_ONLY).fd)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)


def open_existing(path: str) -> int:
    if name := _posix_name(path):
        return int(_with_errno(path, errno.ENOENT, posix_ipc.SharedMemory, name).fd)
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)


def unlink(path: str) -> None:
    if name := _posix_name(path):
        _with_errno(path, errno.ENOENT, posix_ipc.unlink_shared_memory, name)
    else:
        os.unlink(path)
