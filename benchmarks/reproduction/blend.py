"""Moves a run's group head part of the way to another run's (Wortsman et al., 2022). Its matcher stays.

    python benchmarks/reproduction/blend.py RUN HEAD_RUN SHARE NEW_RUN

Both must come from one model. SHARE trades what HEAD_RUN learnt against what it forgot.
"""

import shutil
import sys
from pathlib import Path

from cafcn_training import runs
from cafcn_training.train.optimiser import freeze, make_optimiser


def blended(run, head_run, share):
    network = runs.load_network(run)[0]
    weights, other = network.stored_state(), runs.load_network(head_run)[0].stored_state()
    for name in weights.keys() & other.keys():
        if weights[name].is_floating_point() and not name.startswith("matcher."):
            weights[name] = weights[name].lerp(other[name], share)
    network.load_stored_state(weights)
    return network


if __name__ == "__main__":
    run, head_run, share, out = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), Path(sys.argv[4])
    out.mkdir(parents=True)
    shutil.copy(run / runs.CALIBRATION, out)
    state, network = runs.read_state(run), blended(run, head_run, share)
    freeze(network, state.recipe)
    runs.save_checkpoint(out, state, network, make_optimiser(network, state.recipe))
