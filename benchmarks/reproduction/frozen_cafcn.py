"""Trains CA-FCN over a frozen VGG16 on a CPU, with co-attention and without. docs/papers.md gives the method.

    python benchmarks/reproduction/frozen_cafcn.py OUT DUTS... COCO [--pictures N] [--steps N]

It writes two runs under OUT, for `export`. They cannot be resumed.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from kept_scenes import KeptScenes
from msgspec.structs import replace
from safetensors.torch import save_file
from torch import nn

from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.files import cache_folder
from cafcn_training import runs
from cafcn_training.data.labelling import Labeller
from cafcn_training.models.cafcn import Cafcn, deconvolve, weighted_entropy
from cafcn_training.precision import mixed
from cafcn_training.recipe import Batches, CafcnSpec, Optimiser, Recipe
from cafcn_training.train.group_lessons import GroupLessons
from cafcn_training.train.loop import join_datasets
from cafcn_training.train.optimiser import freeze, make_optimiser, set_rate

CPU = torch.device("cpu")
RECIPE = Recipe(
    name="cafcn-frozen",
    network=CafcnSpec(batch_norm=True, local_start=True),
    steps=7800,
    licence="Trained on DUTS-TR and COCO's photos, which are for research use.",
    batches=Batches(groups=8, group_size=4, grouping="lookalike", described_by="edge", clutter=0.15),
    optimiser=Optimiser(rate=1e-3, backbone_rate=0, weight_decay=0.05, clip=1),
)
DROPOUT = 0.15
EXACT_FROM = 0.97  # of the steps
SCHEDULE_USED = 0.93  # so that the exact steps still have a rate


class QuickCafcn(Cafcn):
    """The same function in a fraction of the arithmetic, as long as the 7×7 layers have only their centres."""

    exact = False

    def __init__(self, spec):
        super().__init__(spec, pretrained=True)
        for layer in (self.conv1[0], self.conv4[0]):
            layer.weight, layer.padding = nn.Parameter(layer.weight[..., 3:4, 3:4].clone()), (0, 0)
        self.deconv7.bias.requires_grad_(False)
        self.deconv8.bias.requires_grad_(False)

    def enlarge(self, deep, pool4, pool3):
        """The deconvolutions are linear and end in one channel, so their kernels are composed first.

        That gives the logits at half size, and differs only at the picture's border.
        """
        if self.exact:
            return super().enlarge(deep, pool4, pool3)
        last = F.avg_pool2d(self.deconv9.weight, 2)
        middle = deconvolve(self.deconv8.weight, last, 4, 0)
        first = deconvolve(self.deconv7.weight, middle, 8, 0)
        total = deconvolve(deep, first, 16, 14) + deconvolve(pool4, middle, 8, 6) + deconvolve(pool3, last, 4, 2)
        return (total + self.deconv9.bias) * self.classify.weight + self.classify.bias

    def widen(self):
        for layer in (self.conv1[0], self.conv4[0]):
            layer.weight, layer.padding = nn.Parameter(F.pad(layer.weight, [3] * 4)), (3, 3)
        self.exact = True


def other_members(rng, groups, size):
    """[B, R]: mostly all the others of a picture's group, and at times fewer."""
    itself = np.tile(np.eye(size), (groups, 1))
    wanted = np.where(rng.random((len(itself), 1)) < 0.7, size - 1, rng.integers(1, size, (len(itself), 1)))
    return torch.from_numpy((rng.random(itself.shape) + itself).argsort(1).argsort(1) < wanted).float()


def fit(network, recipe, scenes, grouping):
    freeze(network, recipe)
    optimiser, rng = make_optimiser(network, recipe), np.random.default_rng(1)
    groups, size = recipe.batches.groups, recipe.batches.group_size
    network.train()
    for step in range(recipe.steps):
        network.exact = step >= EXACT_FROM * recipe.steps
        set_rate(optimiser, recipe.optimiser, SCHEDULE_USED * step / recipe.steps, 0)
        (pool3, pool4, pool5), masks = scenes.draw(rng, grouping, groups, size)
        with mixed(CPU):
            summaries, features = network.project((pool3, pool4, F.dropout(pool5, DROPOUT)))
            banks = network.make_bank(summaries.unflatten(0, (groups, size)), torch.ones(groups, size))
            each = tuple(part.repeat_interleave(size, 0) for part in banks)
            logits = network.decode(features, each, other_members(rng, groups, size)).logits
        loss = weighted_entropy(logits, F.interpolate(masks, logits.shape[2:], mode="bilinear"), torch.ones(len(masks)))
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), recipe.optimiser.clip)
        optimiser.step()
    network.eval().widen()


def keep_scenes(lessons, pictures):
    store, (plain, cluttered) = lessons.store, lessons.training.groupings
    scenes, rng = KeptScenes(store, lessons.network), np.random.default_rng(0)
    for photo in np.unique(cluttered.photos):
        scenes.add_photo(cluttered.indices[cluttered.photos == photo])
    while scenes.pictures < pictures:
        scenes.add_composites(rng, plain)
    return scenes


def save_run(run, recipe, network, lessons):
    run.mkdir()
    save_file({"pixels": lessons.calibration_pictures()}, run / runs.CALIBRATION)
    state = runs.State(recipe=recipe, init=None, data="", step=recipe.steps)
    runs.save_checkpoint(run, state, network, make_optimiser(network, recipe))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--pictures", type=int, default=29_000)
    parser.add_argument("--steps", type=int, default=RECIPE.steps)
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    samples = join_datasets([open_dataset(root, training=True).samples for root in options.datasets])
    list(Labeller(cache_folder() / "labels", CPU).complete(samples))
    lessons = GroupLessons(QuickCafcn(RECIPE.network), None, samples, RECIPE, options.out)
    scenes = keep_scenes(lessons, options.pictures)
    for name, co_attention in [(RECIPE.name, True), (f"{RECIPE.name}-no-attention", False)]:
        spec = replace(RECIPE.network, co_attention=co_attention)
        recipe = replace(RECIPE, name=name, network=spec, steps=options.steps)
        torch.manual_seed(recipe.seed)
        lessons.network = network = QuickCafcn(spec)
        fit(network, recipe, scenes, lessons.training)
        print(name, lessons.validate(recipe.steps), flush=True)
        save_run(options.out / name, recipe, network, lessons)


if __name__ == "__main__":
    main()
