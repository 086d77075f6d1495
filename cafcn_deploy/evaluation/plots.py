"""The papers' three plots, with a line for each model."""

import io

import numpy as np
from matplotlib.figure import Figure

from cafcn_deploy.types import Array

PLOTS = {
    "pr.png": ("recall", "precision"),
    "roc.png": ("false_positive_rate", "true_positive_rate"),
    "f.png": ("threshold", "f"),
}
"""Each file, and the curves along its two axes."""


def draw(name: str, curves: dict[str, dict[str, Array]]) -> bytes:
    across, up = PLOTS[name]
    figure = Figure((5, 4.5), dpi=150, layout="constrained")
    axes, lines = figure.add_subplot(), {}
    for label, own in curves.items():
        if up in own:
            (lines[label],) = axes.plot(np.arange(255, -1, -1) if across == "threshold" else own[across], own[up])
    axes.set(xlabel=across.replace("_", " "), ylabel="Fβ" if up == "f" else up.replace("_", " "), ylim=(0, 1.01))
    axes.grid(alpha=0.3)
    for text in axes.legend(lines.values(), lines).get_texts() if lines else ():
        text.set_parse_math(False)  # a folder's name may hold dollar signs
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
