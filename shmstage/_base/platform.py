"""Refuses to be imported where shmstage cannot run, and says why."""

import sys

if sys.platform != "linux":
    raise ImportError(f"shmstage runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2.")

from shmstage import _core

# In an unbuilt checkout, the folder of C files imports as an empty package.
if not hasattr(_core, "Handle"):
    raise ImportError("shmstage's C core is not built for this Python. Run `pip install .` in the checkout.")

# Asked after the import, which turns the GIL on in a free-threaded Python unless it has been told not to.
if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
    raise ImportError("shmstage needs the GIL, which keeps a process's threads apart. Drop -X gil=0 or PYTHON_GIL=0.")
