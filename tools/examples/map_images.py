"""Makes a thumbnail of each image under FOLDER, in order, while workers are killed. They equal a single process's.

Needs `pip install pillow`.
"""

import multiprocessing
import random
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps

import shmstage

RESULTS_BETWEEN_KILLS = 20


def thumbnail(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return np.array(ImageOps.exif_transpose(image).convert("RGB").resize((224, 224)))
    except OSError as error:
        raise click.ClickException(f"{str(path)!r} is not a whole image ({error}). Replace or remove it.") from None


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    images = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not (paths := sorted(images)):
        raise click.BadParameter("it holds no JPEG or PNG", param_hint="FOLDER")
    equal = kills = 0
    with shmstage.ProcessPoolExecutor(2, max_attempts=10) as executor:
        for number, found in enumerate(executor.map(thumbnail, paths, buffersize=64)):
            equal += np.array_equal(found, thumbnail(paths[number]))
            if number % RESULTS_BETWEEN_KILLS == 0 and (workers := multiprocessing.active_children()):
                random.choice(workers).kill()
                kills += 1
    click.echo(f"{equal} of {len(paths)} thumbnails equal a single process's; {kills} workers killed")
    raise SystemExit(int(equal < len(paths)))


if __name__ == "__main__":
    main()
