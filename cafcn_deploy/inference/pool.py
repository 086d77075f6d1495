"""The worker threads that photos, references and streams all run on."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from cafcn_deploy.errors import BackendError, InputError

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class WorkerPool:
    """A thread pool that raises where a plain one would hang: once it is closed, and after a fork.

    Tasks start in the order in which they were submitted, so a task may wait for an earlier one.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._executor = ThreadPoolExecutor(threads, "cafcn")
        self._process, self._closed, self._lock = os.getpid(), False, threading.Lock()

    def check(self) -> None:
        """Raise if no task can run."""
        if self._process != os.getpid():
            raise BackendError("a Predictor's threads do not survive a fork; make one in each worker process")
        if self._closed:
            raise InputError("this Predictor is closed")

    def submit(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self.check()  # before the lock too, which a fork may have copied while it was held
        with self._lock:
            self.check()
            return self._executor.submit(task, *args, **kwargs)

    def map(self, task: Callable[[U], T], items: Iterable[U]) -> list[T]:
        futures = [self.submit(task, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            abort(futures)

    def close(self) -> bool:
        """Let the submitted tasks finish, and refuse others. Return whether this call was the one to close it."""
        if self._process != os.getpid():
            return False
        with self._lock:
            was_open, self._closed = not self._closed, True
        self._executor.shutdown()
        return was_open


def abort(futures: Iterable[Future[T]]) -> None:
    """Cancel the tasks that have not started, and wait for the others."""
    running = [future for future in futures if not future.cancel()]
    for future in running:
        future.exception()


class Turn:
    """One task's place in a queue. `with turn:` waits until the turn before it is over."""

    def __init__(self, before: "Turn | None" = None) -> None:
        self._over: threading.Event = threading.Event()
        self._before = before._over if before else None

    def __enter__(self) -> None:
        if self._before:
            self._before.wait()

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def finish(self) -> None:
        """End it if it was never taken. It still waits, or the next task could overtake the one before."""
        if not self._over.is_set():
            with self:
                pass
