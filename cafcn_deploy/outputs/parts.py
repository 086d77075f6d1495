"""A document of the whole run is put together from a part for each group, so memory is flat and a run can resume."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cafcn_deploy.inputs.folders import RECORDS
from cafcn_deploy.outputs.folder import OutputFolder
from cafcn_deploy.outputs.lines import LineFile, read_lines


class Parts:
    """One document's parts: files of JSON lines among the folder's records."""

    def __init__(self, folder: OutputFolder, kind: str) -> None:
        self._folder, self._kind = folder, kind
        self._group: str | None = None
        self._file: LineFile | None = None

    def path(self, group: str) -> Path:
        return self._folder.root / self._relative(group)

    def append(self, group: str, line: bytes) -> None:
        if self._file is None or group != self._group:
            self.close()
            self._group, self._file = group, LineFile(self._folder.claim(self._relative(group), group))
        self._file.append(line)

    def discard(self, group: str) -> None:
        self.close()
        self.path(group).unlink(missing_ok=True)

    def read(self, groups: Sequence[str]) -> Iterator[Any]:
        return (record for group in groups for record in read_lines(self.path(group)))

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _relative(self, group: str) -> str:
        return f"{RECORDS}/.parts/{self._kind}-{hashlib.sha256(os.fsencode(group)).hexdigest()[:24]}"
