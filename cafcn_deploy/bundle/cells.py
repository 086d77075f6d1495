"""Fills the matcher's bank from labelled cells. Training and the runner both do it here.

A cell is one 16×16 square of an encoded picture: its descriptors, then how much of each of its four quarters the
object covers. The bank has a budget of cells, so its cost does not grow with the number of references.
"""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from cafcn_deploy.types import Array

IDENTITY = 128
"""A cell's first values are its unit embedding."""
QUARTERS = 4
"""Its last values are its labels."""
REFERENCE_CELLS, RECENT_CELLS = 256, 128
HINTS, AGREEMENT = 5, 3
"""How many `make_hints` gives, and which of them is the references' agreement."""
_OBJECT_SHARE = 0.55
_GOLDEN = 0.6180339887


def quarter_labels(mask: Array, grid: int) -> Array:
    """A mask in 0..1 to the labels of a picture of grid × grid cells: [cells, 4]."""
    small = cv2.resize(np.asarray(mask, np.float32), (2 * grid, 2 * grid), interpolation=cv2.INTER_AREA)
    return small.reshape(grid, 2, grid, 2).transpose(0, 2, 1, 3).reshape(-1, QUARTERS)


def choose_cells(labels: Array, budget: int) -> Array:
    """Labels [pictures, cells, 4] to indices into all their cells.

    Any first part of the answer is itself a fair choice: about half object, and half the background nearest to it.
    """
    cover = labels.mean(-1)
    grid = round(cover.shape[1] ** 0.5)
    nearness = np.stack([cv2.GaussianBlur(one.reshape(grid, grid), (0, 0), 2) for one in cover])
    nearness /= nearness.max((1, 2), keepdims=True) + 1e-6
    inside = (cover >= 0.5 * cover.max(1, keepdims=True) + 1e-6).ravel()
    scatter = _scatter(inside.size)
    turns = np.empty(inside.size)
    for part, order, share in [(inside, scatter, _OBJECT_SHARE), (~inside, 0.3 * scatter - nearness.ravel(), 0.45)]:
        turns[part] = order[part].argsort().argsort() / share
    return np.resize(turns.argsort(kind="stable"), budget)


def object_vectors(summaries: Array) -> Array:
    """Labelled cells [pictures, cells, D] to a unit vector for each picture's object."""
    cover = summaries[..., -QUARTERS:].mean(-1)[:, None]
    vectors = (cover @ summaries[..., :IDENTITY])[:, 0]
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6))


def make_hints(vectors: Array, following: bool, has_recent: bool, has_prior: bool) -> Array:
    """What the decoder knows besides the cells. How alike the references are says how close a match to expect."""
    count = len(vectors)
    agreement = ((vectors @ vectors.T).sum() - count) / (count * (count - 1)) if count > 1 else 0
    return np.array([following, has_recent, has_prior, agreement, 1 / count], np.float32)


class Memory:
    """An object's references, packed once, from which any number of banks are made."""

    def __init__(self, summaries: Sequence[Array]) -> None:
        stacked = np.stack(summaries)
        self.grid = round(stacked.shape[1] ** 0.5)
        self.vectors = object_vectors(stacked)
        self._cells = _packed(stacked, REFERENCE_CELLS)

    def bank_inputs(
        self, following: bool = False, recent: Array | None = None, prior: Array | None = None
    ) -> dict[str, Array]:
        """`recent` is an earlier frame's labelled cells, and `prior` a mask in 0..1 of where the object should be."""
        latest = self._cells[:RECENT_CELLS] if recent is None else _packed(recent[None], RECENT_CELLS)
        return {
            "cells": np.concatenate([self._cells, latest])[None],
            "prior": quarter_labels(np.zeros((1, 1)) if prior is None else prior, self.grid)[None],
            "hints": make_hints(self.vectors, following, recent is not None, prior is not None)[None],
        }


def _packed(summaries: Array, budget: int) -> Array:
    chosen = choose_cells(summaries[..., -QUARTERS:], budget)
    return np.asarray(summaries.reshape(-1, summaries.shape[-1])[chosen], np.float32)


@cache
def _scatter(count: int) -> Array:
    """An even spread over 0..1 that needs no seed."""
    return np.arange(count) * _GOLDEN % 1
