"""An earlier commit of shmstage, imported beside this one, so that a forked worker can become a process of either."""

import contextlib
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import shmstage
from shmstage._broker.names import Address


def _swap_modules(others: dict[str, ModuleType]) -> dict[str, ModuleType]:
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "shmstage"}
    sys.modules.update(others)
    return ours


class Release:
    def __init__(self, revision: str) -> None:
        builder = Path(__file__).parent.parent / "build_release.py"
        built = subprocess.run(
            [sys.executable, builder, "--", revision], stdout=subprocess.PIPE, text=True, check=False
        )
        if built.returncode:
            sys.exit(built.returncode)
        folder = built.stdout.strip()
        self._modules: dict[str, ModuleType] = {}
        sys.path.insert(0, folder)
        with self.in_force():
            self.shmstage = importlib.import_module("shmstage")
        sys.path.remove(folder)
        assert self.shmstage._core.__file__.startswith(folder)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Meanwhile the name shmstage means the release, to late imports and to pickle."""
        ours = _swap_modules(self._modules)
        try:
            yield
        finally:
            self._modules = _swap_modules(ours)

    def mistreats_a_newer_format(self) -> bool:
        """It must refuse a container of a format that it does not know, and leave every byte of it."""
        if self.shmstage._core.FORMAT_VERSION == shmstage._core.FORMAT_VERSION:
            return False
        name, old = f"stress-newer-{os.getpid()}", self.shmstage
        with shmstage.StagingArea("int64", shared_name=name, temporary=True) as area, self.in_force():
            area.put(7)
            path, refusals = Path(Address.of("", name).path), 0
            content = path.read_bytes()
            for attempt in (old.attach, lambda name: old.StagingArea("int64", shared_name=name)):
                try:
                    attempt(name)
                except old.DataLossError as error:
                    refusals += "upgrade" in str(error)
            old.gc()
            return refusals != 2 or path.read_bytes() != content or area.get(timeout=0) != 7
