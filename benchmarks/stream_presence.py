"""How often `present` is right in composed videos, where the object enters, leaves and is replaced by another.

    python benchmarks/stream_presence.py DATASET [--videos N] [--seed N] [--same-object] [--model MODEL]

DATASET holds images/<group>/ and masks/<group>/. Each video takes its object, four references and a stranger
from different photos, and plays over a texture or over a photo with its object painted out. A frame counts as
holding the object when at least half of it is in view; no frame is left out.

`--same-object` is the easier case: the references show the very same cut-out, turned and scaled in other scenes.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from skimage import data

from cafcn_deploy import Predictor
from cafcn_deploy.inputs.folders import list_photos, list_subfolders
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.inputs.photos import read_full

WIDTH, HEIGHT = 480, 360
REFERENCES = 4
EMPTY, SLIDE, STAY = 8, 10, 24  # frames
NOISE = 3  # grey levels


def labelled(photo):
    return read_full(photo), read_mask(photo.parents[2] / "masks" / photo.parent.name / f"{photo.stem}.png")


def cut_out(photo):
    pixels, mask = labelled(photo)
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    piece = np.dstack([pixels, 255 * mask.view(np.uint8)])[y : y + height, x : x + width]
    scale = 0.6 * HEIGHT / max(width, height)
    return cv2.resize(piece, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def backdrop(photo, rng):
    if rng.random() < 0.5:
        texture = [data.brick, data.grass, data.gravel][rng.integers(3)]()
        return cv2.resize(texture, (WIDTH, HEIGHT))[..., None] * rng.uniform(0.7, 1, 3).astype(np.float32)
    pixels, mask = labelled(photo)
    hole = cv2.dilate(cv2.resize(mask.view(np.uint8), (WIDTH, HEIGHT)), np.ones((11, 11), np.uint8))
    return cv2.inpaint(cv2.resize(pixels, (WIDTH, HEIGHT)), hole, 3, cv2.INPAINT_TELEA).astype(np.float32)


def paste(placed, scene):
    return scene + placed[..., 3:] / np.float32(255) * (placed[..., :3] - scene)


def crossing(scene, piece, rng):
    """An empty scene; then the piece slides in, rests and slides out. Yields frames and the share in view."""
    height, width = piece.shape[:2]
    middle = (WIDTH - width) / 2
    path = [
        *[-width] * EMPTY,
        *np.linspace(-width, middle, SLIDE),
        *[middle] * STAY,
        *np.linspace(middle, WIDTH, SLIDE),
    ]
    noise = rng.normal(0, NOISE, (2 * HEIGHT, WIDTH, 3)).astype(np.float32)
    for left in path:
        placed = cv2.warpAffine(piece, np.float32([[1, 0, left], [0, 1, (HEIGHT - height) / 2]]), (WIDTH, HEIGHT))
        frame = paste(placed, scene)
        frame += noise[rng.integers(HEIGHT) :][:HEIGHT]
        yield frame.clip(0, 255).astype(np.uint8), placed[..., 3].sum() / piece[..., 3].sum()


def posed(piece, scene, rng):
    height, width = piece.shape[:2]
    move = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-25, 25), rng.uniform(0.9, 1.4))
    move[:, 2] += (WIDTH - width) / 2, (HEIGHT - height) / 2
    placed = cv2.warpAffine(piece[:, :: rng.choice([1, -1])], move, (WIDTH, HEIGHT))
    return (paste(placed, scene) * rng.uniform(0.8, 1.2)).clip(0, 255).astype(np.uint8)


def videos(dataset, count, seed, same_object):
    """Yields references, frames, and for each frame what it shows: "object", "stranger" or "empty"."""
    rng = np.random.default_rng(seed)
    groups = [
        photos for folder in list_subfolders(dataset / "images") if len(photos := list_photos(folder)) > REFERENCES
    ]
    for group in np.resize(rng.permutation(len(groups)), count):
        target, *references = rng.permutation(groups[group])[: REFERENCES + 1]
        others = rng.choice(np.delete(np.arange(len(groups)), group), 2, replace=False)
        stranger, setting = (rng.choice(groups[other]) for other in others)
        scene = backdrop(setting, rng)
        shots = [
            (frame, kind if in_view >= 0.5 else "empty")
            for kind, photo in [("object", target), ("stranger", stranger)]
            for frame, in_view in crossing(scene, cut_out(photo), rng)
        ]
        if same_object:
            references = [posed(cut_out(target), backdrop(photo, rng), rng) for photo in references]
        yield references, *zip(*shots, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--videos", type=int, default=38)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--same-object", action="store_true")
    parser.add_argument("--model", default="edge")
    arguments = parser.parse_args()
    kinds, answers = [], {"stream": [], "frames alone": []}
    with Predictor(arguments.model) as predictor:
        for references, frames, shown in videos(
            arguments.dataset, arguments.videos, arguments.seed, arguments.same_object
        ):
            bank = predictor.encode_references(references)
            kinds.append(shown)
            answers["stream"].append([result.present for result in predictor.stream(frames, bank, ahead=4)])
            answers["frames alone"].append([result.present for result in predictor.predict(frames, bank)])
    kinds = np.array(kinds)
    print(f"{len(kinds)} videos, {kinds.size} frames; `present` should change twice in each")
    for name, present in answers.items():
        right = np.array(present) == (kinds == "object")
        by_kind = ", ".join(f"{kind} {right[kinds == kind].mean():.1%}" for kind in ("object", "stranger", "empty"))
        print(f"{name}: right on {right.mean():.1%} ({by_kind}); {np.diff(present).sum(1).mean():.1f} changes a video")


if __name__ == "__main__":
    main()
