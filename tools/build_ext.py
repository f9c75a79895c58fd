"""The build step for the C core, named in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from setuptools.command.build_ext import build_ext

CORE = Path("shmstage/_core")


class BuildCore(build_ext):
    """Adds what pyproject.toml cannot say: every C file, and where NumPy's headers are."""

    def finalize_options(self) -> None:
        if sys.platform != "linux":
            sys.exit(f"shmstage runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2.")
        super().finalize_options()
        (core,) = self.extensions
        core.sources = sorted(map(str, CORE.rglob("*.c")))
        core.depends = sorted(map(str, CORE.rglob("*.h")))
        core.include_dirs = [str(CORE), numpy.get_include()]
        self.force = True  # the flags in the environment may have changed

    def get_source_files(self) -> list[str]:
        (core,) = self.extensions
        return [*core.sources, *core.depends, "tools/build_ext.py"]

    def run(self) -> None:
        super().run()
        # Python started in a checkout imports the checkout, so that needs the core too.
        if not self.inplace:
            self.copy_extensions_to_source()
