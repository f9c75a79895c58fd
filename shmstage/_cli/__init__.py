"""The `shmstage` command."""

from typing import Any

import click

from shmstage import __version__
from shmstage._base.errors import Error
from shmstage._cli import containers, demo, device, monitoring, run, top
from shmstage._cli.terminal import printable_lines


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except Error as error:
            raise click.ClickException(printable_lines(f"{type(error).__name__}: {error}")) from None


main = _Commands(
    "shmstage",
    [
        containers.ls,
        top.top,
        containers.inspect,
        containers.check,
        containers.rm,
        containers.gc,
        monitoring.health,
        monitoring.metrics,
        demo.demo,
        device.device,
        run.run,
    ],
    help="Watch, check and remove shared-memory containers; run a training program, a device emulator or the demo.",
)
click.version_option(__version__, message="shmstage %(version)s")(main)
