"""Folders of JPEGs that all differ, since a cache would keep equal files once."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

CLASSES, QUALITY = 4, 90


def _originals() -> list[Any]:
    """The colour photographs that come with scikit-image and scikit-learn."""
    import skimage.data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    own = skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea(), *skimage.data.stereo_motorcycle()[:2]
    return [Image.fromarray(each) for each in (*own, skimage.data.immunohistochemistry(), *load_sample_images().images)]


def folder_of(count: int, size: tuple[int, int] = (500, 375)) -> Path:
    """An ImageFolder of random crops, of which a quarter are upright. It is made once, and stays for later runs."""
    root = Path(tempfile.gettempdir(), f"shmstage-bench-{count}-{size[0]}x{size[1]}")
    if not root.exists():
        draft, originals, generator = Path(tempfile.mkdtemp()), _originals(), np.random.default_rng(0)
        for number in range(count):
            original, shape = originals[number % len(originals)], np.array(size[:: generator.choice([1, 1, 1, -1])])
            extent = shape * min(original.size / shape) * generator.uniform(0.85, 0.99)
            corner = generator.uniform(0, original.size - extent)
            (folder := draft / str(number % CLASSES)).mkdir(exist_ok=True)
            crop = original.resize(shape.tolist(), box=(*corner, *(corner + extent)))
            crop.save(folder / f"{number}.jpg", quality=QUALITY)
        draft.rename(root)
    return root


def files_in(root: Path) -> list[tuple[Path, int]]:
    return [(path, int(path.parent.name)) for path in sorted(root.glob("*/*.jpg"))]
