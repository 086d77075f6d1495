"""Searching for several objects at once: how often the right one and no other is reported, and what it costs.

    python benchmarks/objects.py DATASET [--model MODEL]

DATASET has references/<object>/. Photos named absent_* are left out, since they may hold another of the objects.
"""

import argparse
import time
from pathlib import Path

from cafcn_deploy import Predictor
from cafcn_deploy.datasets import open_dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="edge")
    options = parser.parse_args()
    dataset = open_dataset(options.dataset)
    samples = [sample for sample in dataset.samples if not sample.stem.startswith("absent_")]
    objects = {sample.group: dataset.references / sample.group for sample in samples}
    folders, photos = list(objects.values()), [sample.photo for sample in samples]
    with Predictor(options.model) as predictor:
        results = predictor.predict(photos, objects)
        found = [{r.object for r in results if r.present and r.name == str(photo)} for photo in photos]
        right = sum(names == {sample.group} for names, sample in zip(found, samples, strict=True))
        print(f"{len(objects)} objects: the right one and no other in {right / len(samples):.1%} of {len(samples)}")
        for count in (1, 30):
            references = predictor.encode_references({str(n): folders[n % len(folders)] for n in range(count)})
            began = time.perf_counter()
            predictor.predict(photos, references)
            print(f"{count} at once: {1000 * (time.perf_counter() - began) / len(photos):.1f} ms a photo")


if __name__ == "__main__":
    main()
