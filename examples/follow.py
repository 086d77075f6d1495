"""Composes a short clip from the example photos, follows one cup in it, and writes docs/follow.webp.

Run `python examples/follow.py`. CREDITS.md names the photographers.
"""

import math

import numpy as np
from compose import ROOT, compose
from PIL import Image
from skimage import data

from cafcn_deploy import Predictor
from cafcn_deploy.outputs.render import draw_results

FRAMES = 72
BOX = 10, 182, 80, 74


def frame(number):
    """One cup passes its twin, goes behind the cat, and comes out again."""
    x = 50 + 5.4 * number
    moving = ("cup", round(x), round(255 - 55 * math.sin(x / 70)), 76, round(25 * math.sin(x / 40)))
    twin = ("cup", round(230 - 2.2 * number), 110, 76, 0)
    return np.asarray(compose(data.rocket, [twin, moving, ("cat", 300, 265, 170, 0)])[0])


if __name__ == "__main__":
    frames = [frame(number) for number in range(FRAMES)]
    with Predictor() as predictor:
        results = list(predictor.stream(frames, follow=BOX))
    first, *rest = (Image.fromarray(draw_results(one, [result])) for one, result in zip(frames, results, strict=True))
    first.save(ROOT / "docs/follow.webp", save_all=True, append_images=rest, duration=60, quality=60, loop=0)
