"""A photo while it is being worked on."""

from os import PathLike

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.colour import to_srgb
from cafcn_deploy.inputs.photos import Layers, checked_array, read_layers, read_picture, shrink
from cafcn_deploy.types import Box, Photo, Picture, Pixels, Size

_MEDIUM_SIDE = 1024
_BLANK_RANGE = 8  # grey levels
_GRAIN = 6  # how much more a blank picture's pixels may differ before they are averaged


class LoadedPhoto:
    """A photo at the network's size. Its full-size pixels are decoded only if they are needed, and then once.

    Those may be the caller's own array, so copy whatever must outlive the call.
    """

    def __init__(self, source: Photo, side: int, picture: Picture | None = None) -> None:
        """An array is not shrunk until that is asked for, since following looks only at a window of it."""
        self.source, self.side, self._picture = source, side, picture
        self.size: Size = checked_array(source).shape[1::-1] if isinstance(source, np.ndarray) else self.picture.size
        self._layers: Layers | None = None
        self._full: Pixels | None = None
        self._medium: Pixels | None = None

    @property
    def picture(self) -> Picture:
        if self._picture is None:
            self._picture = read_picture(self.source, self.side)
        return self._picture

    @property
    def alpha(self) -> Pixels | None:
        """At the network's size, or None if it is opaque."""
        return self._picture.alpha if self._picture else None

    @property
    def is_blank(self) -> bool:
        if self._picture is None and _sampled_range(self.full) > _GRAIN * _BLANK_RANGE:
            return False
        return is_blank(self.picture.pixels)

    @property
    def layers(self) -> Layers:
        """At full size and in its own colour space, for drawing on."""
        if self._layers is None:
            layers = read_layers(self.source)
            if layers.colours.shape[1::-1] != self.size:
                name = self.source if isinstance(self.source, str | PathLike) else "a photo"
                raise InputError(f"{name}: changed while it was being read")
            self._layers = layers
        return self._layers

    @property
    def full(self) -> Pixels:
        """At full size in sRGB, for a model."""
        if self._full is None:
            self._full = to_srgb(self.layers.visible, self.layers.profile)
        return self._full

    def crop(self, window: Box, side: int) -> Pixels:
        """A window, stretched to a square. A large file is decoded at a smaller scale, if that is sharp enough."""
        if window == (0, 0, *self.size) and self.side == side:
            return self.picture.pixels
        x, y, width, height = window
        across, down = _MEDIUM_SIDE / self.size[0], _MEDIUM_SIDE / self.size[1]
        undecoded = self._layers is None and isinstance(self.source, str | PathLike | bytes)
        if not undecoded or max(across, down) > 0.5 or min(width * across, height * down) < 0.7 * side:
            return shrink(self.full[y : y + height, x : x + width], side)
        if self._medium is None:
            self._medium = read_picture(self.source, _MEDIUM_SIDE).pixels
        rows, columns = (
            slice(round(y * down), round((y + height) * down)),
            slice(round(x * across), round((x + width) * across)),
        )
        return shrink(self._medium[rows, columns], side)

    def release(self) -> None:
        """Free the full-size pixels."""
        self._layers = self._full = self._medium = None


def is_blank(pixels: Pixels) -> bool:
    """Whether a picture is all one colour. A few pixels settle it for almost every picture."""
    if _sampled_range(pixels) > _BLANK_RANGE:
        return False
    return bool((pixels.max(0).max(0) - pixels.min(0).min(0)).max() <= _BLANK_RANGE)


def _sampled_range(pixels: Pixels) -> int:
    some: list[int] = pixels[:: len(pixels) // 5 + 1, :: pixels.shape[1] // 5 + 1, 1].ravel().tolist()
    return max(some) - min(some)
