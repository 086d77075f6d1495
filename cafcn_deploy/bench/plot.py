"""Draws `bench`'s figures."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from cafcn_deploy.bench.timings import EngineTimings


def plot(rows: Sequence[EngineTimings], title: str) -> bytes:
    """A PNG: where a picture's time goes, and throughput against the group's size."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    stages, rates = figure.subplots(1, 2)
    names, before = [str(row.variant) for row in rows], np.zeros(len(rows))
    for stage in rows[0].stages_ms:
        widths = [row.stages_ms[stage] for row in rows]
        stages.barh(names, widths, left=before, label=stage)
        before += widths
    stages.set(xlabel="milliseconds, on one thread")
    stages.invert_yaxis()
    for name, row in zip(names, rows, strict=True):
        sizes = [point.group for point in row.throughput]
        rates.plot(sizes, [point.pictures_per_second for point in row.throughput], "o-", label=name)
    rates.set(xlabel="photos in a group", ylabel="photos a second, files to masks", xscale="log", ylim=0)
    rates.set_xticks(sizes, map(str, sizes))
    rates.minorticks_off()
    stages.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    rates.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()
