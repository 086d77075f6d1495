"""What the builder and its child processes say to each other, in files."""

import msgspec

from cafcn_deploy.backends.base import Variant

JOB = "job.json"
ANSWER = "answer.json"
PREDICTIONS = "predictions.npz"
CALIBRATED = "calibrated.json"
"""The ranges from the user's photos. They stay with the engine, so that a rebuild keeps them."""


class TrialJob(msgspec.Struct, frozen=True):
    """Build one variant, and run it on the check's pictures."""

    model: str
    matcher: bool
    variant: Variant
    folder: str
    pictures: str
    calibration: str | None
    builds: bool
    """If not, the folder already holds the engine."""
    runs: bool
    """If not, the engine is left unchecked."""


class Answer(msgspec.Struct, frozen=True):
    error: str | None = None
    variants: list[Variant] = []
    """What a back end can build here."""
    uses_gpu: bool = False
    fingerprint: str = ""
    milliseconds: float | None = None
