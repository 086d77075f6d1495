"""The head of `edge` and `large`: extract, co-attend, merge, and decode with skips."""

from abc import abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_deploy.bundle.cells import IDENTITY
from cafcn_training.batch import Batch
from cafcn_training.losses import balanced_bce, bce_and_iou, cosine_distance, fit_logistic
from cafcn_training.models import consensus
from cafcn_training.models.layers import Normalise, blocks, conv, double, fitted, unit
from cafcn_training.models.matcher import Matcher
from cafcn_training.models.network import Decoded, Network, Tensors
from cafcn_training.models.voter import Voter
from cafcn_training.recipe import EdgeSpec, LargeSpec

_HEAD = ("consensus", "merge", "first_pass", "coarse", "merge_own", "second_pass", "up_middle", "up_fine", "judge")
_PROJECTIONS = ("context", "embed", "saliency", "keep_context", "keep_middle", "keep_fine")
_PRESENCE_CUES = 2 * consensus.CUES + 5


class Extracted(NamedTuple):
    fine: Tensor
    """At a quarter of the input's side."""
    middle: Tensor
    """At an eighth."""
    context: Tensor
    """At a sixteenth, like the rest."""
    semantic: Tensor
    """What a pupil imitates."""
    identity: Tensor
    """What pictures are compared by."""


class SimilarityNetwork(Network):
    bank_capacity = 32
    judges_presence = True
    presence_calibration: Tensor
    context: nn.Module
    """The encoder's last blocks."""

    def __init__(self, spec: EdgeSpec | LargeSpec, channels: tuple[int, int, int, int], widths: tuple[int, int, int]):
        """`channels` are those of `Extracted`, but for `semantic`; `widths` are the decoder's, from coarse to fine."""
        super().__init__()
        fine, middle, context, identity = channels
        wide, medium, narrow = widths
        self.input_size = spec.input_size
        self.normalise = Normalise()
        self.embed = conv(identity, IDENTITY, relu=False)
        self.saliency = nn.Conv2d(context, 1, 1)
        self.keep_context = conv(context, wide, relu=False)
        self.keep_middle = conv(middle, medium, relu=False)
        self.keep_fine = conv(fine, narrow, relu=False)
        self.consensus = consensus.Consensus()
        self.merge = nn.Sequential(conv(consensus.CUES, 64), conv(64, wide, relu=False))
        self.first_pass = blocks(wide, 2, kernel=7)
        self.coarse = nn.Conv2d(wide, 1, 1)
        self.merge_own = conv(3, wide, relu=False)
        self.second_pass = nn.Sequential(blocks(wide, 1), conv(wide, medium, relu=False))
        self.up_middle = nn.Sequential(conv(medium, medium, 3), conv(medium, narrow, relu=False))
        self.up_fine = nn.Sequential(conv(narrow, narrow, 3), nn.Conv2d(narrow, 4, 3, padding=1))
        self.judge = nn.Sequential(
            nn.BatchNorm1d(_PRESENCE_CUES), nn.Linear(_PRESENCE_CUES, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        self.register_buffer("presence_calibration", torch.tensor([1.0, 0.0]))
        self._sizes = (fine, middle, context), widths
        self.voter: Voter | None = None
        self.matcher: Matcher | None = None

    def add_parts(self, spec: EdgeSpec | LargeSpec) -> None:
        """Add the optional parts that it lacks. They start out changing nothing."""
        if spec.voter and not self.voter:
            self.voter = Voter()
        if spec.matcher and not self.matcher:
            self.matcher = Matcher(self.head(), *self._sizes)

    def head(self) -> nn.ModuleDict:
        """The layers that only groups use. The matcher starts from a copy of them, and shares the others."""
        names = _PROJECTIONS + _HEAD + ("voter",) * bool(self.voter)
        return nn.ModuleDict({name: self.get_submodule(name) for name in names})

    @abstractmethod
    def trunk(self, image: Tensor) -> Tensors:
        """What the group's head and the matcher share."""

    @abstractmethod
    def finish(self, trunk: Tensors, last_blocks: nn.Module) -> Extracted:
        """`last_blocks` are `self.context`, or the matcher's own."""

    def extract(self, image: Tensor) -> Extracted:
        return self.finish(self.trunk(image), self.context)

    def imitation_loss(self, own: Extracted, semantic: Tensor) -> Tensor:
        """How far a pupil's features are from its teacher's."""
        raise NotImplementedError

    def anchor_loss(self, extracted: Extracted, embedding: Tensor) -> Tensor | float:
        """Keeps the embedding from collapsing onto the training classes, where there is something to hold it to."""
        return 0.0

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensors]:
        return self.project(self.extract(self.normalise(pixels)))

    def encode_cells(self, pixels: Tensor) -> tuple[Tensor, Tensors]:
        """The same for the matcher."""
        return self.finish_cells(self.trunk(self.normalise(pixels)))

    def finish_cells(self, trunk: Tensors) -> tuple[Tensor, Tensors]:
        assert self.matcher is not None
        fine, middle, context, _, identity = self.finish(trunk, self.matcher.inherited.context)
        return self.matcher.project(fine, middle, context, identity)

    def project(self, extracted: Extracted) -> tuple[Tensor, Tensors]:
        embedding = unit(self.embed(extracted.identity), 1)
        saliency = self.saliency(extracted.context)
        kept = self.keep_context(extracted.context), self.keep_middle(extracted.middle), self.keep_fine(extracted.fine)
        features = (embedding.flatten(2).transpose(1, 2), saliency, *kept)
        return consensus.summarise(embedding, saliency.sigmoid()), features

    def make_bank(self, summaries: Tensor, valid: Tensor) -> Tensors:
        with torch.autocast(valid.device.type, enabled=False):
            return self.consensus.make_bank(summaries.to(valid.dtype), valid, self.voter)

    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded:
        embedding, saliency, context, middle, fine = features

        def as_map(columns: Tensor) -> Tensor:
            return columns.transpose(1, 2).unflatten(2, context.shape[2:])

        salient, exact = saliency.sigmoid().flatten(1)[..., None], weights.dtype
        with torch.autocast(weights.device.type, enabled=False):
            cues, common = self.consensus.compare(embedding.to(exact), salient.to(exact), bank, weights)
        x = self.first_pass(F.relu(context + self.merge(as_map(cues))))
        coarse = self.coarse(x)

        # The first guess gives the object as it looks in this picture, which finds its missed parts.
        guess = coarse.sigmoid().flatten(2)
        regions = torch.cat([guess, 1 - guess], 1) + 1e-3
        regions = regions / regions.sum(-1, keepdim=True)
        own = unit(regions @ embedding)
        x = x + self.merge_own(as_map(torch.cat([embedding @ own.transpose(1, 2), guess.transpose(1, 2)], -1)))
        x = self.up_middle(F.relu(middle + double(self.second_pass(F.relu(x)))))
        logits = F.pixel_shuffle(self.up_fine(F.relu(fine + double(x))), 2)

        evidence = [
            (regions[:, :1] @ cues)[:, 0],
            cues.amax(1),
            consensus.facet_cosines(own[:, 0], common[:, 0]),
            guess.mean(-1),
        ]
        presence = self.judge(torch.cat(evidence, -1))[:, 0]
        if not self.training:
            presence = presence * self.presence_calibration[0] + self.presence_calibration[1]
        return Decoded(logits, presence, as_map(cues[..., :1]).clamp(0, 1), (coarse,))

    def loss(self, batch: Batch) -> Tensor:
        trunk = batch.trunk or self.trunk(self.normalise(batch.pixels))
        extracted = self.finish(trunk, self.context)
        encoded = self.project(extracted)
        decoded = self.predict(batch, encoded)
        embedding, saliency = encoded[1][:2]
        # Presence has its own head, so the mask is not taught to fade on a doubtful match.
        present = batch.present.float()
        has_strangers = 1 - present.min()  # without any, the head would learn to accept everything
        loss = (
            bce_and_iou(decoded.logits, batch.common, present)
            + 0.4 * bce_and_iou(decoded.side_logits[0], batch.common, present)
            + 0.4 * bce_and_iou(saliency, batch.salient, torch.ones_like(present))
            + 0.3 * has_strangers * balanced_bce(decoded.presence, present)
            + self._drift_loss(extracted, embedding, batch)
        )
        if self.voter:
            loss = loss + 0.3 * self._pooling_loss(encoded[0], batch)
        if batch.taught:
            semantic, _, mask = batch.taught
            loss = (
                loss + 2 * self.imitation_loss(extracted, semantic) + 0.5 * bce_and_iou(decoded.logits, mask, present)
            )
        if self.matcher and self.matcher.log_sharpness.requires_grad:
            its_own = self.finish(trunk, self.matcher.inherited.context)
            loss = loss + 0.3 * self._drift_loss(its_own, self.matcher.embed(its_own.identity), batch)
        return loss

    def _drift_loss(self, extracted: Extracted, embedding: Tensor, batch: Batch) -> Tensor | float:
        anchored = 10 * self.anchor_loss(extracted, embedding)
        return anchored + 2 * cosine_distance(embedding, batch.taught[1], dim=-1) if batch.taught else anchored

    def _pooling_loss(self, summaries: Tensor, batch: Batch) -> Tensor:
        """How much of each picture's pooled vector comes from outside the group's object."""
        groups = summaries.float().unflatten(0, (-1, batch.references.shape[1]))
        with torch.autocast(groups.device.type, enabled=False):
            logits, _ = self.consensus.agree(groups, torch.ones_like(groups[..., 0, 0]), self.voter)
        cover = F.adaptive_avg_pool2d(batch.common, self.input_size // 32).flatten(1)
        inside = (
            logits.flatten(0, 1).softmax(-1) * (3 * cover / cover.amax(1, True).clamp_min(1e-3)).clamp(max=1)
        ).sum(1)
        return -((inside + 0.05).log() * batch.present).mean()

    def describe(self, pixels: Tensor, masks: Tensor) -> Tensor:
        semantic = unit(self.extract(fitted(self.normalise(pixels), self.input_size)).semantic.float(), 1)
        return F.normalize((semantic * F.adaptive_avg_pool2d(masks, self.input_size // 16)).sum((2, 3)))

    def calibrate_presence(self, presence: Tensor, present: Tensor) -> None:
        scale, shift = self.presence_calibration
        self.presence_calibration.copy_(fit_logistic((presence - shift) / scale, present.float()))


class MatcherGraphs(nn.Module):
    """A network as its matcher's three graphs see it."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        assert isinstance(network, SimilarityNetwork) and network.matcher is not None
        self.network = network
        self.encode = network.encode_cells
        self.make_bank, self.decode = network.matcher.make_bank, network.matcher.decode
