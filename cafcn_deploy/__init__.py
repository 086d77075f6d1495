"""Mask the object that a group of photos or a camera has in common."""

from importlib import import_module
from typing import TYPE_CHECKING

from cafcn_deploy.errors import BackendError, BundleError, CafcnError, InputError, OutputError

if TYPE_CHECKING:
    from cafcn_deploy.predictor import Predictor
    from cafcn_deploy.results import Result

__version__ = "0.1.0"
__all__ = ["BackendError", "BundleError", "CafcnError", "InputError", "OutputError", "Predictor", "Result"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `--help` loads neither NumPy nor a runtime.
    if name in ("Predictor", "Result"):
        return getattr(import_module("cafcn_deploy.predictor"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
