"""The list of the files that runs have written into an output folder, with their checksums."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.folders import RECORDS
from cafcn_deploy.outputs.lines import LineFile, json_line, read_lines

LEDGER = f"{RECORDS}/.ledger"


class Entry(NamedTuple):
    group: str | None
    """None for a file of the whole run."""
    checksum: int | None
    """None for a file that was still growing."""
    previous: int | None = None
    """The checksum before that. A file is entered before it is written, so after a kill it may have either."""


class Ledger:
    """`entries` is what the file held at the last `load`, so that a long run's memory stays flat."""

    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / LEDGER
        self._file: LineFile | None = None
        self._linked: dict[Path, bool] = {}
        self.entries: dict[str, Entry] = {}

    def load(self) -> None:
        self.entries, self._linked = {}, {}
        for line in read_lines(self._path):
            match line:
                case [str(path), str() | None as group, int() | None as checksum] if _is_inside(path):
                    self._remember(path, group, checksum)

    def add(self, path: str, group: str | None, checksum: int | None) -> None:
        """Call it before the file is written, so that the ledger covers every file even after a kill."""
        assert self._file
        self._file.append(json_line([path, group, checksum]))
        if group is None or path in self.entries:
            self._remember(path, group, checksum)

    def rewrite(self, entries: Mapping[str, Entry]) -> None:
        self.close()
        self.entries = dict(entries)
        write_whole(self._path, ledger_lines(entries))
        self._file = LineFile(self._path)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def owns(self, path: str) -> bool:
        """Whether the file there is a run's, edited or not. A link may have come to lead to the user's own."""
        if path not in self.entries or not os.path.lexists(self._root / path):
            return False
        if (self._root / path).is_symlink():
            return self.is_unchanged(path)
        if (self._root / path).is_dir():
            return False
        return not self.is_linked((self._root / path).parent) or not self.is_edited(path)

    def is_unchanged(self, path: str) -> bool:
        entry = self.entries[path]
        return entry.checksum is not None and checksum_of(self._root / path) in (entry.checksum, entry.previous)

    def is_edited(self, path: str) -> bool:
        """A file that was still growing is neither this nor unchanged: there is no telling."""
        return self.entries[path].checksum is not None and not self.is_unchanged(path)

    def _remember(self, path: str, group: str | None, checksum: int | None) -> None:
        before = self.entries.get(path)
        self.entries[path] = Entry(group, checksum, before.checksum if before else None)

    def is_linked(self, folder: Path) -> bool:
        """Whether a subfolder is reached through a link."""
        if folder not in self._linked:
            self._linked[folder] = folder != self._root and (folder.is_symlink() or self.is_linked(folder.parent))
        return self._linked[folder]


def ledger_lines(entries: Mapping[str, Entry]) -> bytes:
    lines = []
    for path, entry in entries.items():
        if entry.previous is not None:
            lines.append(json_line([path, entry.group, entry.previous]))
        lines.append(json_line([path, entry.group, entry.checksum]))
    return b"".join(lines)


def checksum_of(path: Path) -> int:
    """Of a file's bytes, or of where a link points."""
    if path.is_symlink():
        return zlib.crc32(os.fsencode(path.readlink()))
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _is_inside(path: str) -> bool:
    return bool(path) and not Path(path).is_absolute() and ".." not in Path(path).parts
