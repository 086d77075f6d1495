"""What the builder and its child process say to each other."""

import msgspec

from cafcn_deploy.backends.base import Variant

JOB = "job.json"
OUTCOME = "outcome.json"
MASKS = "masks.npy"
CALIBRATED = "calibrated.json"
"""The ranges from the user's photos. They stay with the engine, so that a rebuild keeps them."""


class Job(msgspec.Struct, frozen=True):
    model: str
    variant: Variant
    folder: str
    probe: str
    calibration: str | None
    builds: bool
    """If not, the folder already holds the engine."""
    runs: bool
    """If not, the engine is left unchecked."""


class Outcome(msgspec.Struct, frozen=True):
    milliseconds: float | None = None
    error: str | None = None
