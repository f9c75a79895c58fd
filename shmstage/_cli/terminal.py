"""Printing. Whatever a user named stays text: no control character or markup gets through."""

import shlex
from collections.abc import Iterable

import psutil
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shmstage._base.arguments import printable, show_bytes
from shmstage._device.meter import DeviceStats


def console() -> Console:
    terminal = Console(markup=False, emoji=False, highlight=False)
    if not terminal.is_terminal:
        terminal.width = 10_000  # a pipe gets each row whole
    return terminal


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def command_line(pid: int) -> str | None:
    try:
        return shlex.join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return None


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    drawn = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    drawn.show_header = any(column.header for column in drawn.columns)
    for row in rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


def utilisation(devices: list[DeviceStats]) -> Table:
    return table(
        ["device", "steps", "in", "out", "busy", "starved", "blocked", "transfer", "utilisation"],
        [
            [
                *(d.ordinal, d.steps, show_bytes(d.bytes_in), show_bytes(d.bytes_out)),
                *(f"{s:.2f} s" for s in (d.busy_seconds, d.starved_seconds, d.blocked_seconds, d.transfer_seconds)),
                f"{d.utilisation:.0%}",
            ]
            for d in devices
        ],
    )
