"""`soundfile.read` of a whole recording from the cache."""

import inspect
import os
from typing import Any

import numpy as np

from shmstage._adapters import files
from shmstage._adapters.hooks import Function, Hook
from shmstage._adapters.reading import FEWEST_PIXELS, current, key_of_file, served

_IN_KEY = ("file", "dtype", "always_2d")  # any other argument must have its default


def _suffix(file: Any) -> str:
    """The end of a file's name, from which libsndfile takes the format if there is no header."""
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", "")
    return os.path.splitext(os.fsdecode(name))[1].lower() if isinstance(name, str | bytes | os.PathLike) else ""


def hooks(soundfile: Any) -> list[Hook]:
    def wrap(original: Any) -> Any:
        if getattr(original, "__globals__", None) is not vars(soundfile):  # the program has put its own code there
            return None
        defaults = {name: each.default for name, each in inspect.signature(original).parameters.items()}
        versions = soundfile.__version__, soundfile.__libsndfile_version__

        def is_usual(name: str, value: Any) -> bool:
            if name in _IN_KEY:
                return name == "file" or type(value) in (str, bool)
            return name in defaults and type(value) is type(defaults[name]) and value == defaults[name]

        def read(*args: Any, **kwargs: Any) -> Any:
            if not (store := current.get().store):
                return original(*args, **kwargs)
            given = dict(zip(defaults, args, strict=False)) | kwargs
            file: Any = given.get("file")
            suffix = _suffix(file)
            is_whole = len(given) == len(args) + len(kwargs) and all(map(is_usual, given, given.values()))
            if not is_whole or suffix == ".sd2" or not (data := files.contents(file)):  # SD2's header is another file
                store.count(0, 1)
                return original(*args, **kwargs)
            is_open = hasattr(file, "tell")

            def pack(result: Any) -> Any:
                if len(result[0]) < FEWEST_PIXELS or not result[0].flags.owndata or files.contents(file) != data:
                    return None
                return [result[0], np.array([result[1], file.tell() if is_open else 0])]

            def unpack(arrays: Any) -> Any:
                rate, position = arrays[1].tolist()
                if is_open:
                    file.seek(position)
                return arrays[0], rate

            options = [given.get(name, defaults[name]) for name in _IN_KEY[1:]]
            key = key_of_file(data, "soundfile", versions, options, suffix, file.tell() if is_open else None)
            return served(store, "soundfile.read", key, lambda: original(*args, **kwargs), pack, unpack)

        return Function(soundfile, original, read)

    return [Hook(soundfile, "read", wrap)]
