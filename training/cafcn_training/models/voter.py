"""Picks out what a group shares in clutter, where the common thing is neither the largest nor the most salient.

A mean over photos favours whatever is large in some of them. Here each photo votes once for each of a set of learnt
kinds, with its best region, so a small thing that is in every photo wins.
"""

import torch
from torch import Tensor, nn

from cafcn_deploy.bundle.cells import IDENTITY

_KINDS, _HIDDEN, _CUES = 96, 24, 7
_SHARPNESS = 24.0


class Voter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kinds = nn.Linear(IDENTITY, _KINDS, bias=False)
        self.usual = nn.Linear(_KINDS, 1, bias=False)
        self.turn = nn.Linear(IDENTITY, IDENTITY, bias=False)
        self.weigh = nn.Sequential(nn.Linear(_CUES, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1, bias=False))
        nn.init.normal_(self.kinds.weight, std=IDENTITY**-0.5)
        for parameter in (self.usual.weight, *self.turn.parameters(), self.weigh.get_parameter("2.weight")):
            nn.init.zeros_(parameter)

    def votes(self, tokens: Tensor, mass: Tensor, shares: Tensor) -> Tensor:
        """[N, R, T, 2]: how many of the other photos hold each token's kind, and how many usually do.

        Tokens are [N, R, T, d] and their saliency [N, R, T]. `shares` [N, R, R] average over each photo's others.
        """
        kinds = (_SHARPNESS * self.kinds(tokens)).softmax(-1)
        held = ((kinds * mass[..., None]).amax(2) + 1e-3).sqrt()
        return torch.cat([4 * kinds @ (shares @ held)[..., None], 4 * self.usual(kinds)], -1)

    def forward(self, tokens: Tensor, mass: Tensor, votes: Tensor, agreed: Tensor) -> Tensor:
        """[N, R, T]: what to add to each token's logit, given the vector [N, R, d] that the others agree on."""
        matches = tokens @ torch.stack([agreed, agreed + self.turn(agreed)], -1)
        relative = torch.cat([matches[..., 1:], votes[..., :1]], -1)
        cues = [3 * matches, votes, 3 * (relative - relative.amax(2, keepdim=True)), mass[..., None].log() / 2]
        logits: Tensor = 6 * self.weigh(torch.cat(cues, -1))[..., 0]
        return logits
