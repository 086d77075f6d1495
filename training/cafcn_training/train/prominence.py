"""Keeps a head's sense of what is prominent while it learns clutter.

A dataset with instances labels every object alike. A head that learns only from that masks the bystanders in photos
of one scene, which share them too. So a teacher says what stands out in such photos.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.errors import InputError
from cafcn_training.batch import Batch
from cafcn_training.models import Network
from cafcn_training.models.similarity import SimilarityNetwork

_UNREMARKABLE = 0.4  # the saliency of a labelled object that does not stand out


class Prominence:
    def __init__(self, pupil: Network, teacher: Network) -> None:
        if not isinstance(teacher, SimilarityNetwork) or teacher.input_size != pupil.input_size:
            raise InputError("a head's teacher must be an edge or a large with the same input_size")
        self._pupil, self._teacher = pupil, teacher
        theirs = dict(teacher.named_parameters())
        self._shares_trunk = all(
            name in theirs and torch.equal(own, theirs[name])
            for name, own in pupil.named_parameters()
            if not own.requires_grad and not name.startswith("matcher.")
        )

    @torch.no_grad()
    def relabelled(self, batch: Batch) -> Batch:
        if not any(batch.cluttered):
            return batch
        teacher = self._teacher
        trunk = batch.trunk or self._pupil.trunk(self._pupil.normalise(batch.pixels))
        seen = trunk if self._shares_trunk else teacher.trunk(teacher.normalise(batch.pixels))
        encoded = teacher.project(teacher.finish(seen, teacher.context))

        def as_mask(logits: Tensor) -> Tensor:
            return F.interpolate(logits.float(), batch.common.shape[2:], mode="bilinear").sigmoid()

        def marked(pictures: tuple[bool, ...]) -> Tensor:
            return torch.tensor(pictures, device=batch.pixels.device)[:, None, None, None]

        chosen = as_mask(teacher.predict(batch, encoded).logits) * batch.present[:, None, None, None]
        salient = as_mask(encoded[1][1]).maximum(_UNREMARKABLE * batch.salient)
        return replace(
            batch,
            common=torch.where(marked(batch.unlabelled), chosen, batch.common),
            salient=torch.where(marked(batch.cluttered), salient, batch.salient),
            trunk=trunk,
        )
