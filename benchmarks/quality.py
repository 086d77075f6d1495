"""How near each result's `quality` is to its true IoU. With --fit, also the weights that would suit these sets best.

python benchmarks/quality.py DATASET... [--model MODEL]... [--fit]
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit
from scipy.stats import spearmanr

from cafcn_deploy import Predictor
from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.measures import iou
from cafcn_deploy.evaluation.protocols import plan
from cafcn_deploy.inference.detection import to_log_odds
from cafcn_deploy.inference.quality import quality_signs


def found(predictor, dataset):
    """The true IoU, the estimate and its signs, for each result that is present."""
    for photo_set in plan(open_dataset(dataset), False, None):
        results = predictor.predict([sample.photo for sample in photo_set.scored], photo_set.references or None)
        for sample, result in zip(photo_set.scored, results, strict=True):
            if result.present:
                signs = quality_signs(result.soft_mask, to_log_odds(result.score))
                yield iou(result.mask > 127, sample.read_mask()), result.quality, *signs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--model", action="append")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    tables = []
    for model in options.model or ["edge"]:
        with Predictor(model) as predictor:
            for dataset in options.datasets:
                tables.append(np.array(list(found(predictor, dataset))))
                true, estimate = tables[-1].T[:2]
                print(
                    f"{model}, {dataset.name}: IoU {true.mean():.3f}, estimated {estimate.mean():.3f}, mean error "
                    f"{np.abs(true - estimate).mean():.3f}, rank correlation {spearmanr(true, estimate)[0]:.2f}"
                )
    if options.fit:
        rows = np.concatenate(tables)
        print(least_squares(lambda weights: expit(rows[:, 2:] @ weights) - rows[:, 0], np.zeros(3)).x.round(3))


if __name__ == "__main__":
    main()
