"""The probe: real photos that engines are checked on. examples/CREDITS.md names the photographers.

This folder holds a group with a cup in common and one stranger. `varied/` holds photos with nothing in common.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from cafcn_deploy.types import Pixels

PROBE = Path(__file__).parent
_VARIED = PROBE / "varied"


def probe_pixels(side: int) -> Pixels:
    """The group with the cup."""
    return _read(sorted(PROBE.glob("*.jpg")), side)


def probe_groups(side: int) -> list[Pixels]:
    """The groups of the check: a clear object, nothing in common, and lookalikes with strangers among them."""
    photos = sorted(_VARIED.glob("*.jpg"))
    varied = dict(zip((photo.stem for photo in photos), _read(photos, side), strict=True))
    rng = np.random.default_rng(0)
    people = [_crop(varied[name], rng) for name in ("admiral", "astronaut", "photographer", "astronaut", "rocket")]
    pagodas = [_crop(varied[name], rng) for name in ("pagoda", "pagoda", "pagoda", "flower", "coins")]
    strangers = np.array_split(np.stack(list(varied.values())), 2)
    return [probe_pixels(side), *strangers, np.stack(people), np.stack(pagodas)]


def training_groups(side: int) -> list[Pixels]:
    """Pictures to fit INT8 on: recoloured collages, so that none of them is in the check."""
    sources = _read(sorted(PROBE.glob("**/*.jpg")), side)
    rng = np.random.default_rng(1)

    def view() -> Pixels:
        picture = _crop(sources[rng.integers(len(sources))], rng)[:, ::-1]
        return picture if rng.random() < 0.6 else picture[..., rng.permutation(3)]

    groups = []
    for _ in range(6):
        common = view()
        group = np.stack([view() for _ in range(4)])
        for picture in group[1:]:
            size = int(rng.integers(side // 3, 2 * side // 3))
            top, left = rng.integers(side - size, size=2)
            picture[top : top + size, left : left + size] = _resize(common, size)
        groups.append(group)
    return groups


def _read(photos: list[Path], side: int) -> Pixels:
    pictures = []
    for photo in photos:
        with Image.open(photo) as image:
            pictures.append(_resize(np.asarray(image.convert("RGB")), side))
    return np.stack(pictures)


def _crop(picture: Pixels, rng: np.random.Generator) -> Pixels:
    side = len(picture)
    size = int(rng.integers(round(0.6 * side), side))
    top, left = rng.integers(side - size, size=2)
    return _resize(picture[top : top + size, left : left + size], side)


def _resize(picture: Pixels, side: int) -> Pixels:
    return np.asarray(Image.fromarray(picture).resize((side, side)))
