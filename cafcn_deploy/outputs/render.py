"""Pictures made from a photo and its result. Colour is RGB until it is encoded."""

from collections.abc import Sequence

import cv2
import numpy as np

from cafcn_deploy.errors import OutputError
from cafcn_deploy.outputs.png import encode_grey
from cafcn_deploy.types import Array, Pixels

TILE = 192
_TINT = (0, 255, 140)
_COLUMNS = 8


def overlay(photo: Pixels, mask: Pixels) -> Pixels:
    """The object tinted, on a dimmed background."""
    inside = cv2.transform(photo, np.column_stack([0.6 * np.eye(3), 0.4 * np.array(_TINT)]))
    outside = cv2.convertScaleAbs(photo, alpha=0.6)
    share = cv2.cvtColor(mask, cv2.COLOR_GRAY2RGB)
    blend = cv2.add(
        cv2.multiply(inside, share, scale=1 / 255), cv2.multiply(outside, cv2.bitwise_not(share), scale=1 / 255)
    )
    return np.asarray(blend, np.uint8)


def cutout(photo: Pixels, alpha: Pixels) -> Pixels:
    """RGBA. What is transparent is also blanked, so that the file does not carry the background."""
    rgba = cv2.cvtColor(photo, cv2.COLOR_RGB2RGBA)
    rgba[..., 3] = alpha
    return np.asarray(cv2.bitwise_and(rgba, rgba, mask=alpha), np.uint8)


def heat_map(photo: Pixels, attention: Array) -> Pixels:
    levels = cv2.resize(cv2.convertScaleAbs(attention, alpha=255), photo.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    heat = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return np.asarray(cv2.addWeighted(photo, 0.35, heat, 0.65, 0), np.uint8)


def tile(square: Pixels, mask: Pixels, size: tuple[int, int]) -> Pixels:
    """A contact sheet's cell: the photo in its own proportions, above its overlay."""
    width, height = (max(1, round(length * (TILE - 4) / max(size))) for length in size)
    photo, mask = (
        np.asarray(cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA), np.uint8) for part in (square, mask)
    )
    cell = np.full((2, TILE, TILE, 3), 32, np.uint8)
    top, left = (TILE - height) // 2, (TILE - width) // 2
    cell[:, top : top + height, left : left + width] = photo, overlay(photo, mask)
    return cell.reshape(2 * TILE, TILE, 3)


def contact_sheet(tiles: Sequence[Pixels]) -> Pixels:
    columns = min(len(tiles), _COLUMNS)
    cells = [*tiles, *[np.full_like(tiles[0], 32)] * (-len(tiles) % columns)]
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def encode(picture: Pixels, suffix: str) -> bytes:
    """A PNG or JPEG file's bytes. A mask is always PNG."""
    if picture.ndim == 2:
        return encode_grey(picture)
    picture = np.asarray(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR if picture.shape[2] == 3 else cv2.COLOR_RGBA2BGRA))
    done, data = cv2.imencode(suffix, picture, [cv2.IMWRITE_JPEG_QUALITY, 90] if suffix == ".jpg" else [])
    if not done:
        raise OutputError(f"a {picture.shape[1]}×{picture.shape[0]} picture does not fit in a {suffix} file")
    return data.tobytes()
