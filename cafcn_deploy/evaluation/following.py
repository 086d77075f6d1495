"""Scores how well a model follows what the first frame marks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from cafcn_deploy.datasets.videos import LabelledVideo
from cafcn_deploy.errors import InputError
from cafcn_deploy.evaluation import measures
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import FrameResult
from cafcn_deploy.soft_mask import box_iou

_FOUND_IOU = 0.3
_DAVIS_TOLERANCE = 0.008  # of the diagonal


@dataclass(frozen=True)
class Track:
    """One object's measures, each with a value for every frame that counts toward it."""

    name: str
    values: dict[str, list[float]]


def score_video(video: LabelledVideo, predictor: Predictor) -> list[Track]:
    if video.boxes:
        return [_score_boxes(video, predictor)]
    first = video.read_labels(video.masks[0]) if video.masks else np.zeros(0)
    labels = [label for label in np.unique(first) if label]
    if not labels:
        raise InputError(f"{video.source}: its first frame marks nothing to follow")
    tracks = [Track(video.name if len(labels) == 1 else f"{video.name}/{n}", {"j": [], "f": []}) for n in labels]
    with closing(predictor.stream(video.frames(), follow=[first == label for label in labels], ahead=2)) as stream:
        for number, results in _by_frame(video, stream, len(labels)):
            if number == 0 or (video.skips_last and number == len(video) - 1):
                continue
            truths = video.read_labels(video.masks[number])
            for track, label, result in zip(tracks, labels, results, strict=True):
                found, truth = result.mask > 127, truths == label
                if found.shape != truth.shape:
                    raise InputError(f"{video.masks[number]}: it is not the size of its frame")
                track.values["j"].append(measures.iou(found, truth) if truth.any() else not found.any())
                track.values["f"].append(measures.boundary_f(found, truth, _DAVIS_TOLERANCE))
    return tracks


def summarise_tracks(tracks: Sequence[Track]) -> dict[str, float]:
    """Each object counts the same, except in `gone`, which is over all the frames without their object."""
    figures = {}
    for name in ("j", "f", "found", "gone"):
        rows = [track.values[name] for track in tracks if track.values.get(name)]
        if rows:
            figures[name] = float(np.concatenate(rows).mean() if name == "gone" else np.mean(list(map(np.mean, rows))))
    if "j" in figures:
        figures |= {"j_and_f": (figures["j"] + figures["f"]) / 2, "iou": figures["j"]}
    return figures


def _score_boxes(video: LabelledVideo, predictor: Predictor) -> Track:
    if video.boxes[0] is None:
        raise InputError(f"{video.source}: its first frame has no box to follow")
    track = Track(video.name, {"found": [], "gone": []})
    with closing(predictor.stream(video.frames(), follow=video.boxes[0], ahead=2)) as stream:
        for number, (result,) in islice(_by_frame(video, stream, 1), 1, None):
            truth = video.boxes[number]
            if truth is None:
                track.values["gone"].append(not result.present)
            else:
                track.values["found"].append(result.box is not None and box_iou(result.box, truth) >= _FOUND_IOU)
    return track


def _by_frame(
    video: LabelledVideo, results: Iterable[FrameResult], objects: int
) -> Iterator[tuple[int, Sequence[FrameResult]]]:
    count = 0
    for count, own in enumerate(zip(*[iter(results)] * objects, strict=True), start=1):
        if count > len(video):
            break
        yield count - 1, own
    if count != len(video):
        raise InputError(f"{video.source}: its frames are not as many as its {len(video)} labels")
