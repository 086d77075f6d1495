"""What the group's head learns from, and is validated on."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_training.data.batches import make_batch
from cafcn_training.data.gist import GistGrouping, describe_scenes
from cafcn_training.data.grouping import FolderGrouping, LookalikeGrouping, describe
from cafcn_training.data.store import Store
from cafcn_training.models import Network
from cafcn_training.recipe import Batches

_CALIBRATION_GROUPS = 8
_GROUPS_AT_ONCE = 8
_VIEWS_OF_A_PHOTO = 4
_MOST_PICTURES = {"cuda": 4096, "cpu": 512}


class GroupLessons:
    def __init__(
        self, network: Network, teacher: Network | None, samples: Sequence[Sample], spec: Batches, run: Path
    ) -> None:
        self.network, self.teacher, self.spec = network, teacher, spec
        self.store = Store(samples, network.input_size, next(network.parameters()).device, run)
        self.training, *self._validation = self._groupings()
        self.epochs_a_step = spec.groups * spec.group_size / len(self.training.indices)

    def calibration_pictures(self) -> Tensor:
        spec = msgspec.structs.replace(self.spec, groups=_CALIBRATION_GROUPS, group_size=8)
        return make_batch(np.random.default_rng(0), self.store, self.training, spec).pixels.cpu().unflatten(0, (-1, 8))

    def loss(self, rng: np.random.Generator) -> Tensor:
        with torch.autocast(self.store.device.type, enabled=False):
            batch = make_batch(rng, self.store, self.training, self.spec)
        return self.network.loss(batch, self.teacher)

    def validate(self, steps: int) -> dict[str, float]:
        """A short run gets a short validation, of no more pictures than it has trained on."""
        if not self._validation:
            return {}
        most = max(steps * self.spec.groups * self.spec.group_size, 1)
        return _validate(self.network, self.store, self._validation[0], self.spec, most)

    def _groupings(self) -> list[FolderGrouping]:
        parts = [part for part in self.store.split(self.spec.held_out) if len(part)]
        if self.spec.grouping == "lookalike":
            # A trained backbone would describe the photos differently after a resume.
            describer = self.teacher or self.network
            if describer is self.network and not describer.downloads:
                raise InputError('grouping = "lookalike" needs a teacher, or a network with a frozen DINOv2')
            descriptors = describe(self.store, describer)
            return [LookalikeGrouping(self.store, part, descriptors) for part in parts]
        if self.spec.grouping == "gist":
            descriptors = describe_scenes(self.store)
            return [GistGrouping(self.store, part, descriptors) for part in parts]
        return [FolderGrouping(self.store, part) for part in parts]


@torch.no_grad()
def _validate(network: Network, store: Store, grouping: FolderGrouping, spec: Batches, most: int) -> dict[str, float]:
    """Also calibrates presence, since these are the only pictures that the network has not learnt from."""
    spec = msgspec.structs.replace(spec, groups=max(1, min(_GROUPS_AT_ONCE, most // spec.group_size)))
    pictures = min(len(grouping.indices) * _VIEWS_OF_A_PHOTO, _MOST_PICTURES[store.device.type], most)
    rng, rows = np.random.default_rng(0), []
    for _ in range(0, pictures, spec.groups * spec.group_size):
        batch = make_batch(rng, store, grouping, spec)
        with torch.autocast(store.device.type, torch.bfloat16, enabled=store.device.type == "cuda"):
            decoded = network.predict(batch)
        mask = F.interpolate(decoded.logits.float(), batch.common.shape[2:], mode="bilinear") > 0
        truth = batch.common > 0.5
        iou = (mask & truth).sum((1, 2, 3)) / (mask | truth).sum((1, 2, 3)).clamp_min(1)
        distracted = (batch.salient - batch.common).mean((1, 2, 3)) > 0.005
        rows.append((iou, distracted, batch.present, decoded.presence.float()))
    iou, distracted, present, presence = (torch.cat(column) for column in zip(*rows, strict=True))
    scores = {"iou": iou[present & ~distracted], "iou_among_distractors": iou[present & distracted]}
    if network.judges_presence and present.any() and not present.all():
        scores |= {"absent_rejected": presence[~present] < 0, "present_rejected": presence[present] < 0}
        network.calibrate_presence(presence, present)
    return {name: round(values.float().mean().item(), 4) for name, values in scores.items() if len(values)}
