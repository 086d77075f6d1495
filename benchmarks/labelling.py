"""How near the masks that `train` makes from boxes are to drawn outlines. It needs the `train` extra.

python benchmarks/labelling.py COCO_WITH_OUTLINES [--photos N]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.measures import iou
from cafcn_training.data.labelling import Labeller


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--photos", type=int)
    options = parser.parse_args()
    in_photo, rows = defaultdict(list), []
    for sample in open_dataset(options.dataset).samples:
        in_photo[sample.photo] += [instance for instance in sample.instances if instance.read_mask]
    with tempfile.TemporaryDirectory() as folder:
        labeller = Labeller(Path(folder), torch.device("cpu"))
        for photo in sorted(filter(in_photo.get, in_photo))[: options.photos]:
            labels = labeller.label(photo, [instance.box for instance in in_photo[photo]])
            for index, instance in enumerate(in_photo[photo]):
                truth = instance.read_mask()
                rows.append((truth.sum(), iou(labels.mask(index), truth)))
    areas, scores = np.array(rows).T
    for name, low, high in [
        ("small", 0, 32**2),
        ("medium", 32**2, 96**2),
        ("large", 96**2, np.inf),
        ("all", 0, np.inf),
    ]:
        chosen = scores[(low <= areas) & (areas < high)]
        print(f"{name}: {len(chosen)} objects, mean IoU {chosen.mean():.3f}")


if __name__ == "__main__":
    main()
