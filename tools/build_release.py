"""Builds a commit of shmstage, once, and prints the folder from which it imports."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import click

ROOT = Path(__file__).parent.parent


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", ROOT, *arguments], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise click.ClickException("git does not have that commit. In a shallow clone, run `git fetch --unshallow`.")
    return done.stdout


@click.command(help=__doc__)
@click.argument("revision", metavar="COMMIT")
@click.option("--faults", is_flag=True, help="With crash points.")
def main(revision: str, faults: bool) -> None:
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    folder = ROOT / "build" / "releases" / (f"{commit}-faults" if faults else commit)
    if not folder.exists():
        with (
            tempfile.TemporaryDirectory() as source,
            tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as files,
        ):
            files.extractall(source, filter="data")
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, source]
            flags = {"CFLAGS": "-DSHMSTAGE_FAULTS"} if faults else {}
            subprocess.run(install, check=True, stdout=sys.stderr, env=os.environ | flags)
    click.echo(folder.resolve())


if __name__ == "__main__":
    main()
