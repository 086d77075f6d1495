"""`OUT/earlier/<time>/`, where results go instead of being deleted."""

import itertools
import logging
import os
import shutil
import time
from pathlib import Path

from cafcn_deploy.inputs.folders import RECORDS

log = logging.getLogger(__name__)

EARLIER = "earlier"


class Archive:
    """One such folder. It is made when the first file needs it, and leaving the block then logs one line."""

    def __init__(self, root: Path, what: str) -> None:
        self._root, self._what = root, what
        self.folder: Path | None = None

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        if self.folder:
            log.info("%s moved to %s.", self._what, self.folder)

    def place(self, relative: str) -> Path:
        """Where a file of the output folder goes."""
        self.folder = self.folder or self._make_folder()
        path = self.folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def move(self, relative: str) -> None:
        source, target = self._root / relative, self.place(relative)
        if source.is_symlink():  # a relative link would no longer lead anywhere
            target.symlink_to(os.path.realpath(source))
            source.unlink()
        else:
            shutil.move(source, target)

    def _make_folder(self) -> Path:
        (self._root / RECORDS / EARLIER).touch()
        (self._root / EARLIER).mkdir(exist_ok=True)
        stamp = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime())
        names = itertools.chain([stamp], (f"{stamp}-{number:03d}" for number in itertools.count(2)))
        folder = next(self._root / EARLIER / name for name in names if not (self._root / EARLIER / name).exists())
        folder.mkdir()
        return folder
