"""Turns boxes into masks with SAM 2.1. The masks are model-labelled, and are kept so that the work can resume."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import cv2
import msgspec
import numpy as np
import torch
from pycocotools import mask as rle

from cafcn_deploy.datasets.sample import Instance, Sample
from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.photos import read_full, shrink
from cafcn_deploy.types import Array
from cafcn_training.models.layers import Normalise
from cafcn_training.precision import mixed

MODEL, _REVISION = "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5"
_SIDE = 512  # half of SAM's own, for a fifth of the time
_BOXES_AT_ONCE = 16

Box = tuple[float, float, float, float]


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    """One photo's masks, in the order of its boxes."""

    source: Literal["model-labelled"] = "model-labelled"
    model: str = MODEL
    size: tuple[int, int]
    """Height and width."""
    masks: list[str]
    """In COCO's compressed RLE."""
    qualities: list[float]
    """The IoU that the model expects of each."""

    def mask(self, index: int) -> Array:
        return np.asarray(rle.decode({"size": list(self.size), "counts": self.masks[index]}), bool)


class Labeller:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device

    def path(self, photo: Path, boxes: Sequence[Box]) -> Path:
        """Where the labels are kept. It changes with the photo's content and with the boxes."""
        digest = hashlib.sha256(photo.read_bytes() + np.array(boxes, np.float32).tobytes())
        return self.folder / f"{digest.hexdigest()[:32]}.json"

    def label(self, photo: Path, boxes: Sequence[Box]) -> Labels:
        """`boxes` are x, y, width and height in the upright photo."""
        path = self.path(photo, boxes)
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, msgspec.json.encode(self._predict(read_full(photo), np.array(boxes, np.float32))))
        return msgspec.json.decode(path.read_bytes(), type=Labels)

    def complete(self, samples: list[Sample]) -> Iterator[float]:
        """Give a mask to each instance that has only a box, in place, and yield the share that is done."""
        waiting = defaultdict(list)
        for index, sample in enumerate(samples):
            if any(instance.read_mask is None for instance in sample.instances):
                waiting[sample.photo].append(index)
        for done, (photo, indices) in enumerate(waiting.items(), start=1):
            boxes = sorted(one.box for index in indices for one in samples[index].instances if one.read_mask is None)
            labels = self.label(photo, boxes)
            for index in indices:
                instances = tuple(
                    one if one.read_mask else Instance(one.box, partial(labels.mask, boxes.index(one.box)))
                    for one in samples[index].instances
                )
                samples[index] = replace(samples[index], instances=instances, read_mask=partial(_union, instances))
            yield done / len(waiting)

    @torch.inference_mode()
    def _predict(self, pixels: Array, boxes: Array) -> Labels:
        height, width = pixels.shape[:2]
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        image = Normalise()(torch.from_numpy(shrink(pixels, _SIDE))[None]).to(self.device)
        prompts = torch.from_numpy(corners * _SIDE / np.array([width, height] * 2, np.float32)).to(self.device)
        logits, qualities = [], []
        with mixed(self.device):
            embeddings = self._sam.get_image_embeddings(image)
            for chunk in prompts.split(_BOXES_AT_ONCE):
                output = self._sam(image_embeddings=embeddings, input_boxes=chunk[None], multimask_output=False)
                logits += list(output.pred_masks[0, :, 0].float().cpu().numpy())
                qualities += output.iou_scores[0, :, 0].tolist()
        masks = []
        for small, (left, top, right, bottom) in zip(logits, corners.round().astype(int).clip(min=0), strict=True):
            mask, box = np.zeros((height, width), np.uint8, order="F"), np.s_[top : bottom + 1, left : right + 1]
            mask[box] = cv2.resize(small, (width, height))[box] > 0
            masks.append(rle.encode(mask)["counts"].decode())
        return Labels(size=(height, width), masks=masks, qualities=[round(value, 3) for value in qualities])

    @cached_property
    def _sam(self) -> Any:
        from transformers import Sam2Config, Sam2Model, logging

        logging.set_verbosity_error()  # it warns that the video parts of the weights are left out
        logging.disable_progress_bar()
        config: Any = Sam2Config.from_pretrained(MODEL, revision=_REVISION)
        config.prompt_encoder_config.image_size = _SIDE
        config.vision_config.backbone_feature_sizes = [[_SIDE // stride] * 2 for stride in (4, 8, 16)]
        sam: Any = Sam2Model.from_pretrained(MODEL, revision=_REVISION, config=config)
        return sam.to(self.device).eval()


def _union(instances: Sequence[Instance]) -> Array:
    return np.asarray(np.logical_or.reduce([one.read_mask() for one in instances if one.read_mask]))
