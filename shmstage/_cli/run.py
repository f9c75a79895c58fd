"""`shmstage run`: an unchanged program, and every Python below it, with shmstage.torch.enable() in force."""

import os
import shutil
import sys
import sysconfig

import click

from shmstage import _startup
from shmstage._datasets.cached import checked_limit


def _command(arguments: tuple[str, ...]) -> list[str]:
    """The command line to run: Python's, unless the first argument is a command such as torchrun."""
    name = arguments[0]
    if not name.startswith("-") and not any(map(os.path.isfile, (name, os.path.join(name, "__main__.py")))):
        folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if program := shutil.which(name, path=folders):
            return [program, *arguments[1:]]
    return [sys.executable, *arguments]


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT | -m MODULE [ARGS]...")
@click.option("--cache", metavar="SIZE", help="Keep decoded samples in this much memory, such as 8GiB.")
@click.option("--report", is_flag=True, help="At exit, say where each loader's time went and what to change.")
def run(arguments: tuple[str, ...], cache: str | None, report: bool) -> None:
    """Run a program as `python` would, with shmstage loading for every PyTorch DataLoader.

    That reaches each Python of this environment that the program starts. SCRIPT may be a command, such as torchrun.
    """
    folder = os.path.dirname(os.path.realpath(_startup.__file__))
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    command = _command(arguments)
    environment = os.environ | {"PYTHONPATH": path, "SHMSTAGE_RUN_PREFIX": os.path.realpath(sys.prefix)}
    environment["SHMSTAGE_RUN_ID"] = os.urandom(8).hex()
    environment["SHMSTAGE_RUN_CACHE"] = "" if cache is None else str(checked_limit("--cache", cache))
    environment["SHMSTAGE_RUN_REPORT"] = "1" * report
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise click.ClickException(f"{command[0]!r} cannot be run: {error.strerror}") from None
