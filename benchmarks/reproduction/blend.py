"""Adds to a model a share of what each of some runs taught it (Wortsman et al., 2022).

    python benchmarks/reproduction/blend.py MODEL NEW_RUN RUN SHARE [RUN SHARE]...

Each RUN must have begun with `--init MODEL`. A share trades what it learnt against what it forgot. A part that MODEL
lacks, such as a matcher, is taken whole from the first RUN.
"""

import shutil
import sys
from pathlib import Path

from cafcn_training import runs
from cafcn_training.train.optimiser import freeze, make_optimiser


def blended(model, shares):
    start = runs.load_network(model)[0].stored_state()
    taught = {run: runs.load_network(run)[0] for run in shares}
    network = next(iter(taught.values()))
    weights = network.stored_state() | start
    for run, share in shares.items():
        for name, value in taught[run].stored_state().items():
            if name in start and value.is_floating_point():
                weights[name] = weights[name] + share * (value - start[name])
    network.load_stored_state(weights)
    return network


if __name__ == "__main__":
    model, out, first = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    out.mkdir(parents=True)
    shutil.copy(first / runs.CALIBRATION, out)
    shares = dict(zip(sys.argv[3::2], map(float, sys.argv[4::2]), strict=True))
    state, network = runs.read_state(first), blended(model, shares)
    freeze(network, state.recipe)
    runs.save_checkpoint(out, state, network, make_optimiser(network, state.recipe))
