"""`shmstage device`: an emulator on its own."""

import os
import pkgutil
import signal
import sys
import threading
from typing import Any

import click

from shmstage._base.arguments import printable
from shmstage._cli.terminal import console, printable_lines, utilisation
from shmstage._device.emulator import DeviceEmulator
from shmstage._device.server import Server


def _load(program: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(program)
    except Exception as error:
        raise click.BadParameter(
            printable(f"{error!r}. Give module:function, importable from this folder."), param_hint="PROGRAM"
        ) from None


@click.command()
@click.argument("program", required=False)
@click.option("--devices", default=1, help="How many.")
@click.option("--container", "-c", default="", help="The namespace of the feeds. [default: $SHMSTAGE_CONTAINER]")
@click.option("--capacity", default=8, help="Elements per feed.")
@click.option("--memory-limit", help="Bytes per feed, such as 512MiB.")
@click.option("--resume", is_flag=True, help="Go on with a killed emulator's feeds.")
@click.option("--processes", is_flag=True, help="One process per device.")
@click.option("--step-time", default=0.0, help="The least seconds per step.")
@click.option("--bandwidth", help="Bytes per second of each link, such as 16GB.")
@click.option("--shutdown-timeout", default=30.0, help="Seconds to finish what was fed.")
def device(program: str | None, devices: int, **options: Any) -> None:
    """Run PROGRAM (module:function; by default an echo) on emulated devices until Ctrl-C."""
    emulator = DeviceEmulator(_load(program) if program else None, devices, **options)
    server = Server(emulator._settings, emulator._table)
    stop = threading.Event()

    def wind_down(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, wind_down)
    click.echo(f"{devices} devices are ready (pid {os.getpid()}). Ctrl-C stops them.")
    while not stop.wait(0.25):
        server.keep_watch()
    if warning := server.finish(os.getpid(), emulator._shutdown_timeout):
        click.echo(printable_lines(warning), err=True)
    console().print(utilisation(emulator.stats()))
