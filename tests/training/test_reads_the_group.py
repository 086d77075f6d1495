"""The paper's topology, narrow, on made-up pairs where only comparing the two pictures gives the answer."""

from itertools import product

import cv2
import numpy as np
import torch

from cafcn_training.models.cafcn import Cafcn, weighted_entropy
from cafcn_training.recipe import CafcnSpec, Optimiser, Recipe
from cafcn_training.train.optimiser import make_optimiser, set_rate

PICTURES, HELD_OUT, PAIRS_A_STEP, STEPS = 500, 80, 8, 300
COLOURS = [colour for colour in product((0, 128, 255), repeat=3) if colour != (128, 128, 128)]


def picture(rng):
    """Three shapes of different kinds, each with its own colour and number of corners, and a mask for each."""
    pixels, masks = rng.integers(108, 148, (224, 224, 3), np.uint8), {}
    for kind, quarter in zip(rng.permutation(len(COLOURS))[:3].tolist(), rng.permutation(4)[:3], strict=True):
        centre = 56 + 112 * np.array(divmod(quarter, 2)) + rng.integers(-10, 11, 2)
        angles = rng.uniform(0, 6.3) + np.linspace(0, 2 * np.pi, kind % 5 + 5)[:-1]
        corners = (centre + 48 * np.column_stack([np.cos(angles), np.sin(angles)])).astype(np.int32)
        masks[kind] = cv2.fillPoly(np.zeros((224, 224), np.uint8), [corners], 1)
        pixels[masks[kind] > 0] = COLOURS[kind]
    return pixels, masks


def held_out_iou(co_attention, local_start=True, wide_rate=1e-5):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    pixels, masks = zip(*(picture(rng) for _ in range(PICTURES)), strict=True)
    spec = CafcnSpec(co_attention, batch_norm=True, local_start=local_start, narrowing=8)
    network, settings = Cafcn(spec), Optimiser(name="adam", rate=1e-2, wide_rate=wide_rate, weight_decay=0)
    with torch.no_grad():
        # In place of ImageNet's weights: random filters that describe what is at a place, and not what is far around.
        for weight in (parameter for parameter in network.backbone.parameters() if parameter.ndim == 4):
            weight *= torch.nn.functional.pad(torch.full((1, 1), 3.0), [1] * 4)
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

    optimiser = make_optimiser(network, Recipe(name="narrow", network=spec, steps=STEPS, optimiser=settings))
    for step in range(STEPS):
        set_rate(optimiser, settings, step / STEPS, 0)
        logits, truth = predict(np.arange(HELD_OUT, PICTURES), PAIRS_A_STEP)
        optimiser.zero_grad()
        weighted_entropy(logits, truth, torch.ones(len(truth))).backward()
        optimiser.step()
    network.eval()
    with torch.no_grad():
        logits, truth = predict(np.arange(HELD_OUT), 64)
    found, marked = logits > 0, truth > 0
    return ((found & marked).sum((1, 2, 3)) / (found | marked).sum((1, 2, 3))).mean().item()


def test_the_papers_network_reads_the_group_only_with_co_attention():
    assert held_out_iou(co_attention=True) > 0.65
    assert held_out_iou(co_attention=False) < 0.45  # masking all three shapes scores a third
