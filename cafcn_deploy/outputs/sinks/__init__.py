"""A sink for each format that `--save` takes. A new format is a file here, and a line in `choices.SINKS`."""

from importlib import import_module
from typing import Any

from cafcn_deploy.choices import SINKS
from cafcn_deploy.outputs.sinks.base import Context, Item, Sink

__all__ = ["Context", "Item", "Sink", "sink_class"]


def sink_class(kind: str) -> type[Sink[Any]]:
    module, name = SINKS[kind].split(":")
    found: type[Sink[Any]] = getattr(import_module(f"{__name__}.{module}"), name)
    return found
