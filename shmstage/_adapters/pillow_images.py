"""Pillow's `convert`, `copy`, `crop`, `transpose`, `resize`, `transform` and `tobytes` of RGB and grey images.

Pillow's own method still runs, and so checks its arguments, warns and copies `info`. But it runs on a twin of the
image, whose core is a view. If the result's core is a view too, the result is *deferred*: it is an ordinary Image with
no `_im` attribute, and the first code that asks for that, whenever and in whichever thread, gets a real core.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmstage import _pixels
from shmstage._adapters import pillow_files, pixels, views, work
from shmstage._adapters.hooks import Hook
from shmstage._adapters.reading import current
from shmstage._adapters.views import Borrowed, View

KNOWN_RELEASES = ((11, 3), (12, 0), (12, 1), (12, 2), (12, 3), (13, 0))
FEWEST_PIXELS = 128 * 128  # of an ordinary image that is worth copying or cropping into a view
_VIEW = "_shmstage_view"
_AFFINE = 0


class _CoreOnDemand:
    """`Image._im`, for an image that has none of its own. It stays on the class, as deferred images outlive a read."""

    def __get__(self, image: Any, kind: type) -> Any:
        attributes = {} if image is None else vars(image)
        if view := attributes.get(_VIEW):
            attributes.setdefault("_im", pixels.core_of(view.pixels()))
            attributes.pop(_VIEW, None)
        if "_im" not in attributes:
            raise AttributeError("_im")
        return attributes["_im"]


def _dropping_the_view(replace_core: Callable[..., None]) -> Callable[..., None]:
    """Wraps a method that gives an image another core, so that a deferred image lets go of its pixels."""

    @functools.wraps(replace_core)
    def method(image: Any, *args: Any) -> None:
        replace_core(image, *args)
        vars(image).pop(_VIEW, None)

    return method


def _allow_deferring(kind: Any) -> None:
    if "_im" not in vars(kind):
        kind._im = _CoreOnDemand()
        kind.im, kind.close = kind.im.setter(_dropping_the_view(kind.im.fset)), _dropping_the_view(kind.close)


def _defer(image: Any, view: View) -> None:
    vars(image)[_VIEW] = view
    del image._im


def is_known_release() -> bool:
    if not (is_known := pixels.release() in KNOWN_RELEASES):
        work.leave_alone(f"Pillow {sys.modules['PIL'].__version__}, which is not a tested release")
    return is_known


def view_of(image: Any, *, loads: bool = True) -> View | None:
    """A view of an image, which is loaded for that; or None if its calls are to be left to Pillow.

    A view of an ordinary image holds only until the image changes.
    Without `loads`, an image that is yet to be loaded gets a bare View, which has no pixels.
    """
    attributes = vars(image)
    if "_im" not in attributes:
        deferred: View | None = attributes.get(_VIEW)
        return deferred
    width, height = image.size
    if image.mode not in ("RGB", "L") or image.palette or not width or not height:
        return None
    if not type(image).__module__.startswith("PIL."):
        work.leave_alone(f"{type(image).__name__}, which is a subclass of Pillow's Image")
        return None
    if attributes.get("tile"):
        if not pillow_files.can_load(image):
            return None
        if not loads:
            return View(image.mode, image.size)
        _defer(image, view := pillow_files.load(image))
        return view
    # Other classes may load in ways of their own, as at a new frame.
    is_loaded = type(image).__name__ in ("Image", "JpegImageFile", "PngImageFile")
    is_core = type(image._im).__name__ == "ImagingCore" and (image._im.mode, image._im.size) == (image.mode, image.size)
    return Borrowed(image._im) if is_loaded and is_core else None


def _keeps_mode(image: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (args, kwargs) in (((image.mode,), {}), ((), {"mode": image.mode}))


def _on_a_twin(original: Any, fewest_pixels: int, takes: Callable[..., bool] | None = None) -> Any:
    image_class = sys.modules["PIL.Image"].Image

    def method(image: Any, *args: Any, **kwargs: Any) -> Any:
        core = vars(image).get("_im")
        if isinstance(core, View) or (core is not None and image._size[0] * image._size[1] < fewest_pixels):
            return original(image, *args, **kwargs)
        is_ours = current.get().fast_images and (not takes or takes(image, args, kwargs)) and is_known_release()
        if not is_ours or not (view := view_of(image, loads=False)):
            return original(image, *args, **kwargs)
        twin = image_class()
        twin._im, twin._mode, twin._size, twin.info = view, view.mode, view.size, image.info
        if type(view) is View:  # Pillow loads an image only once it has checked the arguments
            attributes = vars(twin)
            twin.load = lambda: attributes.update(_im=view_of(image))
        try:
            result = original(twin, *args, **kwargs)
        finally:
            vars(twin).clear()
        if isinstance(result._im, View):
            _defer(result, result._im)
        return result

    return method


def _tobytes(original: Any) -> Any:
    def tobytes(image: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or "_im" in vars(image) or not current.get().fast_images or not (view := view_of(image)):
            return original(image, *args, **kwargs)
        source = view.pixels().array
        _pixels.copy(array := np.empty((*source.shape[:2], min(source.shape[2], 3)), np.uint8), source, 0)
        work.count("Image.tobytes")
        if current.get().verify:
            work.verify(array.tobytes() == original(image), "Image.tobytes")
        return array.tobytes()

    return tobytes


def _transformer(original: Any) -> Any:
    """Replaces the method by which `transform` fills the image that it has made."""

    def fill(target: Any, box: Any, image: Any, method: Any, data: Any, filter: Any = 0, clears: Any = True) -> Any:
        is_usual = current.get().fast_images and method == _AFFINE and filter in (2, 3) and image.mode == "RGB"
        is_usual = is_usual and type(data) in (list, tuple) and len(data) == 6 and box == (0, 0, *target.size)
        is_usual = is_usual and all(isinstance(each, int | float) and abs(each) < 1e100 for each in data)
        is_usual = is_usual and isinstance(filter, int) and isinstance(method, int) and min(target.size) > 0
        if not (is_usual and is_known_release() and views.has_kernels() and (view := view_of(image))):
            return original(target, box, image, method, data, filter, clears)
        expected = target.im.copy() if current.get().verify else None
        views.transform(target.im, view.pixels(), tuple(data), filter, clears)
        work.count("Image.transform")
        if expected is not None:
            expected.transform(box, view.reference(), method, data, filter, clears)
            work.verify(pixels.are_equal(target.im, expected), f"Image.transform with {data}")
        return None

    return fill


def hooks(module: Any) -> list[Hook]:
    def hook(name: str, wrap: Callable[[Any], Any]) -> Hook:
        def checked(original: Any) -> Any:
            if getattr(original, "__globals__", None) is vars(module):
                return functools.wraps(original)(wrap(original))
            return None  # the program has put its own code there

        return Hook(module.Image, name, checked)

    if pixels.release() in KNOWN_RELEASES:
        _allow_deferring(module.Image)
    twin = functools.partial(_on_a_twin, fewest_pixels=FEWEST_PIXELS)
    return [
        *(hook(name, twin) for name in ("copy", "crop", "transpose")),
        hook("convert", functools.partial(twin, takes=_keeps_mode)),
        hook("resize", functools.partial(twin, fewest_pixels=0)),
        hook("tobytes", _tobytes),
        hook("_Image__transformer", _transformer),
    ]
