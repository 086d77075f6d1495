"""A stream's figures on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cafcn_deploy.cli.terminal import printable, say

_FIRST_LOG_SECONDS, _LOG_SECONDS = 5, 60


@contextmanager
def status_line(text: Callable[[], str]) -> Iterator[None]:
    """A terminal gets one line that is redrawn, and a log gets a line a minute."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live

        with Live(
            console=Console(stderr=True, markup=False, emoji=False, highlight=False),
            get_renderable=lambda: printable(text()),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ):
            yield
        return
    ended = threading.Event()

    def log() -> None:
        pause = _FIRST_LOG_SECONDS
        while not ended.wait(pause):
            say(text())
            pause = _LOG_SECONDS

    threading.Thread(target=log, name="cafcn-status", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
