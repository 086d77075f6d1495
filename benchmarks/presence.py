"""How far `score` can be trusted, and what strangers in a folder do to the other photos' masks.

python benchmarks/presence.py DATASET [--model MODEL]
"""

import argparse
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from cafcn_deploy import Predictor
from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.measures import iou

REFERENCES, STRANGERS = 4, 3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="edge")
    options = parser.parse_args()
    samples, rng = open_dataset(options.dataset).samples, np.random.default_rng(0)
    scores, truths, overlaps, caught = [], [], [], []
    with Predictor(options.model) as predictor:
        for name, members in ((name, list(group)) for name, group in groupby(samples, lambda one: one.group)):
            photos = [member.photo for member in members]
            others = rng.permutation([sample.photo for sample in samples if sample.group != name]).tolist()
            clean, mixed = predictor.predict(photos), predictor.predict(photos + others[:STRANGERS])
            for member, *results in zip(members, clean, mixed[: len(photos)], strict=True):
                overlaps.append([iou(result.mask > 127, member.read_mask()) for result in results])
            caught += [not result.present for result in mixed[len(photos) :]]
            sought = photos[REFERENCES:]
            scores += [
                result.score for result in predictor.predict(sought + others[: len(sought)], photos[:REFERENCES])
            ]
            truths += [True] * len(sought) + [False] * len(sought)
    before, after = np.mean(overlaps, 0)
    print(
        f"IoU {before:.3f}; {after:.3f} with {STRANGERS} strangers a folder, {np.mean(caught):.0%} of them left empty"
    )
    scores, truths = np.array(scores), np.array(truths)
    print(
        f"Rejected: {(scores[~truths] < 0.5).mean():.0%} of strangers, {(scores[truths] < 0.5).mean():.0%} of members"
    )
    for low, high in pairwise([0, 0.1, 0.5, 0.9, 1.001]):
        within = (low <= scores) & (scores < high)
        print(
            f"{within.sum():5} photos scored {scores[within].mean():.2f}; {truths[within].mean():.2f} hold the object"
        )


if __name__ == "__main__":
    main()
