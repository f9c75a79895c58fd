"""Serving the frozen samples that releases 0.2 and 0.3 have stored, and removing their other files.

docs/format.md describes both layouts. Nothing is written in them any more.
"""

import contextlib
import itertools
import json
import math
import os
import struct
import zlib
from typing import Any

import numpy as np

from shmstage._cache.disk import Disk
from shmstage._cache.disk_space import FORMAT_1_NAME
from shmstage._cache.fingerprint import FILES, GLOBALS, Fingerprint
from shmstage._cache.store import Store
from shmstage._containers.cache_memory import CLEARS, Memory
from shmstage._containers.internals import Arrays, Internals

LABEL_SLOT = -1  # has a fingerprint and the slot of its sample 0. Release 0.2 had none, and began at slot 0.
MOST_PARTS_IN_PAIRS = 64
_PLACE = struct.Struct("<QQI")  # a record's offset, length and checksum
_INDEX_BYTES = _PLACE.size + 4  # with the checksum of that


def _stems(disk: Disk | None) -> set[str]:
    names = filter(FORMAT_1_NAME.fullmatch, os.listdir(disk.folder) if disk else ())
    return {name.rpartition(".")[0] for name in names}


def _numbers(fingerprint: Fingerprint) -> list[int]:
    """The numbers that release 0.3 may have given a dataset. It left out any log or counter that loading changed."""
    parts = [path for path in fingerprint.parts if FILES in path or GLOBALS in path]
    choices = (itertools.combinations(parts, count) for count in range(2 + (len(parts) <= MOST_PARTS_IN_PAIRS)))

    def number(left_out: tuple[Any, ...]) -> int:
        return fingerprint.number(lambda path: path not in left_out, b"")

    return list(map(number, itertools.chain(*choices)))


def _record(disk: Disk, stem: str, index: int) -> bytes | None:
    def checksum(data: bytes) -> int:
        return zlib.crc32(data, zlib.crc32(f"{stem} {index}".encode()))

    with contextlib.suppress(OSError):
        with disk.open(f"{disk.folder}/{stem}.index") as file:
            entry = os.pread(file.fileno(), _INDEX_BYTES, index * _INDEX_BYTES)
        if len(entry) == _INDEX_BYTES and entry[-4:] == checksum(entry[:-4]).to_bytes(4, "little"):
            offset, length, expected = _PLACE.unpack_from(entry)
            with disk.open(f"{disk.folder}/{stem}.samples") as file:
                record = os.pread(file.fileno(), length, offset)
            return record if record and checksum(record) == expected else None
    return None


def read(disk: Disk, stem: str, index: int) -> Arrays | None:
    if not (record := _record(disk, stem, index)):
        return None
    offset, arrays = record.index(b"\n") + 1, []
    for dtype, shape in json.loads(record[:offset]):
        arrays.append(np.frombuffer(record, dtype, math.prod(shape), offset).reshape(shape).copy())
        offset += arrays[-1].nbytes
    return tuple(arrays)


def _first_slot(memory: Memory, numbers: list[int]) -> int | None:
    if not (label := memory.read(LABEL_SLOT)):
        return 0
    labelled, first = label[0].tolist()
    return int(first) if labelled in numbers else next(filter(memory.read, numbers), numbers[0])


class FormerSamples:
    """Where an earlier release has kept a frozen dataset's samples, if anywhere."""

    def __init__(self, store: Store, fingerprint: Fingerprint, length: int) -> None:
        version, stems = store.settings.version, _stems(store.disk)
        is_former = Internals(store.memory).description.contents == f" of length {length} and version {version!a}"
        numbers = _numbers(fingerprint) if stems or is_former else []
        self._first_slot = _first_slot(store.memory, numbers) if is_former else None
        endings = (f"-{number:016x}-{zlib.crc32(ascii(version).encode()):08x}.v1" for number in numbers)
        self._stem = next((stem for ending in endings for stem in stems if stem.endswith(ending)), None)
        self.get(store, 0)  # which marks the files as in use

    def __bool__(self) -> bool:
        return self._first_slot is not None or self._stem is not None

    def get(self, store: Store, index: int) -> Arrays | None:
        is_in_memory = self._first_slot is not None and not store.memory.count(CLEARS)
        arrays = store.memory.read((self._first_slot or 0) + index) if is_in_memory else None
        return arrays or (read(store.disk, self._stem, index) if store.disk and self._stem else None)


def remove_superseded(disk: Disk, dataset: Any) -> None:
    """Removes the files that release 0.3 filled without `freeze`: this dataset's, and any with half-made samples."""
    if not (stems := _stems(disk)) or not hasattr(dataset, "__len__"):
        return
    settings = f"{Fingerprint(dataset, freeze=False).number(lambda path: True):016x}"
    for stem in stems:
        with contextlib.suppress(OSError), open(f"{disk.folder}/{stem}.samples", "rb") as file:
            is_superseded = stem.startswith(settings) or b"shmstage._datasets.split" in file.read(4096)
            if is_superseded and os.fstat(file.fileno()).st_uid == os.geteuid():
                os.unlink(f"{disk.folder}/{stem}.samples")
                os.unlink(f"{disk.folder}/{stem}.index")
                disk.recount()
