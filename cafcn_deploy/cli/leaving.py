"""Ends the process without taking a CPU engine apart first, which would add a fifth to a short run."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_abandoned: list[object] = []


def abandon(resource: T) -> T:
    """Keep it alive to the end, when the system takes its memory back at once."""
    _abandoned.append(resource)
    return resource


@contextmanager
def leaving_quickly() -> Iterator[None]:
    """Threads are still joined, and exit handlers registered inside the block, such as a GPU's, still run."""
    statuses: list[int] = []
    atexit.register(_leave, statuses)
    try:
        yield
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


def _leave(statuses: list[int]) -> None:
    if _abandoned and statuses:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(statuses[0])
