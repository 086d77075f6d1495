"""Mask the object that a group of photos or a camera has in common."""

from importlib import import_module
from typing import TYPE_CHECKING

from cafcn_deploy.errors import BackendError, BundleError, CafcnError, InputError, OutputError

if TYPE_CHECKING:
    from cafcn_deploy.inference.references import Reference, References
    from cafcn_deploy.inference.session import Session
    from cafcn_deploy.inputs.frames import Frame, Stamp
    from cafcn_deploy.jobs.options import Output, Summary
    from cafcn_deploy.jobs.photos import PhotoJob
    from cafcn_deploy.jobs.stream import StreamJob
    from cafcn_deploy.jobs.watch import WatchJob
    from cafcn_deploy.predictor import Predictor
    from cafcn_deploy.results import Failure, FrameResult, Instance, Result
    from cafcn_deploy.types import Box, Photo

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "Box",
    "BundleError",
    "CafcnError",
    "Failure",
    "Frame",
    "FrameResult",
    "InputError",
    "Instance",
    "Output",
    "OutputError",
    "Photo",
    "PhotoJob",
    "Predictor",
    "Reference",
    "References",
    "Result",
    "Session",
    "Stamp",
    "StreamJob",
    "Summary",
    "WatchJob",
]

# Imported on first use, so that `--help` loads neither NumPy nor a runtime.
_LAZY = {
    "inference.references": ("Reference", "References"),
    "inference.session": ("Session",),
    "inputs.frames": ("Frame", "Stamp"),
    "jobs.options": ("Output", "Summary"),
    "jobs.photos": ("PhotoJob",),
    "jobs.stream": ("StreamJob",),
    "jobs.watch": ("WatchJob",),
    "predictor": ("Predictor",),
    "results": ("Failure", "FrameResult", "Instance", "Result"),
    "types": ("Box", "Photo"),
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
