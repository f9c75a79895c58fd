"""What `shmstage run` and `enable` have set for all loaders, and the one cache of a run's processes on a host."""

from __future__ import annotations

import dataclasses
import json
import multiprocessing
import os
from typing import Any

from shmstage._adapters.reading import FEWEST_PIXELS, digest_of
from shmstage._base.arguments import byte_count, flag, refuse
from shmstage._base.errors import InvalidArgumentError
from shmstage._cache import relatives
from shmstage._cache.disk import checked_path
from shmstage._cache.store import Settings, Store, checked_limit

ID_VARIABLE, OPTIONS_VARIABLE = "SHMSTAGE_RUN_ID", "SHMSTAGE_RUN_OPTIONS"
NO_MEMORY = 1  # a limit that nothing fits, for a cache on disk alone
# What torchrun, Slurm and MPI tell each rank: how many there are, and which job this is.
_RANK_COUNTS = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "MASTER_ADDR", "MASTER_PORT")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The arguments of `enable`, and the options of `shmstage run`."""

    cache: int | None = None
    cache_path: str | None = None
    cache_disk_limit: int | None = None
    fast_images: bool = True
    verify: bool = False
    report: bool = False

    def updated(self, spelling: Any = str, **given: Any) -> RunOptions:
        """These options with those that are given and not None. `spelling` turns a name into the user's."""
        checks: dict[str, Any] = {"cache": checked_limit, "cache_path": checked_path, "cache_disk_limit": byte_count}
        given = {name: value for name, value in given.items() if value is not None}
        checked = {name: checks.get(name, flag)(spelling(name), value) for name, value in given.items()}
        options = dataclasses.replace(self, **checked)
        if options.cache_disk_limit is not None and not options.cache_path:
            raise InvalidArgumentError(f"{spelling('cache_disk_limit')} needs {spelling('cache_path')}.")
        if options.cache and options.cache < FEWEST_PIXELS:
            raise refuse(spelling("cache"), options.cache, 'enough bytes for a file, or text such as "8GiB"')
        return options

    def settings(self) -> Settings | None:
        if self.cache is None and not self.cache_path:
            return None
        limit = NO_MEMORY if self.cache is None else self.cache
        return Settings(limit, path=self.cache_path, disk_limit=self.cache_disk_limit)

    def environment(self) -> dict[str, str]:
        """The variables that give these options to a new program."""
        return {ID_VARIABLE: new_id(), OPTIONS_VARIABLE: json.dumps(dataclasses.asdict(self))}


options = RunOptions(**json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}"))
_store: Store | None = None


def new_id() -> str:
    """Names a run. The ranks that one launcher has started get the same name."""
    if any(os.environ.get(name, "1") != "1" for name in _RANK_COUNTS):
        return repr([os.environ[name] for name in _JOB_NAMES if name in os.environ] or os.getppid())
    if multiprocessing.parent_process():  # as under torch.multiprocessing.spawn
        return digest_of(multiprocessing.current_process().authkey).hex()
    return os.urandom(16).hex()


def configure(new: RunOptions) -> None:
    """Puts these options in force, and opens their cache. If that fails, the former ones stay."""
    global options, _store
    if not (settings := new.settings()):
        _store = None
    elif not _store or _store.settings != settings:
        run = os.environ.setdefault(ID_VARIABLE, new_id())  # for the ranks that this process starts, as Lightning does
        id = digest_of(b"", run, settings.memory_limit).hex()
        _store = Store(settings, relatives.find_or_create(id, settings.memory_limit))
    options = new


def store() -> Store | None:
    """The run's cache, if it has one."""
    if not _store:
        configure(options)
    return _store
