"""A folder of photos, read as a video."""

from pathlib import Path

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.colour import to_srgb
from cafcn_deploy.inputs.folders import list_photos
from cafcn_deploy.inputs.photos import read_layers
from cafcn_deploy.inputs.reader import Decoded, Reader, plausible_rate


class SequenceReader(Reader):
    """The photos are in natural order, `rate` to the second."""

    def __init__(self, folder: Path, rate: float | None) -> None:
        photos = list_photos(folder)
        if not photos:
            raise InputError("no photos here")
        self.rate, self._photos = plausible_rate(rate), enumerate(photos)
        self._errors: list[InputError] = []

    def read(self) -> Decoded | None:
        for skipped, (number, path) in enumerate(self._photos):
            try:
                layers = read_layers(path)
            except InputError as error:
                self._errors.append(error)
                self.damage = f"{len(self._errors)} of its frames could not be read (first: {self._errors[0]})"
                continue
            photo = to_srgb(layers.colours, layers.profile) if layers.alpha is None else path  # arrays have no alpha
            return Decoded(photo, (layers.colours.shape[1], layers.colours.shape[0]), number / self.rate, skipped)
        return None
