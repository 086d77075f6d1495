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
from cafcn_deploy.inputs.folders import list_photos, list_subfolders, walk_folders
from cafcn_deploy.inputs.photos import read_picture

log = logging.getLogger(__name__)

PATIENCE = 15
"""A folder that looks half-copied is given this many times as long to change."""
_TICK_MS = 250
_UNFINISHED = (".part", ".partial", ".filepart", ".crdownload", ".download", ".tmp")

_Contents = frozenset[tuple[str, int, int]]
Groups = dict[str, list[Path]]
"""Photos by their folder's path within the inbox."""


@dataclass
class _Pending:
    """A subfolder that has changed, and has not settled yet."""

    contents: _Contents
    since: float
    half_copied: bool = False
    reported: bool = False


def settled_groups(root: Path, settle: float, stop: threading.Event) -> Iterator[Groups]:
    """Yield a subfolder's groups once it has not changed for `settle` seconds, and again whenever it does.

    Between those, a few times a second, no groups are yielded. An inbox that goes away is waited for.
    """
    away = False
    while not stop.is_set():
        try:
            for groups in _while_there(root, settle, stop):
                if away:
                    log.info("%s: is back.", root)
                    away = False
                yield groups
        except (OSError, InputError):
            if not away:
                log.warning("%s: cannot be read; waiting until it is back.", root)
                away = True
            stop.wait(_TICK_MS / 1000)
            yield {}


def _while_there(root: Path, settle: float, stop: threading.Event) -> Iterator[Groups]:
    """It ends when another folder takes the inbox's place, since events would go on coming from the old one."""
    known: set[str] = set()
    pending: dict[str, _Pending] = {}
    first, listed = root.stat(), None
    for touched in _touched_names(root, stop):
        stat = root.stat()
        if not os.path.samestat(stat, first):
            return
        fresh = sorted(touched & known)
        # The root's time also tells of folders that a network share brings, which raise no event.
        if stat.st_mtime_ns != listed or touched:
            names = [folder.name for folder in list_subfolders(root)]
            fresh += [name for name in names if name not in known]
            known, listed = set(names), stat.st_mtime_ns
        pending |= {name: _Pending(frozenset(), time.monotonic()) for name in fresh if name not in pending}
        pending = {name: state for name, state in pending.items() if name in known}
        for name, state in list(pending.items()):
            if stop.is_set():
                return
            if groups := _groups_if_settled(root, name, state, settle):
                del pending[name]
                yield groups
        yield {}


def _touched_names(root: Path, stop: threading.Event) -> Iterator[set[str]]:
    """At every tick, the names in the root under which something has changed. It ends if the root is moved."""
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
                if (watchfiles.Change.deleted, str(top)) in changes:
                    return
                paths = [Path(path) for _, path in changes]
                yield {part for path in paths if path.is_relative_to(top) for part in path.relative_to(top).parts[:1]}
        except (RuntimeError, OSError):  # a name that is not UTF-8 ends the watch, as does a link that loops
            stop.wait(_TICK_MS / 1000)
            yield set()


def _groups_if_settled(root: Path, name: str, state: _Pending, settle: float) -> Groups:
    try:
        if root.resolve().is_relative_to((root / name).resolve()):  # a link back up
            return {}
        folders = list(walk_folders(root / name, (root.resolve(),)))
        contents = frozenset(fact for folder in folders for fact in _contents(folder))
        if contents != state.contents:
            state.contents, state.since, state.half_copied = contents, time.monotonic(), False
        if time.monotonic() - state.since < settle * (PATIENCE if state.half_copied else 1):
            return {}
        listed = {folder.relative_to(root).as_posix(): list_photos(folder) for folder in folders}
    except (OSError, InputError):  # it is being moved, or its permissions are not set yet
        if not state.reported and time.monotonic() - state.since > settle * PATIENCE:
            log.warning("%s: cannot be read; still waiting for it.", root / name)
            state.reported = True
        return {}
    groups = {group: photos for group, photos in listed.items() if photos}
    if not state.half_copied and (any(path.endswith(_UNFINISHED) for path, *_ in contents) or not _readable(groups)):
        state.half_copied = True
        return {}
    return groups


def _contents(folder: Path) -> list[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        stats = {entry.path: entry.stat(follow_symlinks=False) for entry in entries}
    return [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]


def _readable(groups: Groups) -> bool:
    try:
        for photos in groups.values():
            for photo in photos:
                read_picture(photo, side=32)
    except InputError:
        return False
    return True
