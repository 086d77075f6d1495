"""Scores a network on held-out photos, composed the same way every time."""

import msgspec
import numpy as np
import torch
import torch.nn.functional as F

from cafcn_training.data.batches import make_batch
from cafcn_training.data.grouping import FolderGrouping
from cafcn_training.data.store import Store
from cafcn_training.models import Network
from cafcn_training.recipe import Batches

_GROUPS_AT_ONCE = 8
_VIEWS_OF_A_PHOTO = 4
_MOST_PICTURES = {"cuda": 4096, "cpu": 512}


@torch.no_grad()
def validate(network: Network, store: Store, grouping: FolderGrouping, spec: Batches) -> dict[str, float]:
    """Also calibrates presence, since these are the only pictures that the network has not learnt from."""
    network.eval()
    spec = msgspec.structs.replace(spec, groups=_GROUPS_AT_ONCE)
    pictures = min(len(grouping.indices) * _VIEWS_OF_A_PHOTO, _MOST_PICTURES[store.device.type])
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
