"""Moves a run's weights part of the way back to the model that it started from (Wortsman et al., 2022).

    python benchmarks/reproduction/blend.py RUN SHARE NEW_RUN

SHARE is how much of the training is kept. It trades what the run learnt against what it forgot.
"""

import shutil
import sys
from pathlib import Path

from cafcn_training import runs
from cafcn_training.train.optimiser import freeze, make_optimiser


def blended(run, share):
    state, network = runs.read_state(run), runs.load_network(run)[0]
    start, weights = runs.load_network(state.init)[0].stored_state(), network.stored_state()
    for name in weights.keys() & start.keys():
        if weights[name].is_floating_point():
            weights[name] = start[name].lerp(weights[name], share)
    network.load_stored_state(weights)
    return network


if __name__ == "__main__":
    run, share, out = Path(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3])
    out.mkdir(parents=True)
    shutil.copy(run / runs.CALIBRATION, out)
    state, network = runs.read_state(run), blended(run, share)
    freeze(network, state.recipe)
    runs.save_checkpoint(out, state, network, make_optimiser(network, state.recipe))
