"""What the examples that read text share."""

from pathlib import Path

import click

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
file_argument = click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))


def read_lines(file: Path) -> list[str]:
    """Those that are not blank."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise click.BadParameter("it is not UTF-8 text. Save it as UTF-8.", param_hint="FILE") from None
    if "\0" in text:
        raise click.BadParameter(
            "it has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.", param_hint="FILE"
        )
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise click.BadParameter("it has no text", param_hint="FILE")
    return lines
