"""Gives instances ids that last from frame to frame, by matching their boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cafcn_deploy.types import Box

_PATIENCE = 30  # frames for which an instance that has gone keeps its id
_MOST_COASTED = 5  # frames for which it is taken to keep moving
_REACH = 1.0  # how far an instance may be from where it was expected, in its own sizes


@dataclass
class _Track:
    id: int
    box: Box
    velocity: tuple[float, float] = (0.0, 0.0)
    missed: int = 0

    def distance(self, box: Box) -> float:
        """How far the box's centre is from the expected one, in sizes of the larger box."""
        frames = min(self.missed + 1, _MOST_COASTED)
        (x, y), (last_x, last_y) = _centre(box), _centre(self.box)
        off_x, off_y = x - last_x - frames * self.velocity[0], y - last_y - frames * self.velocity[1]
        return abs(complex(off_x, off_y)) / max(*box[2:], *self.box[2:])

    def cost(self, box: Box) -> float:
        """A box of another size, or a track that has been away, is a worse match at the same distance."""
        smaller, larger = sorted([box[2] * box[3], self.box[2] * self.box[3]])
        return self.distance(box) + (1 - smaller / larger) / 2 + self.missed / _PATIENCE / 2

    def move(self, box: Box) -> None:
        (x, y), (last_x, last_y), frames = _centre(box), _centre(self.box), self.missed + 1
        self.velocity = (self.velocity[0] + (x - last_x) / frames) / 2, (self.velocity[1] + (y - last_y) / frames) / 2
        self.box, self.missed = box, 0


class InstanceTracker:
    """The instances of one object in one source. `new_ids` is shared, so an id is never used twice in a stream."""

    def __init__(self, new_ids: Iterator[int]) -> None:
        self._new_ids = new_ids
        self._tracks: dict[int, _Track] = {}

    def __call__(self, boxes: Sequence[Box]) -> list[int]:
        """The id of each box in the next frame."""
        pairs = [
            (track.cost(box), index, track.id)
            for index, box in enumerate(boxes)
            for track in self._tracks.values()
            if track.distance(box) <= _REACH
        ]
        ids: dict[int, int] = {}
        unmatched = dict(self._tracks)
        for _, index, id_ in sorted(pairs):
            if index not in ids and id_ in unmatched:
                ids[index] = id_
                unmatched.pop(id_).move(boxes[index])
        for track in unmatched.values():
            track.missed += 1
            if track.missed > _PATIENCE:
                del self._tracks[track.id]
        for index, box in enumerate(boxes):
            if index not in ids:
                ids[index] = next(self._new_ids)
                self._tracks[ids[index]] = _Track(ids[index], box)
        return [ids[index] for index in range(len(boxes))]


def _centre(box: Box) -> tuple[float, float]:
    return box[0] + box[2] / 2, box[1] + box[3] / 2
