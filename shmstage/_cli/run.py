"""`shmstage run`: an unchanged program, and every Python below it, with shmstage.torch.enable() in force."""

import contextlib
import os
import shutil
import signal
import sys
import sysconfig
from typing import Any

import click

from shmstage import _startup
from shmstage._cache.disk import Disk
from shmstage._cache.disk_space import DECODED
from shmstage._cache.run import RunOptions


def _is_a_program(path: str) -> bool:
    """Whether a file is one that the kernel runs, and is no script for Python."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.access(path, os.X_OK) and not path.endswith(".py"):
            with open(path, "rb") as file:
                line = file.readline(256)
            return line.startswith(b"\x7fELF") or (line.startswith(b"#!") and b"python" not in line)
    return False


def _command(arguments: tuple[str, ...]) -> list[str]:
    """The command line to run: Python's, unless the first argument is a command such as torchrun or ./train.sh."""
    name = arguments[0]
    if _is_a_program(name):
        return list(arguments)
    if not name.startswith("-") and not any(map(os.path.isfile, (name, os.path.join(name, "__main__.py")))):
        folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if program := shutil.which(name, path=folders):
            return [program, *arguments[1:]]
    return [sys.executable, *arguments]


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT | -m MODULE [ARGS]...")
@click.option("--cache", metavar="SIZE", help="Keep decoded files in this much memory, such as 8GiB. 0 is no limit.")
@click.option("--cache-path", metavar="DIR", help="Keep them in this folder too, for later runs.")
@click.option("--cache-disk-limit", metavar="SIZE", help="Bound that folder. By default, a fifth stays free.")
@click.option("--fast-images/--no-fast-images", default=True, help="Resize and normalize sooner, to the same bytes.")
@click.option("--verify", is_flag=True, help="Compare each replaced or cached call with the library's own code.")
@click.option("--report", is_flag=True, help="At exit, say where each loader's time went and what to change.")
def run(arguments: tuple[str, ...], **given: Any) -> None:
    """Run a program as `python` would, with shmstage loading for every PyTorch DataLoader.

    That reaches each Python of this environment that the program starts. SCRIPT may be a command, such as torchrun.
    """
    folder = os.path.dirname(os.path.realpath(_startup.__file__))
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    command = _command(arguments)
    environment = os.environ | {"PYTHONPATH": path, "SHMSTAGE_RUN_PREFIX": os.path.realpath(sys.prefix)}
    options = RunOptions().updated(lambda name: f"--{name.replace('_', '-')}", **given)
    if options.cache_path:  # so that a bad folder is refused now
        Disk(options.cache_path, options.cache_disk_limit, DECODED, holds_pickles=False)
    environment |= options.environment()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise click.ClickException(f"{command[0]!r} cannot be run: {error.strerror}") from None
