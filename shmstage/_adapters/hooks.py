"""Putting replacements in place of other libraries' calls, for as long as some thread is reading a dataset.

Meanwhile other threads meet the replacements too, which then only call the library.
"""

import dataclasses
import functools
import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Hook:
    """One attribute of a module or class. `wrap` makes its replacement from what is there, or returns None."""

    owner: Any
    name: str
    wrap: Callable[[Any], Any]
    _original: Any = None
    _replacement: Any = None

    def install(self) -> None:
        if (found := vars(self.owner).get(self.name)) is not self._original and found is not self._replacement:
            self._original, self._replacement = found, self.wrap(found)
        if self._replacement:
            setattr(self.owner, self.name, self._replacement)

    def remove(self) -> None:
        if self._replacement and vars(self.owner).get(self.name) is self._replacement:
            setattr(self.owner, self.name, self._original)


class Hooks:
    """The hooks that are in place within a `with` block, which several threads may be in.

    Args:
        adapters: For each library's module, the file here and its function that takes the module and returns hooks.
    """

    def __init__(self, adapters: dict[str, str]) -> None:
        self.waiting = adapters  # those whose modules have not been imported
        self._hooks: list[Hook] = []
        self._users, self._lock = 0, threading.RLock()
        lock = self._lock  # a forked child finds the hooks all in place, or none
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def __enter__(self) -> None:
        if not sys.modules.keys().isdisjoint(self.waiting):
            for name in list(self.waiting):
                if not getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                    self.adopt(name)
        with self._lock:
            self._users += 1
            if self._users == 1:
                _ImportWatcher.start()
                for hook in self._hooks:
                    hook.install()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for hook in self._hooks:
                    hook.remove()

    def is_waiting_for(self, name: str) -> bool:
        return name in self.waiting and self._users > 0

    def adopt(self, name: str) -> None:
        """Adds the hooks of a module that has been imported."""
        if not (module := sys.modules.get(name)) or not (adapter := self.waiting.get(name)):
            return
        file, _, function = adapter.partition(".")
        hooks = getattr(importlib.import_module(f"shmstage._adapters.{file}"), function)(module)
        with self._lock:
            if name in self.waiting:
                self.waiting = {other: each for other, each in self.waiting.items() if other != name}
                self._hooks += hooks
                for hook in hooks if self._users else ():
                    hook.install()


IMAGES = Hooks(  # for the cache and the image path
    {
        "PIL.Image": "pillow_images.hooks",
        "PIL.ImageFile": "pillow.hooks",
        "PIL.TiffImagePlugin": "pillow.tiff_hooks",
        "torchvision.transforms.transforms": "torchvision_steps.hooks",
        "torchvision.transforms.v2": "torchvision_steps.v2_hooks",
    }
)
DECODERS = Hooks(  # for the cache alone
    {
        "PIL._webp": "pillow.webp_hooks",
        "cv2": "opencv.hooks",
        "soundfile": "soundfile.hooks",
        "torchvision.io.image": "torchvision.hooks",
    }
)


class Function:
    """A replacement for a module's function. A dataset that has stored it pickles it as the library's own."""

    def __init__(self, module: Any, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._name, self._replacement = f"{module.__name__}:{original.__name__}", replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class _ImportWatcher:
    """An import hook for the libraries that a dataset imports only as it is read. It passes over all other imports."""

    _is_started = False
    _importing: set[str] = set()  # noqa: RUF012

    @classmethod
    def start(cls) -> None:
        if not cls._is_started:
            cls._is_started = True
            sys.meta_path = [cls, *sys.meta_path]  # a new list, as another thread may be going through the old one

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        # OpenCV imports another module under its own name as it loads.
        if name in cls._importing or not (IMAGES.is_waiting_for(name) or DECODERS.is_waiting_for(name)):
            return None
        others = [finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _AdoptingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _AdoptingLoader:
    """Stands in for a module's loader until the module is run, and then adds its hooks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        _ImportWatcher._importing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _ImportWatcher._importing.discard(name)
        IMAGES.adopt(name)
        DECODERS.adopt(name)
