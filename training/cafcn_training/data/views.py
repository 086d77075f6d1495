"""Paints training views: a photo seen through a window, with objects pasted in, as a camera might record it."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from cafcn_deploy.types import Array, Pixels
from cafcn_training.data.objects import Cutout

_BEND_POINTS = 5


@dataclass(frozen=True)
class Pose:
    """Where a cut-out goes in a view whose side is 1."""

    centre: Array
    size: Array
    """The width and height of its box, before it is turned."""
    angle: float = 0
    mirrored: bool = False
    bend: float = 0
    """How far its parts move, as a share of its size."""

    def moved(self, rng: np.random.Generator, shift: float, zoom: float, turn: float) -> "Pose":
        reach = np.sqrt(self.size.prod())
        size = self.size * np.exp(rng.normal(0, zoom) + rng.normal(0, zoom, 2))
        angle = self.angle + rng.normal(0, turn)
        return replace(self, centre=self.centre + rng.normal(0, shift, 2) * reach, size=size, angle=angle)


class View:
    def __init__(self, rng: np.random.Generator, side: int) -> None:
        self.rng, self.side = rng, side
        self.pixels: Array = np.zeros((side, side, 3), np.uint8)
        self.mask = np.zeros((side, side), np.float32)
        """The object that is sought."""
        self.others: Array = np.zeros((side, side), np.float32)
        """The other objects, onto which a mask may spill."""

    def fill(
        self, cutout: Cutout, pose: Pose, sought: Pixels | None, region: tuple[slice, slice] | None = None
    ) -> None:
        """Show the cut-out's whole photo, mirrored at its edges. `sought` marks the object in it, if it is there."""
        region = region or np.s_[0 : self.side, 0 : self.side]
        places, shrink = self._places(cutout, pose, region)
        self.pixels[region] = _sample(cutout.pixels, places, shrink, cv2.BORDER_REFLECT)
        self.mask[region] = 0 if sought is None else _sample(sought, places, shrink, cv2.BORDER_REFLECT) / 255
        self.others[region] = _sample(cutout.kin, places, shrink, cv2.BORDER_REFLECT) / np.float32(255)

    def paste(self, cutout: Cutout, pose: Pose, sought: bool) -> None:
        reach = (0.5 + 2 * pose.bend) * np.hypot(*pose.size)
        low, high = (np.clip((pose.centre + sign * reach) * self.side, 0, self.side).astype(int) for sign in (-1, 1))
        if (high - low).min() < 2:
            return
        region = np.s_[low[1] : high[1], low[0] : high[0]]
        places, shrink = self._places(cutout, pose, region)
        cover: Array = _sample(cutout.mask, places, shrink, cv2.BORDER_CONSTANT).astype(np.float32) / 255
        cover = cv2.GaussianBlur(cover, (0, 0), self.rng.uniform(0.4, 1.1))
        colours = cv2.convertScaleAbs(
            _sample(cutout.pixels, places, shrink, cv2.BORDER_REPLICATE), alpha=np.exp(self.rng.normal(0, 0.12))
        )
        self.pixels[region] = cv2.blendLinear(colours, self.pixels[region], cover, 1 - cover)
        self.mask[region] += cover * (sought - self.mask[region])
        self.others[region] = np.maximum(self.others[region], cover)

    def hide(self, front: Pixels, share: float) -> None:
        """Let `front` cover that share of the sought object from one side, as a bush or a wall would."""
        rng, steps = self.rng, np.linspace(-1, 1, self.side, dtype=np.float32)
        angle, points = rng.uniform(0, 2 * np.pi), int(rng.integers(4, 24))
        ragged = rng.normal(0, rng.choice([0.003, 0.06]), (points, points)).astype(np.float32)
        depth = np.float32(np.cos(angle)) * steps + np.float32(np.sin(angle)) * steps[:, None]
        depth += cv2.resize(ragged, depth.shape, interpolation=cv2.INTER_CUBIC)
        if (inside := depth[self.mask > 0.5]).size:
            cover = ((np.quantile(inside, share) - depth) * rng.uniform(20, 120) + 0.5).clip(0, 1).astype(np.float32)
            self.pixels = cv2.blendLinear(front, self.pixels, cover, 1 - cover)
            self.mask *= 1 - cover

    def repaint(self) -> None:
        """Give a part of the sought object another colour, as when it turns and shows a new side or limb."""
        rng, (x, y, width, height) = self.rng, cv2.boundingRect((self.mask > 0.5).view(np.uint8))
        if min(width, height) < 8:
            return
        region, part = np.s_[y : y + height, x : x + width], np.zeros((height, width), np.float32)
        centre, axes = rng.uniform(0, 1, 2) * (width, height), rng.uniform(0.6, 1.3, 2) * (width, height)
        cv2.ellipse(part, (tuple(centre), tuple(axes), rng.uniform(-40, 40)), (1,), -1)
        part = cv2.GaussianBlur(part, (0, 0), rng.uniform(0.6, 4)) * self.mask[region]
        colour = (rng.uniform(10, 235) + rng.normal(0, rng.choice([8, 50]), 3)).clip(0, 255)
        shading = np.eye(3)[rng.permutation(3)] * rng.uniform(0.4, 1.1)
        mean = np.array(cv2.mean(self.pixels[region], (self.mask[region] > 0.5).view(np.uint8))[:3])
        painted = cv2.transform(self.pixels[region], np.column_stack([shading, colour - shading @ mean]))
        self.pixels[region] = cv2.blendLinear(painted, self.pixels[region], part, 1 - part)

    def record(self, change: float, softness: float, grey: bool) -> Pixels:
        """The pixels under another light, by `change`, and enlarged from a picture `softness` times smaller."""
        rng, pixels = self.rng, self.pixels
        luma = np.tile([0.299, 0.587, 0.114], (3, 1))
        saturation = 0 if grey else np.exp(rng.normal(0, 0.25 * change))
        gain = np.exp(rng.normal(0, 0.2 * change) + rng.normal(0, 0.05 * change * (not grey), (3, 1)))
        contrast = np.exp(rng.normal(0, 0.2 * change))
        linear = gain * contrast * (luma + saturation * (np.eye(3) - luma))
        pixels = cv2.transform(pixels, np.hstack([linear, gain * 110 * (1 - contrast)]))
        if rng.random() < 0.15:
            streak, (x, y) = np.zeros((11, 11), np.float32), rng.integers(-5, 6, 2).tolist()
            cv2.line(streak, (5 - x, 5 - y), (5 + x, 5 + y), (1,))
            pixels = cv2.filter2D(pixels, -1, streak / streak.sum())
        small = max(16, round(self.side / softness))
        pixels = cv2.resize(pixels, (small, small), interpolation=cv2.INTER_AREA)
        if rng.random() < 0.4:
            sharpening = rng.uniform(0, 1.5)
            pixels = cv2.addWeighted(pixels, 1 + sharpening, cv2.blur(pixels, (3, 3)), -sharpening, 0)
        if rng.random() < 0.3:
            packed = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))])[1]
            pixels = np.asarray(cv2.imdecode(packed, cv2.IMREAD_COLOR))
        return np.asarray(cv2.resize(pixels, (self.side, self.side)), np.uint8)

    def _places(self, cutout: Cutout, pose: Pose, region: tuple[slice, slice]) -> tuple[Array, float]:
        """Where each pixel of the region lies in the photo, and how many of the photo's pixels it spans."""
        rows, columns = (np.arange(part.start, part.stop, dtype=np.float32) + 0.5 for part in region)
        cosine, sine = np.cos(pose.angle), np.sin(pose.angle)
        steps = cutout.box[2:] / (pose.size * self.side)
        linear = (steps * [-1 if pose.mirrored else 1, 1])[:, None] * np.array([[cosine, sine], [-sine, cosine]])
        offset = cutout.box[:2] - 0.5 - linear @ (pose.centre * self.side)
        planes = [
            np.float32(a) * columns + (np.float32(b) * rows + np.float32(c))[:, None]
            for (a, b), c in zip(linear, offset, strict=True)
        ]
        places: Array = cv2.merge(planes)
        if pose.bend:
            points = int(np.clip(_BEND_POINTS * len(rows) / (pose.size.max() * self.side * 1.5), 4, 12))
            bends = (self.rng.normal(0, pose.bend, (points, points, 2)) * cutout.box[2:]).astype(np.float32)
            places += cv2.resize(bends, (len(columns), len(rows)), interpolation=cv2.INTER_CUBIC)
        return places, float(np.sqrt(steps.prod()))


def roughened(rng: np.random.Generator, cutout: Cutout) -> Pixels:
    """Its mask as a first look draws it: thin parts fade, gaps close, and the outline strays."""
    reach, size = np.sqrt(cutout.box[2:].prod()), cutout.mask.shape[::-1]

    def noise(wavelength: float) -> Array:
        points = (np.array(cutout.mask.shape) / max(wavelength * reach, 2)).astype(int) + 2
        return cv2.resize(rng.standard_normal(points, np.float32), size, interpolation=cv2.INTER_CUBIC)

    inside = (cutout.mask > 127).view(np.uint8)
    depth: Array = cv2.distanceTransform(inside, cv2.DIST_L2, 3) - cv2.distanceTransform(1 - inside, cv2.DIST_L2, 3)
    depth = cv2.GaussianBlur(np.clip(depth / np.float32(reach), -0.15, 0.15), (0, 0), reach * rng.uniform(0.01, 0.04))
    stray, blunders = noise(0.1) * rng.uniform(0.004, 0.022), noise(0.3) ** 3 * rng.uniform(0, 0.02)
    softness = rng.uniform(0.008, 0.025) * np.exp(0.4 * noise(0.3)) + np.abs(blunders)
    return np.asarray(127.5 + 127.5 * np.tanh((depth + stray + blunders + rng.normal(0, 0.004)) / softness), np.uint8)


def _sample(image: Pixels, places: Array, shrink: float, border: int) -> Pixels:
    while shrink > 1.8 and min(image.shape[:2]) > 8:  # sampling alone would alias
        image, places, shrink = np.asarray(cv2.pyrDown(image), np.uint8), places / 2, shrink / 2
    return np.asarray(cv2.remap(image, places, None, cv2.INTER_LINEAR, borderMode=border), np.uint8)  # type: ignore[call-overload]
