"""The paper's topology, narrow, on made-up pairs where only comparing the two pictures gives the answer."""

import cv2
import numpy as np
import torch

from cafcn_training.models.cafcn import Cafcn, weighted_entropy
from cafcn_training.recipe import CafcnSpec

KINDS, PICTURES, HELD_OUT, PAIRS_A_STEP, STEPS = 8, 400, 80, 8, 250
COLOURS = [(255 * (kind & 1), 255 * (kind >> 1 & 1), 255 * (kind >> 2)) for kind in range(KINDS)]


def picture(rng):
    """Two shapes of different kinds, each with its own colour and number of corners, and a mask for each."""
    pixels, masks = rng.integers(108, 148, (224, 224, 3), np.uint8), {}
    for kind, quarter in zip(rng.permutation(KINDS)[:2].tolist(), rng.permutation(4)[:2], strict=True):
        centre = 56 + 112 * np.array(divmod(quarter, 2)) + rng.integers(-10, 11, 2)
        angles = rng.uniform(0, 6.3) + np.linspace(0, 2 * np.pi, kind + 4)[:-1]
        corners = (centre + 48 * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.int32)
        masks[kind] = cv2.fillPoly(np.zeros((224, 224), np.uint8), [corners], 1)
        pixels[masks[kind] > 0] = COLOURS[kind]
    return pixels, masks


def held_out_iou(co_attention, **keys):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    pixels, masks = zip(*(picture(rng) for _ in range(PICTURES)), strict=True)
    network = Cafcn(CafcnSpec(co_attention=co_attention, narrowing=8, batch_norm=True, **keys))
    with torch.no_grad():
        chunks = [network.trunk(network.normalise(chunk)) for chunk in torch.from_numpy(np.stack(pixels)).split(16)]
    trunk = [torch.cat(maps) for maps in zip(*chunks, strict=True)]

    def predict(numbers, count):
        pairs = []
        while len(pairs) < 2 * count:
            first, second = rng.choice(numbers, 2)
            if len(shared := masks[first].keys() & masks[second].keys()) == 1:
                pairs += [(first, *shared), (second, *shared)]
        summaries, features = network.project(tuple(maps[[number for number, _ in pairs]] for maps in trunk))
        others, ones = summaries.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)[:, None], torch.ones(len(pairs), 1)
        truth = torch.from_numpy(np.stack([masks[number][kind] for number, kind in pairs]))[:, None].float()
        return network.decode(features, network.make_bank(others, ones), ones).logits, truth

    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS)
    for _ in range(STEPS):
        logits, truth = predict(np.arange(HELD_OUT, PICTURES), PAIRS_A_STEP)
        optimiser.zero_grad()
        weighted_entropy(logits, truth, torch.ones(len(truth))).backward()
        optimiser.step()
        schedule.step()
    network.eval()
    with torch.no_grad():
        logits, truth = predict(np.arange(HELD_OUT), 64)
    found, marked = logits > 0, truth > 0
    return ((found & marked).sum((1, 2, 3)) / (found | marked).sum((1, 2, 3))).mean().item()


def test_the_papers_network_reads_the_group_only_with_co_attention():
    keys = {"sharpness": 10, "local_start": True}
    assert held_out_iou(co_attention=True, **keys) > 0.7
    assert held_out_iou(co_attention=False, **keys) < 0.55  # masking both shapes scores up to a half
