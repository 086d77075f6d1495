"""Writes the groups of a watched folder, where a group may come a second time."""

from pathlib import PurePosixPath
from typing import Any

from cafcn_deploy.files import write_whole
from cafcn_deploy.outputs.ledger import RESULTS, json_line, read_lines
from cafcn_deploy.outputs.photos import PhotoWriter


class WatchWriter(PhotoWriter):
    def forget(self, group: str) -> None:
        """Remove a group's files and lines, so that none is stale or double once it has run again."""
        self.out.remove_group(group)
        path = self.out.root / RESULTS
        records: list[Any] = read_lines(path)
        write_whole(path, b"".join(json_line(r) for r in records if PurePosixPath(r["name"]).parent.name != group))
        self._results.file.close()
        self._results = self.out.open_lines()
