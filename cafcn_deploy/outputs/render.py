"""Pictures made from a photo and its result. Colour is RGB until it is encoded."""

import colorsys
import struct
from collections.abc import Sequence

import cv2
import numpy as np

from cafcn_deploy.bands import bands
from cafcn_deploy.outputs.png import encode_png
from cafcn_deploy.outputs.text import Colour, draw_text
from cafcn_deploy.results import Result
from cafcn_deploy.soft_mask import above, slices
from cafcn_deploy.types import Array, Picture, Pixels

TILE = 192
_UNMIXED_SIDE, _PURE = 256, 0.97
_TINT = 0.4
_FIRST_HUE, _GOLDEN_TURN = 0.425, 0.381966
_BACKGROUND: Colour = (32, 32, 32)
_CAPTION = 14  # the height of small text, in pixels
_COLUMNS = 8
_LONGEST_JPEG, _PROFILE_PIECE = 65_500, 65_519


def colour_of(index: int) -> Colour:
    """An object's colour, by its place among the results. Hues that follow each other lie far apart."""
    red, green, blue = colorsys.hsv_to_rgb((_FIRST_HUE + index * _GOLDEN_TURN) % 1, 1 - 0.25 * (index // 8 % 3), 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def overlay(photo: Pixels, mask: Pixels) -> Pixels:
    """One mask tinted, on a dimmed background."""
    picture = _dimmed(photo)
    _tint(picture, mask, colour_of(0))
    return picture


def draw_results(
    photo: Pixels, results: Sequence[Result], names: bool = True, places: Sequence[int] | None = None
) -> Pixels:
    """Each object tinted in the colour of its place, and named if it has a name. `photo` may be at any scale."""
    picture, size = _dimmed(photo), (photo.shape[1], photo.shape[0])
    placed = list(zip(places or range(len(results)), results, strict=True))
    for index, result in placed:
        if not result.soft_mask.pixels.any():
            continue
        if size == result.size:
            patch, place = result.soft_mask.patch()
            _tint(picture[slices(place)], patch, colour_of(index))
        else:
            _tint(picture, result.soft_mask.resized(size), colour_of(index))
    height = max(_CAPTION, min(size) // 24)
    for index, result in placed:
        if names and result.object is not None:
            for instance in result.instances:
                x, y = instance.box[0] * size[0] // result.size[0], instance.box[1] * size[1] // result.size[1] - height
                draw_text(picture, result.object, (x, y), height, (0, 0, 0), colour_of(index))
    return picture


def _dimmed(photo: Pixels) -> Pixels:
    return np.asarray(cv2.convertScaleAbs(photo, alpha=1 - _TINT), np.uint8)


def _tint(picture: Pixels, mask: Pixels, colour: Colour) -> None:
    if mask.size:
        tint = cv2.merge([cv2.convertScaleAbs(mask, alpha=_TINT * level / 255) for level in colour])
        picture[...] = cv2.add(picture, tint)


def cutout(photo: Pixels, mask: Pixels, own_alpha: Pixels | None = None) -> Pixels:
    """RGBA, never more opaque than the photo. What is transparent is blanked, so the file does not carry it."""
    alpha = mask if own_alpha is None else np.minimum(mask, own_alpha)
    rgba, soft = np.zeros((*mask.shape, 4), np.uint8), [np.zeros((0, 2), np.int32)]
    for band in bands(len(rgba), rgba[0].size):
        left, top, width, height = cv2.boundingRect(alpha[band])
        if width:
            box = slices((left, band.start + top, width, height))
            part = cv2.cvtColor(photo[box], cv2.COLOR_RGB2RGBA)
            cv2.copyTo(cv2.insertChannel(alpha[box], part, 3), alpha[box], rgba[box])
            if (points := cv2.findNonZero(cv2.min(alpha[box], ~mask[box]))) is not None:
                soft.append(np.add(points.reshape(-1, 2), (left, band.start + top), dtype=np.int32))
    columns, rows = np.concatenate(soft).T
    rgba[rows, columns, :3] = _unmixed(photo, mask, rows, columns)
    return rgba


def _unmixed(photo: Pixels, mask: Pixels, rows: Array, columns: Array) -> Array:
    """Those half-transparent pixels without the old background, which would show as a fringe.

    The colours of either side are their means nearby, as in Forte and Pitié's blur fusion (2021).
    """
    step = max(1, max(mask.shape) // _UNMIXED_SIDE)
    colours = cv2.cvtColor(np.ascontiguousarray(photo[::step, ::step]), cv2.COLOR_RGB2RGBA)
    cover, cells = mask[::step, ::step], rows // step * colours.shape[1] + columns // step
    alpha, seen = mask[rows, columns, None] / np.float32(255), photo[rows, columns].astype(np.float32)
    sides = []
    for share in (cover, ~cover):
        pure = cv2.copyTo(colours, above(share, _PURE))
        sums = cv2.boxFilter(pure, cv2.CV_32F, (21, 21)).reshape(-1, 4).take(cells, 0)
        sides.append((sums[:, :3] + 1e-4 * seen) / (sums[:, 3:] / 255 + 1e-4))
    front, back = sides
    return np.asarray((front + alpha * (seen - alpha * front - (1 - alpha) * back)).round().clip(0, 255))


def heat_map(photo: Pixels, attention: Array) -> Pixels:
    levels = cv2.resize(cv2.convertScaleAbs(attention, alpha=255), photo.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    heat = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return np.asarray(cv2.addWeighted(photo, 0.35, heat, 0.65, 0), np.uint8)


def thumbnail(picture: Picture, side: int) -> Pixels:
    """The picture in its own proportions, with a longer side of `side`."""
    size = [max(1, round(length * side / max(picture.size))) for length in picture.size]
    return np.asarray(cv2.resize(picture.pixels, size, interpolation=cv2.INTER_AREA), np.uint8)


def tile(picture: Picture, results: Sequence[Result], name: str) -> Pixels:
    """A contact sheet's cell: the photo under its name, above its overlay and its scores."""
    photo = thumbnail(picture, TILE - 4)
    height, width = photo.shape[:2]
    cell = np.full((2, TILE, TILE, 3), _BACKGROUND, np.uint8)
    top, left = (TILE - height) // 2, (TILE - width) // 2
    cell[:, top : top + height, left : left + width] = photo, draw_results(photo, results)
    colour = (255, 255, 255) if any(result.present for result in results) else (255, 130, 120)
    draw_text(cell[0], name, (2, 2), _CAPTION, colour, _BACKGROUND)
    draw_text(cell[1], describe(results), (2, TILE), _CAPTION, colour, _BACKGROUND)
    return cell.reshape(2 * TILE, TILE, 3)


def describe(results: Sequence[Result]) -> str:
    """The scores of the objects that were found, or the best score of those that were not."""
    found = [f"{result.object or ''} {result.score:.2f}".strip() for result in results if result.present]
    return ", ".join(found) or f"absent {max((result.score for result in results), default=0):.2f}"


def contact_sheet(tiles: Sequence[Pixels]) -> Pixels:
    columns = min(len(tiles), _COLUMNS)
    cells = [*tiles, *[np.full_like(tiles[0], _BACKGROUND)] * (-len(tiles) % columns)]
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def encode(picture: Pixels, suffix: str, profile: bytes | None = None) -> bytes:
    """A PNG or JPEG file's bytes, with the picture's ICC profile. A mask is always PNG."""
    if picture.ndim == 2 or suffix == ".png":
        return encode_png(picture, profile)
    bgr = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)
    if (longest := max(bgr.shape)) > _LONGEST_JPEG:
        size = [max(1, side * _LONGEST_JPEG // longest) for side in bgr.shape[1::-1]]
        bgr = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
    return _with_profile(data, profile) if profile else data


def _with_profile(jpeg: bytes, profile: bytes) -> bytes:
    """The profile goes after the first segment, in numbered pieces."""
    pieces = [profile[start : start + _PROFILE_PIECE] for start in range(0, len(profile), _PROFILE_PIECE)]
    segments = [
        struct.pack(">2sH12sBB", b"\xff\xe2", len(piece) + 16, b"ICC_PROFILE", number, len(pieces)) + piece
        for number, piece in enumerate(pieces, start=1)
    ]
    end = 4 + int.from_bytes(jpeg[4:6], "big")
    return b"".join([jpeg[:end], *segments, jpeg[end:]])
