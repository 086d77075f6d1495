"""A photo while it is being worked on."""

from os import PathLike

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.colour import to_srgb
from cafcn_deploy.inputs.photos import Layers, read_layers, read_picture
from cafcn_deploy.types import Photo, Picture, Pixels


class LoadedPhoto:
    """A photo at the network's size. Its full-size pixels are decoded only if they are needed, and then once.

    Those may be the caller's own array, so copy whatever must outlive the call.
    """

    def __init__(self, source: Photo, picture: Picture) -> None:
        self.source, self.picture, self.size = source, picture, picture.size
        self._layers: Layers | None = None
        self._full: Pixels | None = None

    @classmethod
    def read(cls, source: Photo, side: int) -> "LoadedPhoto":
        return cls(source, read_picture(source, side))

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

    def release(self) -> None:
        """Free the full-size pixels."""
        self._layers = self._full = None
