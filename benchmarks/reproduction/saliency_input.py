"""Writes the single-image saliency maps that an `icnet` is given, to be scored without the rest of it.

python benchmarks/reproduction/saliency_input.py ICNET DATASET OUT
cafcn-deploy eval --data DATASET --model ICNET --predictions OUT
"""

import argparse
from pathlib import Path

import cv2
import torch
from PIL import Image

from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.predictions import prediction_file
from cafcn_deploy.inputs.photos import read_picture
from cafcn_training.runs import load_network


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("icnet", help="a run or a bundle")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    arguments = parser.parse_args()
    network, samples = load_network(arguments.icnet)[0], open_dataset(arguments.dataset).samples
    arguments.out.mkdir(parents=True)
    for sample in samples:
        picture = read_picture(sample.photo, network.input_size)
        saliency = network.saliency(network.normalise(torch.tensor(picture.pixels)[None]))[0, 0].numpy()
        path = prediction_file(arguments.out, sample)
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(cv2.resize(cv2.convertScaleAbs(saliency, alpha=255), picture.size)).save(path)


if __name__ == "__main__":
    main()
