"""What a video, a camera and a folder of frames have in common."""

from dataclasses import dataclass
from fractions import Fraction

from cafcn_deploy.types import Photo

USUAL_RATE = 30.0


@dataclass(frozen=True)
class Decoded:
    photo: Photo
    size: tuple[int, int]
    seconds: float = 0.0
    """Into the recording. A live source's frames are timed by the clock instead."""
    skipped: int = 0
    """How many frames just before it could not be read, if that is known."""


class Reader:
    """One opening of a source. Making one raises `InputError`, whose text never names the source."""

    live = False
    rate = USUAL_RATE
    pixel_aspect = Fraction(1)
    """A pixel's width over its height, when it is shown."""
    damage: str | None = None
    """Once a recording has ended, why it gave fewer frames than it should have."""

    def read(self) -> Decoded | None:
        """The next frame, or None once the source has ended or is lost."""
        raise NotImplementedError

    def close(self) -> None:
        pass


def plausible_rate(stated: float | Fraction | None) -> float:
    return float(stated) if stated and 0 < stated <= 1000 else USUAL_RATE
