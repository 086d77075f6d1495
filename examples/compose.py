"""Composes the example group, and the pictures that engines are checked on, from other packages' sample photos.

Run `python examples/compose.py`. CREDITS.md names the photographers.
"""

from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from skimage import data

ROOT = Path(__file__).parent.parent
SIZE = (480, 360)

# Each object: its photo, and the ellipses there that outline it.
OBJECTS = {
    "cup": (data.coffee, [(77, 62, 480, 388), (173, 18, 409, 208)]),
    "cat": (data.chelsea, [(35, -30, 362, 298)]),
    "helmet": (data.astronaut, [(280, 343, 502, 560)]),
}
# Each scene: a background, then objects as (name, centre x, centre y, width, degrees).
SCENES = {
    "1-table": (data.coffee, []),
    "2-astronaut": (data.astronaut, [("cup", 385, 105, 170, 0)]),
    "3-cat": (data.chelsea, [("cup", 105, 265, 180, 12)]),
    "4-rocket": (data.rocket, [("cup", 120, 150, 170, -15)]),
    "5-photographer": (data.camera, [("cup", 385, 110, 160, 8)]),
    "6-grass": (data.grass, [("cat", 130, 130, 210, 0), ("cup", 345, 240, 220, -8)]),
    "7-gravel": (data.gravel, [("helmet", 350, 120, 190, 0), ("cup", 140, 230, 210, 20)]),
    "8-no-cup": (data.chelsea, []),
}


def cut_out(name):
    photo, ellipses = OBJECTS[name]
    image = Image.fromarray(photo())
    outline = Image.new("L", (image.width * 4, image.height * 4))
    for ellipse in ellipses:
        ImageDraw.Draw(outline).ellipse([4 * value for value in ellipse], fill=255)
    image.putalpha(outline.reduce(4))
    return image.crop(image.getbbox())


def compose(background, objects, size=SIZE):
    """The picture, and a mask of each object in it."""
    picture = ImageOps.fit(Image.fromarray(background()).convert("RGB"), size, centering=(0.5, 0.2))
    masks = {}
    for name, x, y, width, degrees in objects:
        piece = ImageOps.contain(cut_out(name), (width, width)).rotate(degrees, Image.BICUBIC, expand=True)
        corner = (x - piece.width // 2, y - piece.height // 2)
        picture.paste(piece, corner, piece)
        masks[name] = Image.new("L", size)
        for other, mask in masks.items():
            mask.paste(255 * (other == name), corner, piece)
    return picture, masks


def varied_photos():
    """Whole photos with little in common, on which a model is unsure and rounding shows."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_image

    own = {
        "astronaut": data.astronaut,
        "cells": data.immunohistochemistry,
        "clock": data.clock,
        "coins": data.coins,
        "galaxies": data.hubble_deep_field,
        "photographer": data.camera,
        "retina": data.retina,
        "rocket": data.rocket,
        "wall": data.brick,
    }
    photos = {name: Image.fromarray(photo()) for name, photo in own.items()}
    photos["flower"] = Image.fromarray(load_sample_image("flower.jpg"))
    photos["pagoda"] = Image.fromarray(load_sample_image("china.jpg"))
    photos["admiral"] = Image.open(get_sample_data("grace_hopper.jpg"))
    return photos


if __name__ == "__main__":
    (ROOT / "cafcn_deploy/engine/probe/varied").mkdir(exist_ok=True)
    for stem, photo in varied_photos().items():
        photo.resize((256, 256)).save(ROOT / f"cafcn_deploy/engine/probe/varied/{stem}.jpg", quality=85)
    (ROOT / "examples/cups").mkdir(exist_ok=True)
    for stem, scene in SCENES.items():
        picture, _ = compose(*scene)
        picture.save(ROOT / f"examples/cups/{stem}.jpg", quality=88)
        picture.resize((256, 256)).save(ROOT / f"cafcn_deploy/engine/probe/{stem}.jpg", quality=85)
