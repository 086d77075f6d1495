"""Composes the matcher's lessons from still photos. An episode is some marked references, then a few frames.

A search asks for every such object in unrelated pictures. A clip asks for this very one, among lookalikes, in a
window that follows it. Strangers stand on the same backgrounds as the object, and are pasted as it is, so that
nothing but the references tells them apart. A close-up asks for a rough mask's true outline, part by part.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import cv2
import numpy as np

from cafcn_deploy.types import Array, Pixels
from cafcn_training.data.objects import Cutout, Objects, read_cutout
from cafcn_training.data.views import Pose, View, roughened

FRAMES = 4
Kind = Literal["clip", "search", "close-up"]


@dataclass
class Episode:
    kind: Kind
    references: list[Pixels] = field(default_factory=list)
    marks: list[Array] = field(default_factory=list)
    frames: list[Pixels] = field(default_factory=list)
    truths: list[Array] = field(default_factory=list)
    others: list[Array] = field(default_factory=list)
    """In a clip, a mask of every object in each frame."""
    poses: list[Pose] = field(default_factory=list)
    """In a clip, where the object is in each frame."""
    expected: list[Pose | None] = field(default_factory=list)
    """Where a tracker would expect it. None when it searches afresh."""
    in_sight: list[float] = field(default_factory=list)
    """In a clip, the share of the object that is neither hidden nor outside the window."""
    rough: list[Array] = field(default_factory=list)
    """In a close-up, each frame's part of the first look's mask."""


def make_episode(rng: np.random.Generator, objects: Objects, side: int, kind: Kind, references: int = 1) -> Episode:
    """Only a search can have several `references`."""
    composer = _Composer(rng, objects, side)
    if kind == "search":
        return composer.search(references)
    return composer.clip() if kind == "clip" else composer.close_up()


class _Composer:
    def __init__(self, rng: np.random.Generator, objects: Objects, side: int) -> None:
        self.rng, self.objects, self.side = rng, objects, side
        self.anchor = int(objects.draw(rng)[0])
        self.grey = self._chance(0.06)
        self.read = cache(lambda index, with_kin=False: read_cutout(objects.entries[index], with_kin))

    def search(self, count: int) -> Episode:
        rng, objects, episode = self.rng, self.objects, Episode("search")
        mates = objects.mates(rng, self.anchor, count - 1 + FRAMES) if self._chance(0.68) else []
        members = [self.anchor, *mates]
        varied = self._chance(0.85)
        shown = [members[index % len(members) * varied] for index in range(count)]
        sought = members[count:] or members[-1:]
        # The more alike the references and the object are, the more a stranger may resemble them.
        closest = np.interp(objects.tightness(members), [0.45, 0.85], [0.55, 1.0 if mates else 0.8])
        strangers = objects.strangers(rng, members, closest * (0.85 if count == 1 else 1), 6)
        table = self._backdrop(strangers, plain=True) if strangers and self._chance(0.3) else None
        spin = np.pi if self._chance(0.6 if table else 0.08) else 0.25

        for index in shown:
            cutout, view = self.read(index, True), View(rng, self.side)
            pose = self._framed(cutout, rng.uniform(0.35, 1.3), spin)
            if table and self._chance(0.7):
                view.fill(table[0], table[1].moved(rng, 0.05, 0.2, 0.3), None)
                view.paste(cutout, pose, True)
            else:
                view.fill(cutout, self._within_photo(cutout, pose), cutout.kin)
            self._add_reference(episode, view, self._softness(0.15), boxed=0.1)

        for frame in range(FRAMES):
            cutout, view = self.read(sought[frame % len(sought)], True), View(rng, self.side)
            present = not strangers or self._chance(0.72)
            others = [self.read(index) for index in rng.permutation(strangers).tolist()[:4]]
            subject = cutout if present else others.pop()
            close = self._chance(0.5)  # as in a second look
            pose = self._framed(subject, rng.uniform(0.25, 1.4), spin) if close else self._anywhere(subject, spin)
            pose = replace(pose.moved(rng, 0.12, 0.1, 0), bend=rng.uniform(0, 0.05))
            if not others or (not table and self._chance(0.55)):
                view.fill(subject, self._within_photo(subject, pose), cutout.kin if present else None)
                if others and self._chance(0.25):
                    self._panel(view, others[0])
                elif others and self._chance(0.35):
                    view.paste(others[0], self._beside(others[0], pose, spin), False)
            else:
                backdrop, placed = table or self._backdrop(strangers, plain=False)
                view.fill(backdrop, placed.moved(rng, 0.05, 0.2, 0.3), None)
                for other in others[: rng.integers(0, 4)]:
                    view.paste(other, self._beside(other, pose, spin), False)
                if present and self._chance(0.1):
                    view.paste(cutout, self._beside(cutout, pose, spin), True)
                if present or self._chance(0.85):
                    view.paste(subject, pose, present)
            episode.frames.append(view.record(0.9, self._softness(0.3 if close else 0), self.grey))
            episode.truths.append(view.mask)
        return episode

    def clip(self) -> Episode:
        rng, objects, episode = self.rng, self.objects, Episode("clip")
        cutout, context = self._among_neighbours(), self._context()
        # A group-mate stands in for the object as it looked long ago, from another side.
        mates = objects.mates(rng, self.anchor, 1) if self._chance(0.3) else []
        rivals = objects.strangers(rng, [self.anchor], 0.7, 4) if mates else objects.lookalikes(rng, self.anchor, 3)
        rivals += [] if mates else objects.mates(rng, self.anchor, 1) + objects.draw(rng).tolist()
        rivals = [index for index in rng.permutation(rivals).tolist() if index != self.anchor]
        pasted = bool(rivals) and self._chance(0.5)
        backdrop, placed = self._backdrop(rivals, self._chance(0.15)) if rivals else (cutout, None)
        softness = self._softness(0.4)

        first, view = self.read(mates[0]) if mates else cutout, View(rng, self.side)
        pose = self._framed(first, context * np.exp(rng.normal(0, 0.2)), 0.1)
        if placed and self._chance(0.45 if pasted else 0.25):
            view.fill(backdrop, placed.moved(rng, 0.3, 0.2, 0.1), None)
            view.paste(first, pose, True)
        else:
            pose = self._within_photo(first, pose)
            view.fill(first, pose, first.mask)
        turning = self._chance(0.45)
        if turning and self._chance(0.7):
            view.repaint()
        self._add_reference(episode, view, softness if self._chance(0.7) else self._softness(0.5), boxed=0.25)

        usual = self._framed(cutout, context, np.pi if self._chance(0.2) else 0.4)
        usual = replace(usual.moved(rng, 0, 0.12, 0), mirrored=pose.mirrored != self._chance(0.25))
        usual = usual if pasted else self._within_photo(cutout, usual)
        crowd = [self.read(index) for index in rivals[: rng.integers(0, 4 if pasted else 2)]]
        crowd += [cutout] * self._chance(0.12)
        places = [self._beside(other, usual, 0.3) for other in crowd]
        layer = rng.integers(0, len(crowd) + 2)  # those after it pass in front of the object
        fullness = max(cv2.sumElems(cutout.mask)[0] / 255, 1) / cutout.box[2:].prod()
        # It may pass behind something or out of the picture, or come back.
        passing = rng.choice(["no", "behind", "out"], p=[0.78, 0.14, 0.08])
        exit_at = np.eye(2)[rng.integers(2)] * rng.choice([-1, 1])
        for hidden in np.sort(rng.uniform(0, 1, FRAMES))[:: rng.choice([1, 1, -1])]:
            view, present = View(rng, self.side), not placed or self._chance(0.8 if passing == "no" else 0.95)
            afresh = self._chance(0.13)
            expected = usual.moved(rng, 0.03, 0.07, 0)
            if passing == "out":
                at_border = 0.5 + exit_at * (0.5 + (hidden - 0.5) * expected.size)
                expected = replace(expected, centre=np.where(exit_at, at_border, expected.centre))
            shift = 0.5 if afresh else rng.choice([0.05, 0.16, 0.4], p=[0.5, 0.35, 0.15])
            pose = replace(expected.moved(rng, shift, 0.06, 0.1), bend=rng.uniform(0.01, 0.08))
            if afresh and self._chance(0.5):
                pose = replace(self._anywhere(cutout, 0), angle=pose.angle, mirrored=pose.mirrored, bend=pose.bend)
            if afresh and not pasted:
                pose = self._within_photo(cutout, pose)
            places = [place.moved(rng, 0.2, 0.04, 0.08) for place in places]
            if not present and not pasted and (neighbours := objects.neighbours(self.anchor)):
                other = self.read(int(rng.choice(neighbours)))
                view.fill(other, self._framed(other, context, 0.1), cutout.mask)
            elif placed and (pasted or not present):
                placed = placed.moved(rng, 0.12, 0.03, 0.03)
                view.fill(backdrop, placed, None)
            else:
                view.fill(cutout, pose, cutout.mask)
            order = [(other, place, False) for other, place in zip(crowd, places, strict=True)]
            order = [one for one in order if one[0] is not cutout or not afresh]  # only its place tells a twin apart
            if present and pasted:
                order.insert(layer, (cutout, pose, True))
            elif not present and self._chance(0.5):
                order.append((self.read(rivals[-1]), self._framed(self.read(rivals[-1]), context, 0.3), False))
            for one in order:
                view.paste(*one)
            if turning and not afresh and self._chance(0.4):
                view.repaint()
            if placed and passing == "behind":
                front = View(rng, self.side)
                front.fill(backdrop, placed.moved(rng, 1, 0.3, 1), None)
                view.hide(front.pixels, hidden)
            elif placed and self._chance(0.1):
                self._occlude(view, backdrop, placed)
            episode.frames.append(view.record(0.6, softness, self.grey))
            episode.truths.append(view.mask)
            episode.others.append(view.others)
            episode.poses.append(pose)
            episode.expected.append(None if afresh else expected)
            episode.in_sight.append(float(view.mask.mean() / (fullness * pose.size.prod())))
        return episode

    def close_up(self) -> Episode:
        """As `--refine` looks again: the reference is the picture itself, with the rough mask."""
        rng, episode = self.rng, Episode("close-up")
        # The longest outline for its photo belongs to a large or an intricate object, which has the most to teach.
        drawn = [read_cutout(self.objects.entries[index]) for index in self.objects.draw(rng, 4)]
        cutout = max(drawn, key=lambda one: cv2.countNonZero(one.rim) ** 2 / one.mask.size)
        cutout, mirrored = replace(cutout, kin=roughened(rng, cutout)), self._chance(0.5)

        def seen(box: Array, context: float) -> View:
            part, view = replace(cutout, box=box), View(rng, self.side)
            pose = replace(self._framed(part, context, 0), mirrored=mirrored)
            view.fill(part, self._within_photo(part, pose), cutout.mask)
            return view

        whole = seen(cutout.box, 0.25)
        episode.references.append(whole.record(0, 1, self.grey))
        episode.marks.append(whole.others)
        rim = np.argwhere(cutout.rim)
        for _ in range(FRAMES):
            size = np.sqrt(cutout.box[2:].prod()) * rng.uniform(0.5, 1) * np.exp(rng.normal(0, 0.15, 2))
            centre = (rng.choice(rim)[::-1] if len(rim) else cutout.box[:2]) + rng.normal(0, 0.15, 2) * size
            view = seen(np.concatenate([centre, size]), 0)
            episode.frames.append(view.record(0, 1, self.grey))
            episode.truths.append(view.mask)
            episode.rough.append(view.others)
        return episode

    def _among_neighbours(self) -> Cutout:
        """The anchor, with a few other objects of its photo as its `kin`."""
        cutout = self.read(self.anchor, True)
        masks = [self.read(index).mask for index in self.rng.permutation(self.objects.neighbours(self.anchor))[:3]]
        return replace(cutout, kin=np.maximum.reduce([cutout.kin, *masks]))

    def _add_reference(self, episode: Episode, view: View, softness: float, boxed: float) -> None:
        mark = view.mask
        if self._chance(boxed):
            x, y, width, height = cv2.boundingRect((mark > 0.5).view(np.uint8))
            mark = np.zeros_like(mark)
            mark[y : y + height, x : x + width] = 1
        episode.references.append(view.record(0.7, softness, self.grey))
        episode.marks.append(mark)

    def _context(self) -> float:
        return float(np.exp(self.rng.normal(np.log(0.85), 0.35)))

    def _framed(self, cutout: Cutout, context: float, spin: float) -> Pose:
        """In the middle of a window that is wider and higher than the object by `context` times its size."""
        size = cutout.box[2:]
        return self._turned(np.full(2, 0.5), size / (size + context * np.sqrt(size.prod())), spin)

    def _anywhere(self, cutout: Cutout, spin: float) -> Pose:
        """As in a whole picture, stretched to a square."""
        rng = self.rng
        size = cutout.box[2:] * [rng.uniform(0.55, 1.1), 1]
        size = size / size.max() * np.exp(rng.uniform(np.log(0.07), np.log(0.8)))
        return self._turned(0.5 + rng.uniform(-0.5, 0.5, 2) * (1 - size), size, spin)

    def _beside(self, cutout: Cutout, pose: Pose, spin: float) -> Pose:
        rng, reach = self.rng, np.sqrt(pose.size.prod())
        size = cutout.box[2:] / np.sqrt(cutout.box[2:].prod()) * reach * np.exp(rng.normal(-0.1, 0.3))
        direction = rng.uniform(0, 2 * np.pi)
        away = np.array([np.cos(direction), np.sin(direction)]) * (size + pose.size) / 2
        centre = pose.centre + away * rng.uniform(0.7, 1.4 if reach > 0.25 else 4)
        return self._turned(centre.clip(0.02, 0.98), size.clip(max=0.8), spin)

    def _turned(self, centre: Array, size: Array, spin: float) -> Pose:
        angle = self.rng.uniform(-spin, spin) * (spin > 1 or self._chance(0.6))
        return Pose(centre, size, angle, self._chance(0.5))

    def _within_photo(self, cutout: Cutout, pose: Pose) -> Pose:
        """Zoom in and slide until the window fits the photo, as the runner's windows do."""
        extent = np.array(cutout.pixels.shape[1::-1])
        window = np.minimum(cutout.box[2:] / pose.size, extent * 1.05)
        flip = np.array([-1 if pose.mirrored else 1, 1])
        middle = cutout.box[:2] - (pose.centre - 0.5) * flip * window
        slack = np.abs(extent - window) / 2
        middle = middle.clip(extent / 2 - slack, extent / 2 + slack)
        offset = (cutout.box[:2] - middle) / window * flip
        return replace(pose, centre=0.5 + offset, size=cutout.box[2:] / window)

    def _backdrop(self, strangers: list[int], plain: bool) -> tuple[Cutout, Pose]:
        """A stranger's photo. A `plain` one is a small corner of it, enlarged until it could be a table's top."""
        rng, photo = self.rng, self.read(int(self.rng.choice(strangers)))
        extent = np.array(photo.pixels.shape[1::-1], float)
        share = rng.uniform(0.08, 0.3) if plain else rng.uniform(0.4, 1)
        offset = rng.choice([-0.5, 0.5], 2) if plain else rng.uniform(-0.5, 0.5, 2)
        box = np.concatenate([extent * (0.5 + offset * (1 - share)), extent * share / 2])
        return replace(photo, box=box), Pose(np.full(2, 0.5), np.full(2, 0.5), mirrored=self._chance(0.5))

    def _panel(self, view: View, other: Cutout) -> None:
        """Squeeze the view to one side, and show a stranger's photo on the other."""
        side, cut = self.side, int(self.side * self.rng.uniform(0.4, 0.6))
        own, theirs = np.s_[0:side, 0:cut], np.s_[0:side, cut:side]
        own, theirs = (own, theirs) if self._chance(0.5) else (theirs, own)
        width = own[1].stop - own[1].start
        view.pixels[own], view.mask[own] = (cv2.resize(one, (width, side)) for one in (view.pixels, view.mask))
        pose = self._within_photo(other, self._framed(other, self.rng.uniform(0.3, 1.2), 0))
        scale = np.array([1 - width / side, 1])
        centre = pose.centre * scale + [theirs[1].start / side, 0]
        view.fill(other, replace(pose, centre=centre, size=pose.size * scale), None, theirs)

    def _occlude(self, view: View, backdrop: Cutout, placed: Pose) -> None:
        """A post or a wall in front."""
        start, width = (int(self.side * self.rng.uniform(*limits)) for limits in ((0.2, 0.7), (0.04, 0.28)))
        band = slice(start, start + width), slice(0, self.side)
        view.fill(backdrop, placed.moved(self.rng, 1, 0.3, 1), None, band if self._chance(0.3) else band[::-1])

    def _softness(self, chance: float) -> float:
        return float(np.exp(self.rng.uniform(0.2, 1.5))) if self._chance(chance) else 1.0

    def _chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)
