"""An output folder that knows which files are its own, so that it replaces those and touches no others."""

import itertools
import json
import os
import shutil
import threading
import zlib
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import msgspec

from cafcn_deploy.errors import OutputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.folders import RECORDS

RESULTS = "results.jsonl"


class _Entry(msgspec.Struct, array_like=True):
    path: str
    """Relative to the folder."""
    group: str
    checksum: int | None
    """None for a file that grows, like the results."""


class OutputFolder:
    """Entering it takes its lock, and nothing changes until `begin`. Any thread may write."""

    def __init__(self, root: Path) -> None:
        self.root, self.records = root, root / RECORDS
        self._ledger_path, self._partial = self.records / ".ledger", self.records / ".partial"
        self._stack, self._lock = ExitStack(), threading.Lock()
        self._made: set[Path] = set()
        self._foreign: set[str] = set()

    def __enter__(self) -> "OutputFolder":
        from filelock import FileLock, Timeout

        try:
            self.records.mkdir(parents=True, exist_ok=True)
            self._stack.enter_context(FileLock(self.records / ".lock", timeout=0))
        except Timeout:
            raise OutputError(f"{self.root}: another run is writing here") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(
        self,
        subfolders: Collection[str],
        inputs: Iterable[Path],
        keep: Collection[str] = (),
        planned: Iterable[str] = (),
    ) -> None:
        """Remove the last run's files, but for those of the groups in `keep`, and claim the subfolders.

        A file that is not ours, where one of `planned` would go, is refused first, so that a refusal changes nothing.
        """
        entries = self._read_ledger()
        claimed = {path.name for path in self.records.glob("[!.]*")}
        for folder in {path.resolve() for path in inputs}:
            for name in claimed | set(subfolders):
                if folder.is_relative_to((self.root / name).resolve()):
                    raise OutputError(f"{folder}: is both an input and an output; give --out another folder")
        ours = {entry.path: entry for entry in entries if self._is_unchanged(entry)}
        found = (path for name in [RESULTS, *subfolders] for path in self._files_at(name))
        self._foreign = {path.casefold() for path in found if path not in ours}  # a disk may ignore case
        for path in itertools.chain([RESULTS], subfolders, planned) if self._foreign else ():
            self._check_free(path)
        kept = [entry for entry in ours.values() if entry.group in keep or (keep and entry.path == RESULTS)]
        self._remove(ours.keys() - {entry.path for entry in kept})
        for name in claimed - set(subfolders):
            if not (self.root / name).exists():
                (self.records / name).unlink()
        for name in subfolders:
            (self.records / name).touch()
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir()
        self._start_ledger(kept)

    def incomplete_groups(self) -> set[str]:
        """The groups with a file that has gone or changed since it was written."""
        return {entry.group for entry in self._read_ledger() if not self._is_unchanged(entry)}

    def remove_group(self, group: str) -> None:
        """Remove a group's files during a run. If one has been edited since, nothing is removed."""
        ledger = self._read_ledger()
        entries = [entry for entry in ledger if entry.group == group and os.path.lexists(self.root / entry.path)]
        for entry in entries:
            if not self._is_unchanged(entry):
                raise OutputError(f"{self.root / entry.path}: has been edited, so its group is not run again")
        self._remove([entry.path for entry in entries])
        self._made.clear()
        self._ledger.close()
        self._start_ledger([entry for entry in ledger if entry.group != group])

    def write(self, relative: str, data: bytes, group: str = "") -> None:
        path = self._enter(_Entry(relative, group, zlib.crc32(data)))
        write_whole(path, data, self._partial)

    def claim(self, relative: str) -> Path:
        """The path for a file that the caller writes bit by bit."""
        return self._enter(_Entry(relative, "", None))

    def open_lines(self, relative: str = RESULTS) -> "Lines":
        return Lines(self._stack.enter_context(self.claim(relative).open("ab", buffering=0)))

    def _check_free(self, relative: str) -> None:
        if relative.casefold() in self._foreign:
            raise OutputError(f"{self.root / relative}: is not from an earlier run; move it, or choose another --out")

    def _start_ledger(self, entries: Iterable[_Entry]) -> None:
        write_whole(self._ledger_path, b"".join(map(_line, entries)))
        self._ledger: BinaryIO = self._stack.enter_context(self._ledger_path.open("ab", buffering=0))

    def _enter(self, entry: _Entry) -> Path:
        """The ledger is written first, so that it covers every file even after a kill."""
        self._check_free(entry.path)
        path = self.root / entry.path
        with self._lock:
            if path.parent not in self._made:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._made.add(path.parent)
        Lines(self._ledger).append(_line(entry))
        return path

    def _read_ledger(self) -> list[_Entry]:
        entries = [msgspec.convert(keys, _Entry) for keys in read_lines(self._ledger_path)]
        return [entry for entry in entries if not Path(entry.path).is_absolute() and ".." not in Path(entry.path).parts]

    def _is_unchanged(self, entry: _Entry) -> bool:
        path = self.root / entry.path
        return path.is_file() and (entry.checksum is None or zlib.crc32(path.read_bytes()) == entry.checksum)

    def _files_at(self, name: str) -> list[str]:
        if not (self.root / name).is_dir():
            return [name] if os.path.lexists(self.root / name) else []
        found = [
            (Path(parent).relative_to(self.root).as_posix(), files) for parent, _, files in os.walk(self.root / name)
        ]
        return [f"{parent}/{file}" for parent, files in found for file in files if not file.startswith(".")]

    def _remove(self, paths: Collection[str]) -> None:
        for path in paths:
            (self.root / path).unlink()
        folders = {parent for path in paths for parent in Path(path).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            if not (self.root / folder).is_symlink() and not any((self.root / folder).iterdir()):
                (self.root / folder).rmdir()


class Lines:
    """A file of whole lines: one that does not fit on the disk is taken back."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def append(self, lines: bytes) -> None:
        try:
            written = self.file.write(lines)
        except OSError as error:
            raise OutputError(f"{self.file.name}: {error.strerror}") from error
        if written < len(lines):
            self.file.truncate(self.file.tell() - written)
            raise OutputError(f"{self.file.name}: No space left on device")


def json_line(record: object) -> bytes:
    """ASCII, so that it holds any file name, even one that is not valid Unicode."""
    return json.dumps(record).encode() + b"\n"


def read_lines(path: Path) -> list[object]:
    """A JSON-lines file's records, without a last line that a kill cut short."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise OutputError(f"{path}: damaged; give --out another folder") from error


def _line(entry: _Entry) -> bytes:
    return json_line(msgspec.structs.astuple(entry))
