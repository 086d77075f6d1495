"""What a trained model adds to a batch: its features and masks, for an `edge` to imitate, and its sense of prominence.

A dataset with instances labels every object alike. A head that learns only from that masks the bystanders in photos
of one scene, which share them too. So the teacher says what stands out in such photos.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.errors import InputError
from cafcn_training.batch import Batch
from cafcn_training.models import Network
from cafcn_training.models.layers import fitted
from cafcn_training.models.network import Tensors
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.train.replay import compile_if

_UNREMARKABLE = 0.4  # the saliency of a labelled object that does not stand out


class Teacher:
    def __init__(self, pupil: Network, network: Network, imitated: bool, compiled: bool = False) -> None:
        if not isinstance(network, SimilarityNetwork):
            raise InputError("a teacher must be an edge or a large")
        self._network, self._pupil, self._imitated = network, pupil, imitated
        self._shares_trunk = _shares_trunk(pupil, network)
        self._advise = compile_if(compiled, self._advice)

    @torch.no_grad()
    def advised(self, batch: Batch) -> Batch:
        if self._shares_trunk and not batch.trunk:
            batch = replace(batch, trunk=self._pupil.trunk(self._pupil.normalise(batch.pixels)))
        common, salient, *taught = self._advise(batch)
        return replace(batch, common=common, salient=salient, taught=tuple(taught))

    def _advice(self, batch: Batch) -> Tensors:
        teacher, trunk = self._network, batch.trunk
        if not self._shares_trunk:
            trunk = teacher.trunk(fitted(teacher.normalise(batch.pixels), teacher.input_size))
        extracted = teacher.finish(trunk, teacher.context)
        encoded = teacher.project(extracted)
        logits = teacher.predict(batch, encoded).logits.float()

        def as_mask(logits: Tensor) -> Tensor:
            return F.interpolate(logits.float(), batch.common.shape[2:], mode="bilinear").sigmoid()

        chosen = as_mask(logits) * batch.present[:, None, None, None]
        salient = as_mask(encoded[1][1]).maximum(_UNREMARKABLE * batch.salient)
        labels = (
            torch.where(batch.unlabelled[:, None, None, None], chosen, batch.common),
            torch.where(batch.cluttered[:, None, None, None], salient, batch.salient),
        )
        if not self._imitated:
            return labels
        embedding, grid = encoded[1][0].mT.unflatten(2, extracted.context.shape[2:]), self._pupil.input_size // 16
        return (
            *labels,
            fitted(extracted.semantic, grid),
            fitted(embedding, grid).flatten(2).transpose(1, 2),
            fitted(logits, 8 * grid).sigmoid(),
        )


def _shares_trunk(pupil: Network, teacher: Network) -> bool:
    if not isinstance(pupil, SimilarityNetwork) or pupil.input_size != teacher.input_size:
        return False
    theirs, head = dict(teacher.named_parameters()), {*pupil.head(), "matcher"}
    return all(
        not own.requires_grad and name in theirs and torch.equal(own, theirs[name])
        for name, own in pupil.named_parameters()
        if name.split(".")[0] not in head
    )
