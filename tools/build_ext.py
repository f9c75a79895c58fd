"""The build step for the C extensions, named in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from setuptools.command.build_ext import build_ext


class BuildCore(build_ext):
    """Adds what pyproject.toml cannot say: every C file, and where NumPy's headers are."""

    def finalize_options(self) -> None:
        if sys.platform != "linux":
            sys.exit(f"shmstage runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2.")
        super().finalize_options()
        for extension in self.extensions:
            folder = Path(*extension.name.split("."))
            extension.sources = sorted(map(str, folder.rglob("*.c")))
            extension.depends = sorted(map(str, folder.rglob("*.h")))
            extension.include_dirs = [str(folder), numpy.get_include()]
        self.force = True  # the flags in the environment may have changed

    def get_source_files(self) -> list[str]:
        files = (file for extension in self.extensions for file in (*extension.sources, *extension.depends))
        return [*files, "tools/build_ext.py"]

    def run(self) -> None:
        super().run()
        # Python started in a checkout imports the checkout, so that needs the extensions too.
        if not self.inplace:
            self.copy_extensions_to_source()
