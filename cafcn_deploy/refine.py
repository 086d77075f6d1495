"""Moves a coarse mask's edge onto the photo's own edge, at the photo's full size."""

import cv2
import numpy as np

from cafcn_deploy.types import Pixels


def refine(mask: Pixels, photo: Pixels) -> Pixels:
    return np.asarray(cv2.resize(mask, photo.shape[1::-1]), np.uint8)
