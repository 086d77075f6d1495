"""How a group reaches the decoder of `edge` and `large`: as similarities, never as content.

A decoder that is handed the references' features learns the training classes. One that is handed only how
alike things are carries over to objects that it has never seen.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.models.coattention import MASKED, coattention
from cafcn_training.models.layers import unit
from cafcn_training.models.network import Tensors
from cafcn_training.models.voter import Voter

_FACETS = 4  # parts of the embedding that are compared separately, so that look and kind can differ
CUES = 2 * _FACETS + 7
_ROUNDS = 2


def summarise(embedding: Tensor, saliency: Tensor) -> Tensor:
    """Unit embeddings and saliency, [B, d, h, w] and [B, 1, h, w], to [B, h·w/4, d + 1]."""
    weight = saliency + 0.01
    mass = F.avg_pool2d(weight, 2)
    return torch.cat([F.avg_pool2d(embedding * weight, 2) / mass, mass], 1).flatten(2).transpose(1, 2)


def facet_cosines(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).unflatten(-1, (_FACETS, -1)).sum(-1)


def _pool(tokens: Tensor, logits: Tensor) -> Tensor:
    return unit((logits.softmax(-1)[:, :, None] @ tokens)[:, :, 0])


class Consensus(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor([8.0, 4.0, 8.0]).log())

    def make_bank(self, summaries: Tensor, valid: Tensor, voter: Voter | None) -> Tensors:
        """Per reference: its object, moved toward what the others agree on; its background; and its trust."""
        tokens, mass = summaries[..., :-1], summaries[..., -1].clamp_min(0.01)
        logits, shares = self.agree(summaries, valid, voter)
        objects = _pool(tokens, logits)
        return objects, _pool(tokens, (1.02 - mass).clamp_min(0.01).log()), self._log_trust(objects, shares)

    def agree(self, summaries: Tensor, valid: Tensor, voter: Voter | None) -> Tensors:
        """Each token's logit of being its photo's object, and the [N, R, R] that average over a photo's others."""
        tokens, mass = summaries[..., :-1], summaries[..., -1].clamp_min(0.01)
        others = valid[:, None] * (1 - torch.eye(valid.shape[1], device=valid.device, dtype=valid.dtype))
        shares = others / others.sum(-1, keepdim=True).clamp_min(1)
        logits = mass.log()
        if voter:
            votes = voter.votes(tokens, mass, shares)
            logits = logits + voter(tokens, mass, votes, torch.zeros_like(tokens[:, :, 0]))
        for _ in range(_ROUNDS):
            objects = _pool(tokens, logits)
            agreed = unit((others * self._log_trust(objects, shares).exp()[:, None]) @ objects * 100)
            logits = mass.log() + self.log_sharpness[0].exp() * (tokens @ agreed[..., None])[..., 0]
            if voter:
                logits = logits + voter(tokens, mass, votes, agreed)
        return logits, shares

    def _log_trust(self, objects: Tensor, shares: Tensor) -> Tensor:
        return self.log_sharpness[1].exp() * ((objects @ objects.transpose(1, 2) * shares).sum(-1) - 1)

    def compare(self, embedding: Tensor, saliency: Tensor, bank: Tensors, weights: Tensor) -> Tensors:
        """Embeddings [B, P, d] and saliency [B, P, 1] to cues [B, P, CUES] and the group's object [B, 1, d]."""
        objects, backgrounds, log_trust = bank
        bias = (log_trust + (1 - weights) * MASKED)[:, None]
        keys = objects[:, None]
        attended = coattention(
            embedding, keys * self.log_sharpness[2].exp(), keys, bias, torch.ones_like(weights[:, :1])
        )
        shares = bias.softmax(-1)
        mean = shares @ objects
        common = unit(mean)
        to_common = facet_cosines(embedding, common)
        match = to_common.sum(-1, keepdim=True)
        best = (match + saliency - 1).amax(1, keepdim=True)
        # How alike the references are, and how few, say how close a match to expect.
        context = torch.cat([best, (mean * mean).sum(-1, keepdim=True), (shares * shares).sum(-1, keepdim=True)], -1)
        cues = [
            match,
            match - best,
            saliency,
            embedding @ unit(shares @ backgrounds).transpose(1, 2),
            to_common,
            facet_cosines(embedding, attended),
            context.expand(-1, embedding.shape[1], -1),
        ]
        return torch.cat(cues, -1), common
