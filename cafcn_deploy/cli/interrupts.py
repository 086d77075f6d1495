"""Lets a long run finish its frame and close its files when it is told to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = 130
_ECHO_SECONDS = 1.0  # `timeout` and launchers deliver one signal twice


@contextmanager
def stopping_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C, SIGTERM or a closed terminal calls `stop`. A second one does not wait."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    received: list[float] = []

    def on_signal(*_: object) -> None:
        received.append(time.monotonic())
        if received[-1] - received[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt
        # From a thread, since the code that was interrupted may hold a lock that it needs.
        threading.Thread(target=stop).start()

    before = {number: signal.signal(number, on_signal) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
