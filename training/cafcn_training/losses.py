"""Loss terms. Each works in FP32, whatever precision made its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor


def bce_and_iou(logits: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Cross-entropy plus soft IoU at the logits' size, averaged over the pictures that `counted` [B] marks."""
    logits = logits.float()
    target = F.adaptive_avg_pool2d(target.float(), (logits.shape[2], logits.shape[3]))
    entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean((1, 2, 3))
    mask = logits.sigmoid()
    overlap, total = (mask * target).sum((1, 2, 3)), (mask + target).sum((1, 2, 3))
    missed = 1 - (overlap + 1) / (total - overlap + 1)
    return ((entropy + missed) * counted).sum() / counted.sum().clamp_min(1)


def balanced_bce(logits: Tensor, truth: Tensor) -> Tensor:
    """Both classes weigh the same, so the logit learns a likelihood ratio that is free of any prior."""
    share = truth.mean().clamp(0.05, 0.95)
    weight = truth / (2 * share) + (1 - truth) / (2 * (1 - share))
    return F.binary_cross_entropy_with_logits(logits.float(), truth, weight)


def cosine_distance(a: Tensor, b: Tensor, dim: int = 1) -> Tensor:
    return 1 - F.cosine_similarity(a.float(), b.float(), dim).mean()


@torch.enable_grad()
def fit_logistic(logits: Tensor, truth: Tensor) -> Tensor:
    """The scale and shift that calibrate the logits. With little evidence they stay near 1 and 0."""
    neutral = torch.tensor([1.0, 0.0], device=logits.device)
    line = neutral.clone().requires_grad_()
    optimiser = torch.optim.Adam([line], 0.03)
    for _ in range(300):
        optimiser.zero_grad()
        pull = 5 * (line - neutral).square().sum() / len(truth)
        (balanced_bce(logits * line[0] + line[1], truth) + pull).backward()
        optimiser.step()
    return line.detach()
