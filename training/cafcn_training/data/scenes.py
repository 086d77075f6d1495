"""Lays out training pictures: which photo goes where, and how it is cut and coloured.

A scene is two layers, back then front. Members and strangers take either part, so that nothing but the group
tells which object is meant. Coordinates run from -1 to 1 across a picture.
"""

from dataclasses import dataclass

import numpy as np

from cafcn_deploy.types import Array
from cafcn_training.data.grouping import DrawnGroup

_PLAIN, _PASTED, _BESIDE, _TWICE, _STRANGER, _CUT_OUT = range(6)
_SHARES = (0.36, 0.24, 0.15, 0.06, 0.15, 0.04)
_MOST_ENLARGED = 0.6  # of a photo's pixels to one of the picture's: blur would give a pasted object away


@dataclass(frozen=True)
class Scenes:
    photos: Array
    """[N, 2]: each layer's photo."""
    warps: Array
    """[N, 2, 2, 3]: from the picture's coordinates to each photo's."""
    colours: Array
    """[N, 2, 3, 4]: an affine map of each layer's RGB."""
    is_member: Array
    """[N, 2]."""
    panels: Array
    """[N, 3]: the front layer covers the half-plane where this line is positive."""
    pasted: Array
    """[N]: the front layer shows through its own mask."""
    backdrops: Array
    """[N, 4]: a flat colour, and whether it replaces the back layer's background."""
    reliable: Array
    """[N]: whether the picture holds the group's object."""
    whole: Array
    """[N]: whether it is the back layer's photo as it is, or mirrored."""


def lay_out(rng: np.random.Generator, groups: list[DrawnGroup], boxes: Array, cached: bool = False) -> Scenes:
    """If `cached`, a cluttered group's photos are shown whole."""
    members = np.concatenate([group.members for group in groups])
    strangers = np.concatenate([group.strangers for group in groups])
    count, size = len(members), len(groups[0].members)
    kind = rng.choice(len(_SHARES), count, p=_SHARES)
    cluttered = np.repeat([group.cluttered for group in groups], size)
    unlabelled = np.repeat([group.unlabelled for group in groups], size)
    kind[cluttered & (kind != _STRANGER) & (unlabelled | cached | (rng.random(count) < 0.5))] = _PLAIN
    kind[(strangers < 0) & np.isin(kind, (_PASTED, _BESIDE, _STRANGER))] = _PLAIN
    kind[::size][kind[::size] == _STRANGER] = _PLAIN  # every group keeps a member

    in_front = np.isin(kind, (_PASTED, _BESIDE)) & (rng.random(count) < 0.5)
    is_member = np.stack([~in_front & (kind != _STRANGER), in_front | (kind == _TWICE)], 1)
    fellows = np.roll(members.reshape(-1, size), 1, axis=1).ravel()
    own = np.stack([members, np.where(kind == _TWICE, fellows, members)], 1)
    photos = np.where(is_member, own, strangers.clip(min=0)[:, None])

    warps = np.stack([_framed(rng, boxes[photos[:, 0]]), _pasted(rng, boxes[photos[:, 1]])], 1)
    panels = np.tile([0.0, 0.0, -1.0], (count, 1))
    beside = kind == _BESIDE
    warps[beside], panels[beside] = _side_by_side(rng, boxes[photos[beside]])
    # Some strangers are only a corner of a photo, like a frame that the object has left.
    emptied = (kind == _STRANGER) & (rng.random(count) < 0.15)
    corners = rng.choice([-0.65, 0.65], (emptied.sum(), 2))
    warps[emptied, 0] = _warp(rng, np.full_like(corners, 0.35), corners, np.zeros_like(corners))

    backdrops = np.column_stack([rng.random((count, 1)) + rng.normal(0, 0.05, (count, 3)), kind == _CUT_OUT])
    colours = _colours(rng, count, size)
    whole = cluttered & ~unlabelled & cached
    mirrors = np.sign(warps[whole, 0, 0, 0])
    warps[whole, 0], colours[whole] = np.eye(2, 3), np.eye(3, 4)
    warps[whole, 0, 0, 0] = mirrors
    return Scenes(
        photos=photos,
        warps=warps,
        colours=colours,
        is_member=is_member,
        panels=panels,
        pasted=np.isin(kind, (_PASTED, _TWICE)),
        backdrops=backdrops,
        reliable=kind != _STRANGER,
        whole=whole,
    )


def _warp(rng: np.random.Generator, scale: Array, source: Array, target: Array) -> Array:
    """Puts the photo's point `source` at the picture's `target`, mirrored at random and slightly turned."""
    count = len(scale)
    angle = rng.normal(0, 0.2, count) * (rng.random(count) < 0.3)
    turn = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], 1).reshape(-1, 2, 2)
    mirror = np.stack([rng.choice([-1, 1], count), np.ones(count)], 1)
    linear = (scale * mirror)[:, :, None] * turn
    return np.concatenate([linear, source[:, :, None] - linear @ target[:, :, None]], 2)


def _stretch(rng: np.random.Generator, count: int) -> Array:
    return np.exp(rng.normal(0, 0.1, (count, 2)))


def _framed(rng: np.random.Generator, boxes: Array) -> Array:
    """From a close-up that the object overflows to a wide view, where the photo is mirrored at its edges."""
    count = len(boxes)
    view = rng.random((count, 1))
    usual = rng.uniform(0.7, 1.05, (count, 1))
    close = np.maximum(boxes[:, 2:].mean(1, keepdims=True) * rng.uniform(0.7, 1.2, (count, 1)), 0.35)
    wide = rng.uniform(1.1, 2.4, (count, 1))
    scale = np.where(view < 0.17, close, np.where(view > 0.86, wide, usual)) * _stretch(rng, count)
    slack = np.abs(1 - scale)
    centre = (boxes[:, :2] + rng.normal(0, 0.3, (count, 2)) * scale).clip(-slack, slack)
    return _warp(rng, scale, centre, np.zeros_like(centre))


def _pasted(rng: np.random.Generator, boxes: Array) -> Array:
    count = len(boxes)
    reach = np.exp(rng.uniform(np.log(0.12), np.log(0.7), (count, 1)))
    scale = np.maximum(boxes[:, 2:].max(1, keepdims=True) / reach, _MOST_ENLARGED) * _stretch(rng, count)
    away = rng.choice([-1, 1], (count, 2)) * np.sqrt(rng.random((count, 2)))
    return _warp(rng, scale, boxes[:, :2], away * (1.05 - (boxes[:, 2:] / scale).clip(max=1)))


def _side_by_side(rng: np.random.Generator, boxes: Array) -> tuple[Array, Array]:
    count = len(boxes)
    axis = np.eye(2)[(rng.random(count) < 0.3).astype(int)]
    cut, front_side = rng.uniform(-0.25, 0.25, (count, 1)), rng.choice([-1, 1], (count, 1))
    warps = []
    for layer, side in enumerate((-front_side, front_side)):
        half = np.where(axis, (1 - side * cut) / 2, 1)
        # Anything from the whole photo squeezed into the panel to the object cropped out of it.
        least = np.maximum(boxes[:, layer, 2:], half * 0.8).clip(max=1)
        shown = least + (1 - least) * rng.random((count, 1)) ** 0.5
        centre = boxes[:, layer, :2].clip(shown - 1, 1 - shown)
        warps.append(_warp(rng, shown / half, centre, axis * (cut + side) / 2))
    return np.stack(warps, 1), np.column_stack([axis * front_side, -cut * front_side])


def _colours(rng: np.random.Generator, count: int, size: int) -> Array:
    """Light changes from picture to picture. Hue changes for a whole group, since it identifies an object."""
    grey = np.tile([0.299, 0.587, 0.114], (3, 1))
    saturation = rng.uniform(0.6, 1.3, (count, 2, 1, 1)) * (rng.random((count, 2, 1, 1)) > 0.02)
    contrast = np.exp(rng.normal(0, 0.18, (count, 2, 1, 1)))
    gain = np.exp(rng.normal(0, 0.15, (count, 2, 1, 1)) + rng.normal(0, 0.04, (count, 2, 3, 1)))
    hues = [np.eye(3)[rng.permutation(3)] if rng.random() < 0.1 else np.eye(3) for _ in range(count // size)]
    linear = (grey + saturation * (np.eye(3) - grey)) @ np.repeat(hues, size, axis=0)[:, None]
    return np.concatenate([gain * contrast * linear, gain * 0.45 * (1 - contrast)], 3)
