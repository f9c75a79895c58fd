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
from shmstage._device.trace import Trace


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
@click.option("--bandwidth", help="Bytes per second of each link, such as 16GB. 10Gb is in bits.")
@click.option("--shutdown-timeout", default=30.0, help="Seconds to finish what was fed.")
@click.option("--trace", metavar="FILE", help="Write a timeline of the devices, which Perfetto opens.")
def device(program: str | None, devices: int, **options: Any) -> None:
    """Run PROGRAM (module:function; by default an echo) on emulated devices until Ctrl-C.

    It exits with 1 if a device has failed, and at once if all have.
    """
    emulator = DeviceEmulator(_load(program) if program else None, devices, **options)
    meter = emulator._table
    meter.trace = Trace(emulator._trace) if emulator._trace else None
    server = Server(emulator._settings, meter)
    stop = threading.Event()

    def wind_down(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, wind_down)
    click.echo(f"{devices} devices are ready (pid {os.getpid()}). Ctrl-C stops them.")
    while len(server.failures) < devices and not stop.wait(0.25):
        known = set(server.failures)
        server.keep_watch()
        for ordinal in sorted(server.failures.keys() - known):
            click.echo(printable_lines(server.failures[ordinal]), err=True)
    if len(server.failures) < devices:
        warning = server.finish(os.getpid(), emulator._shutdown_timeout)
    else:
        warning = "No device is left."
        if unread := server.abandon():
            discard = f"shmstage.reset({emulator._settings.container!r})"
            warning += f" {unread} unread elements are kept for --resume; {discard} discards them."
    meter.stop()
    for text in filter(None, (warning, meter.trace.end() if meter.trace else "")):
        click.echo(printable_lines(text), err=True)
    console().print(utilisation(emulator.stats()))
    if server.failures:
        raise SystemExit(1)
