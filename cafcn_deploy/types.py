"""Values that the layers hand to each other."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypeAlias

import numpy as np
from PIL.Image import Image

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Pixels: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Photo: TypeAlias = str | PathLike[str] | bytes | Image | Pixels
"""A file, a file's bytes, a Pillow image, or a uint8 array of shape (height, width, 3) in RGB order."""

Box: TypeAlias = tuple[int, int, int, int]
"""x, y, width and height, in pixels of the upright picture."""
Size: TypeAlias = tuple[int, int]
"""Width and height."""

Graph = Literal["encoder", "bank", "decoder"]
GRAPHS: tuple[Graph, ...] = ("encoder", "bank", "decoder")


@dataclass(frozen=True)
class Picture:
    """A photo as the network sees it: upright RGB, stretched to a square."""

    pixels: Pixels
    size: tuple[int, int]
    """The photo's own upright width and height."""
    alpha: Pixels | None = None
    """Stretched like `pixels`, which are grey where it is 0. None if the photo is opaque."""
