"""Draws names and scores onto pictures."""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image

from cafcn_deploy.types import Pixels

if TYPE_CHECKING:
    from PIL import ImageFont

Colour: TypeAlias = tuple[int, int, int]
_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")


def draw_text(picture: Pixels, text: str, corner: tuple[int, int], height: int, ink: Colour, paper: Colour) -> None:
    """Draw one line on a plate of `paper`, moved as far as it takes to lie within the picture."""
    plate = _plate(text, height, picture.shape[1], ink, paper)[: picture.shape[0], : picture.shape[1]]
    left = max(0, min(corner[0], picture.shape[1] - plate.shape[1]))
    top = max(0, min(corner[1], picture.shape[0] - plate.shape[0]))
    picture[top : top + plate.shape[0], left : left + plate.shape[1]] = plate


@lru_cache(maxsize=256)
def _plate(text: str, height: int, most_width: int, ink: Colour, paper: Colour) -> Pixels:
    from PIL import ImageDraw

    text = "".join(char if char.isprintable() else "?" for char in text)
    font, margin = _font(round(0.8 * height), text.isascii()), height // 5
    shown, length = text, len(text)
    while font.getlength(shown) + 2 * margin > most_width and length > 2:  # a name's end tells as much as its start
        length -= 1
        shown = f"{text[: length // 2]}...{text[-(length // 2) :]}"
    plate = Image.new("RGB", (round(font.getlength(shown)) + 2 * margin, height), paper)
    ImageDraw.Draw(plate).text((margin, height / 2), shown, ink, font, anchor="lm")
    return np.asarray(plate)


@lru_cache(maxsize=16)
def _font(size: int, is_ascii: bool) -> "ImageFont.FreeTypeFont | ImageFont.ImageFont":
    """Pillow's own font has little beyond ASCII."""
    from PIL import ImageFont

    for name in () if is_ascii else _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
