"""Single pictures as RGB arrays: from files, PIL images, arrays and tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lazyclip._io import paths
from lazyclip._io.locate import list_files, open_source
from lazyclip._io.names import natural_key
from lazyclip._observations import pictures
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip.errors import InvalidVideoError, LazyClipError, UsageError, VideoAccessError

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_CHANNELS = (1, 3, 4)
_EXIF_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


def is_folder(path: str) -> bool:
    """Of a URL, only its form can tell without a request."""
    return path.partition("?")[0].endswith("/") if paths.is_url(path) else os.path.isdir(path)


def _names_in(folder: str) -> list[str]:
    if paths.is_url(folder):
        below = [url[len(folder.rstrip("/")) + 1 :] for url in list_files(folder)]
        if not below:
            raise VideoAccessError(
                f"{folder} is empty or can't be listed, as on any HTTP server. Pass a list of the "
                "images' URLs. If it is one video, leave out the last slash."
            )
        return [name for name in below if "/" not in name]
    try:
        return os.listdir(folder)
    except OSError as error:
        raise VideoAccessError(
            f"{folder} can't be listed: {error.strerror}. Check the folder and its disk."
        ) from None


def in_folder(folder: str) -> list[str]:
    """The folder's images, 2 before 10. Hidden files, such as macOS's `._1.png`, are left out."""
    names = [n for n in _names_in(folder) if n.lower().endswith(_SUFFIXES) and n[0] != "."]
    if not names:
        raise InvalidVideoError(
            f"{folder} holds no images ({' '.join(_SUFFIXES)}). Give a folder of frames, or the "
            "path of one video."
        )
    return [os.path.join(folder, name) for name in sorted(names, key=natural_key)]


@contextmanager
def _opened(path: Any) -> Iterator[Any]:
    from PIL import Image

    source = open_source(paths.absolute(path))
    source.stamp()  # Refuses folders and pipes.
    with source.open() as file:
        try:
            with Image.open(file) as image:
                MAX_FRAME_PIXELS.check(image.width * image.height, source.name)
                yield image
        except LazyClipError:  # A failed request is an OSError too, but no fault of the image.
            raise
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InvalidVideoError(
                f"{source.name} can't be read as an image: {error}. Restore it or leave it out. "
                "If it is a video, pass its path alone."
            ) from error


def size_of(picture: Any, label: str) -> tuple[int, int]:
    """Height and width. Of a file, only the header is read."""
    if isinstance(picture, str | os.PathLike):
        with _opened(picture) as image:
            if image.format == "TIFF":
                image.load()  # Before Pillow 11, only loading turns its size.
            # Not image.getexif(): PNG's decodes the picture, and TIFF's size is turned already.
            sideways = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in _SIDEWAYS
            return image.size if sideways else image.size[::-1]
    height, width, _ = rgb(picture, label).shape
    return height, width


def rgb(picture: Any, label: str) -> NDArray[np.uint8]:
    """`(H, W, 3)`, possibly a view of `picture`. Gray is repeated, and alpha is dropped."""
    from PIL import Image, ImageOps

    if isinstance(picture, str | os.PathLike):
        with _opened(picture) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return rgb(image, label)
    if isinstance(picture, Image.Image):
        if picture.mode[0] in "IF":
            raise InvalidVideoError(
                f"{label} has over 8 bits a sample, which RGB would clip. Scale it to uint8 first."
            )
        return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))
    if not isinstance(picture, np.ndarray | torch.Tensor):
        raise UsageError(
            f"{label} is of type {type(picture).__name__}. Give arrays, tensors, PIL images or "
            "the paths or URLs of images."
        )
    if picture.dtype not in (np.uint8, torch.uint8):
        raise UsageError(f"{label} is {picture.dtype}. Scale it to 0..255 and cast it to uint8.")
    array = picture.numpy(force=True) if isinstance(picture, torch.Tensor) else picture
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and channels_first(picture, _CHANNELS):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNELS or not array.size:
        raise UsageError(f"{label} is {tuple(picture.shape)}. Give (H, W, 3) or (3, H, W).")
    return np.broadcast_to(array[..., :3], (*array.shape[:2], 3))


def channels_first(frames: Any, channels: tuple[int, ...]) -> bool:
    """Whether the shape ends in `C, H, W`. If it could be either, a tensor's does."""
    prefer: Any = "first" if isinstance(frames, torch.Tensor) else "last"
    return pictures.axes(frames.shape[-3:], prefer, channels) == pictures.CHANNELS_FIRST
