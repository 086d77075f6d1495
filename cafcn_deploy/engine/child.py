"""Calls one of our functions in a process of its own, since runtimes can crash."""

import logging
import os
import subprocess
import sys
import threading
from collections import deque
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

_LOGGED = "cafcn-log: "
# `-c` would import from the working directory, which may hold anything.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import _serve; _serve(*sys.argv[1:])"


class Ending(NamedTuple):
    status: int
    last_words: str


def call_in_child(module: str, function: str, *arguments: str) -> Ending:
    """What the child logs is logged here. It ends when this process does, however that ends."""
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    words = deque([""], maxlen=1)
    with subprocess.Popen(
        [sys.executable, "-c", _START, module, function, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=os.environ | {"PYTHONPATH": path},
    ) as child:
        try:
            for line in filter(None, map(str.strip, child.stdout or ())):
                if line.startswith(_LOGGED):
                    log.info("%s", line.removeprefix(_LOGGED))
                else:
                    words.append(line)
            return Ending(child.wait(), words[0])
        finally:
            child.kill()


def _serve(module: str, function: str, *arguments: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{_LOGGED}%(message)s"))
    ours = logging.getLogger("cafcn_deploy")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO)
    getattr(import_module(module), function)(*arguments)


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the pipe's other end is gone
    os._exit(1)
