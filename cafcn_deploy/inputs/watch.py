"""Notices when a subfolder has been copied in whole."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import watchfiles

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import list_photos, list_subfolders
from cafcn_deploy.inputs.photos import read_picture

log = logging.getLogger(__name__)

PATIENCE = 15
"""A folder that looks half-copied is given this many times as long to change."""
_TICK_MS = 250
_UNFINISHED = (".part", ".partial", ".filepart", ".crdownload", ".download", ".tmp")

_Contents = frozenset[tuple[str, int, int]]


@dataclass
class _Pending:
    contents: _Contents
    since: float
    half_copied: bool = False
    reported: bool = False


def settled_folders(root: Path, settle: float, stop: threading.Event) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each subfolder and its photos once it has not changed for `settle` seconds, and again if it does."""
    known: set[str] = set()
    pending: dict[str, _Pending] = {}
    listed = None
    for touched in _touched_names(root, stop):
        fresh = sorted(touched & known)
        # The root's time also tells of folders that a network share brings, which raise no event.
        if (modified := root.stat().st_mtime_ns) != listed or touched:
            names = [folder.name for folder in list_subfolders(root)]
            fresh += [name for name in names if name not in known]
            known, listed = set(names), modified
        pending |= {name: _Pending(frozenset(), time.monotonic()) for name in fresh if name not in pending}
        for name, state in list(pending.items()):
            if stop.is_set():
                return
            if name not in known:
                del pending[name]
            elif photos := _photos_if_settled(root / name, state, settle):
                del pending[name]
                yield root / name, photos


def _touched_names(root: Path, stop: threading.Event) -> Iterator[set[str]]:
    """At every tick, the names in the root under which something has changed."""
    top = root.resolve()
    while not stop.is_set():
        try:
            for changes in watchfiles.watch(
                top,
                watch_filter=None,
                debounce=_TICK_MS,
                rust_timeout=_TICK_MS,
                yield_on_timeout=True,
                stop_event=stop,
                ignore_permission_denied=True,
            ):
                paths = [Path(path) for _, path in changes]
                yield {part for path in paths if path.is_relative_to(top) for part in path.relative_to(top).parts[:1]}
        except RuntimeError:  # a name that is not UTF-8 ends the watch
            stop.wait(_TICK_MS / 1000)
            yield set()


def _photos_if_settled(folder: Path, state: _Pending, settle: float) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            contents = frozenset(
                (e.name, (stat := e.stat(follow_symlinks=False)).st_size, stat.st_mtime_ns) for e in entries
            )
        if contents != state.contents:
            state.contents, state.since, state.half_copied = contents, time.monotonic(), False
        if time.monotonic() - state.since < settle * (PATIENCE if state.half_copied else 1):
            return []
        photos = list_photos(folder)
    except (OSError, InputError):  # it is being moved, or its permissions are not set yet
        if not state.reported and time.monotonic() - state.since > settle * PATIENCE:
            log.warning("%s: cannot be read; still waiting for it.", folder)
            state.reported = True
        return []
    if not state.half_copied and (any(name.endswith(_UNFINISHED) for name, *_ in contents) or not _readable(photos)):
        state.half_copied = True
        return []
    return photos


def _readable(photos: list[Path]) -> bool:
    try:
        for photo in photos:
            read_picture(photo, side=32)
    except InputError:
        return False
    return True
