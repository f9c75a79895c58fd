"""`shmstage demo`: real files through every container, checked against a single process."""

import contextlib
import hashlib
import os
import signal
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import numpy as np
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn, track

import shmstage
from shmstage import ops
from shmstage._base.arguments import printable, show_bytes
from shmstage._base.process import start_module
from shmstage._cli import demo_programs
from shmstage._cli.terminal import console, utilisation

READERS = DEVICES = 2
BATCH = 32
NUMBERED_BYTES: Any = ["int64", "uint8"], [(), (-1,)]


def _files(root: str, skipped: set[str]) -> list[bytes]:
    paths = [root]
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - skipped)
        paths += [os.path.join(folder, name) for name in sorted(names)]
    return [os.fsencode(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]


@contextlib.contextmanager
def _readers(paths: list[bytes], container: str, target: str) -> Iterator[None]:
    work = shmstage.FIFOQueue(-1, ["int64", bytes], shared_name="paths", container=container, temporary=True)
    programs = []
    try:
        work.enqueue_many((np.arange(len(paths)), paths))
        work.close()
        for _ in range(READERS):
            arguments = os.getpid(), container, target
            programs.append(start_module(demo_programs.__name__, *arguments, start_new_session=True))
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()
        work.unlink()


def _require(agrees: bool, path: bytes) -> None:
    if not agrees:
        raise click.ClickException(printable(f"{os.fsdecode(path)} differs from what arrived. Has it changed?"))


def _stage_files(paths: list[bytes], container: str, options: Any) -> None:
    area = shmstage.StagingArea(*NUMBERED_BYTES, shared_name="files", memory_limit="16MiB", **options)
    arriving: defaultdict[int, Any] = defaultdict(hashlib.sha256)
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    start, moved, checked = time.monotonic(), 0, 0
    with _readers(paths, container, "files"), Progress(*columns, transient=True) as progress:
        bar = progress.add_task("files", total=sum(map(os.path.getsize, paths)))
        for number, chunk in area:
            arriving[int(number)].update(chunk)
            moved += chunk.size
            progress.update(bar, completed=moved)
            if not chunk.size:
                expected = hashlib.sha256()
                for piece in demo_programs.chunks(paths[number]):
                    expected.update(piece)
                _require(arriving.pop(int(number)).digest() == expected.digest(), paths[number])
                checked += 1
    if checked != len(paths):
        raise click.ClickException(f"only {checked} of {len(paths)} files arrived")
    rate = show_bytes(moved / (time.monotonic() - start))
    click.echo(f"   {checked} files, {show_bytes(moved)} at {rate}/s. Every digest matches.")


def _feed_devices(heads: shmstage.PaddingFIFOQueue, results: shmstage.MapStagingArea, container: str) -> None:
    with results.producing():
        for numbers, rows in heads.batches(BATCH):
            filler = -len(numbers) % DEVICES
            batch = np.pad(numbers, (0, filler), constant_values=-1), np.pad(rows, ((0, filler), (0, 0)))
            ops.infeed_enqueue_sharded(batch, container=container)
            done, sums = ops.outfeed_dequeue_sharded(["int64"] * 2, [batch[0].shape] * 2, container=container)
            for number, value in zip(done[done >= 0], sums[done >= 0], strict=True):
                results.put(number, value)


def _run_devices(paths: list[bytes], container: str, options: Any) -> None:
    heads = shmstage.PaddingFIFOQueue(256, *NUMBERED_BYTES, shared_name="heads", **options)
    results = shmstage.MapStagingArea("int64", (), ordered=True, producers=1)
    with (
        shmstage.DeviceEmulator(demo_programs.step, DEVICES, container=container) as emulator,
        _readers(paths, container, "heads"),
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(_feed_devices, heads, results, container)
        try:
            for number, path in enumerate(track(paths, "checksums", transient=True)):
                _require(results.get(number)[1] == demo_programs.checksum(demo_programs.head(path)), path)
        finally:
            heads.unlink()  # ends the thread
    click.echo(f"   {len(paths)} checksums, in order. Every one matches a single process's.\n")
    console().print(utilisation(emulator.stats()))


@click.command()
@click.argument("path", required=False, type=click.Path(exists=True))
def demo(path: str | None) -> None:
    """Move the files under PATH (by default Python's standard library) through every container."""
    paths = _files(path, set()) if path else _files(sysconfig.get_path("stdlib"), {"site-packages", "__pycache__"})
    if not paths:
        raise click.BadParameter("it holds no readable file", param_hint="PATH")
    container = f"demo-{os.urandom(4).hex()}"
    options = {"container": container, "temporary": True, "producers": READERS}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        click.echo(f"1. {READERS} reader programs -> named StagingArea -> SHA-256")
        _stage_files(paths, container, options)
        click.echo(f"2. readers -> padding queue -> sharded infeed -> {DEVICES} devices -> outfeed -> ordered map")
        _run_devices(paths, container, options)
    except OSError as error:
        raise click.ClickException(printable(error)) from None
    finally:
        shmstage.reset(container)
