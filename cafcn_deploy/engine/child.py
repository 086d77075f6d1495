"""Calls one of our functions in a process of its own, since runtimes can crash."""

import logging
import os
import signal
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

_LOGGED = "cafcn-log: "
# `-c` would import from the working directory, which may hold anything.
_START = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import _serve; _serve(*sys.argv[1:])"


class ChildExit(NamedTuple):
    status: int
    output: list[str]
    """The lines that it printed, other than our own log."""

    def describe_crash(self) -> str:
        cause = f" ({signal.strsignal(-self.status)})" if self.status < 0 else ""
        last_line = "".join(self.output[-1:])
        return f"it crashed with status {self.status}{cause}. {last_line}".strip()


def call_in_child(module: str, function: str, *arguments: str) -> ChildExit:
    """What the child logs is logged here. It ends when this process does, however that ends."""
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    output = []
    with subprocess.Popen(
        [sys.executable, "-c", _START, str(os.getpid()), module, function, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        # NumPy's threads spin while they wait, which makes a build on a busy machine several times longer.
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
    ) as child:
        try:
            for line in filter(None, map(str.strip, child.stdout or ())):
                if line.startswith(_LOGGED):
                    log.info("%s", line.removeprefix(_LOGGED))
                else:
                    output.append(line)
            return ChildExit(child.wait(), output)
        finally:
            child.kill()


def _serve(parent: str, module: str, function: str, *arguments: str) -> None:
    import psutil

    watched = psutil.Process(int(parent))

    def end_with_parent() -> None:
        watched.wait()  # not a read from a pipe: on Windows, NumPy's import would wait for that
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{_LOGGED}%(message)s"))
    ours = logging.getLogger("cafcn_deploy")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO)
    getattr(import_module(module), function)(*arguments)
