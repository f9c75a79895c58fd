"""The `shmstage` command."""

from typing import Any

import click

from shmstage._base.errors import Error
from shmstage._cli import containers, demo, device, run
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
        containers.top,
        containers.inspect,
        containers.check,
        containers.rm,
        containers.gc,
        demo.demo,
        device.device,
        run.run,
    ],
    help="Look into, check and remove shared-memory containers; run a training program, a device emulator or the demo.",
)
