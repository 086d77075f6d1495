"""Files of JSON lines, which stay readable after a kill or a full disk."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from cafcn_deploy.errors import OutputError

Record: TypeAlias = dict[str, Any]
"""A line of `results.jsonl`."""


class LineFile:
    """A file that grows by whole lines: one that does not fit on the disk is taken back."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("a+b", buffering=0)
        if self.size:
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self.append(b"\n")

    @property
    def size(self) -> int:
        return self._file.tell()

    def append(self, lines: bytes) -> None:
        try:
            written = self._file.write(lines)
        except OSError as error:
            raise OutputError(f"{self.path}: {error.strerror}") from error
        if written < len(lines):
            self._file.truncate(self._file.tell() - written)
            raise OutputError(f"{self.path}: No space left on device")

    def close(self) -> None:
        self._file.close()


def json_line(record: object) -> bytes:
    """ASCII, so that it holds any file name, even one that is not valid Unicode."""
    return json.dumps(record).encode() + b"\n"


def parse_line(line: bytes) -> Any:
    """None for a line that is not JSON, such as one that a power cut has torn."""
    try:
        return json.loads(line)
    except ValueError:
        return None


def raw_lines(path: Path) -> Iterator[bytes]:
    """A file's lines, or none if there is no such file."""
    if path.is_file():
        with path.open("rb") as file:
            yield from file


def read_lines(path: Path) -> Iterator[Any]:
    return (record for record in map(parse_line, raw_lines(path)) if record is not None)
