"""Switches that change the whole process. The command sets them; the library leaves its host as it is."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, TypeVar

T = TypeVar("T")

_kept: list[object] = []


def set_up_command() -> None:
    """Call it before NumPy is imported."""
    warnings.filterwarnings("ignore", module="PIL")  # what matters in a photo is an error that names it
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    # Our own threads fill the cores, and NumPy's idle ones would spin beside them at start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # importing makes many objects and no garbage


def reserve_stdout() -> TextIO:
    """Standard output, for results alone. What libraries print from now on, as a CSI camera's do, goes to errors."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return reserved


def use_one_opencv_thread() -> None:
    """A Predictor's threads already fill the cores."""
    import cv2

    cv2.setNumThreads(1)


def keep_until_exit(resource: T) -> T:
    """Never free it. Taking a CPU engine apart would add a fifth to a short run, and the system does it at once."""
    _kept.append(resource)
    return resource


@contextmanager
def fast_exit() -> Iterator[None]:
    """Skip the interpreter's teardown if anything is kept until exit.

    Threads are still joined, and exit handlers registered inside the block, such as a GPU's, still run.
    """
    statuses: list[int] = []
    atexit.register(_exit, statuses)
    try:
        yield
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


def _exit(statuses: list[int]) -> None:
    if _kept and statuses:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(statuses[0])
