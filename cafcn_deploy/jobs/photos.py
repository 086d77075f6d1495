"""The job for folders of photos: `run --group` and `run --groups`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import find_groups, list_photos, require_photos
from cafcn_deploy.jobs.groups import GroupRun, OnRecord, PhotoGroup
from cafcn_deploy.jobs.options import Output, Summary
from cafcn_deploy.jobs.targets import Targets
from cafcn_deploy.predictor import Objects, Predictor

log = logging.getLogger(__name__)


class PhotoJob:
    """Masks a folder of photos into an output folder. Making it lists the photos, so a wrong folder fails at once.

    With `subfolders`, each subfolder is a group. With `resume`, the groups that the last run finished are kept.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        output: Output | None = None,
        references: Objects | None = None,
        *,
        subfolders: bool = False,
        resume: bool = False,
    ) -> None:
        self._root, self._output, self._resume = Path(folder), output or Output(), resume
        self._unlisted: list[InputError] = []
        self._groups = self._list_groups() if subfolders else [PhotoGroup("", require_photos(self._root))]
        self._targets = Targets(references)

    def run(
        self, predictor: Predictor, on_record: OnRecord | None = None, on_start: Callable[[int], None] | None = None
    ) -> Summary:
        """`on_start` is told how many photos there are to do. An unreadable one gets a line with `error`."""
        for error in self._unlisted:
            log.error("error: %s", error)
        with GroupRun(
            predictor, self._targets, self._output, self._root, self._groups, carry_on=self._resume, batch=True
        ) as run:
            groups = [group for group in self._groups if not run.is_finished(group)]
            run.summary.kept, run.summary.failed = len(self._groups) - len(groups), len(self._unlisted)
            if run.summary.kept:
                log.info("%d of %d groups were already done.", run.summary.kept, len(self._groups))
            if on_start:
                on_start(sum(len(group.photos) for group in groups))
            run.run(groups, on_record)
        return run.summary

    def _list_groups(self) -> list[PhotoGroup]:
        root = self._root
        loose, found = list_photos(root), find_groups(root, self._unlisted.append)
        if not found:
            hint = "; for a folder that is one group, use --group" if loose else ""
            raise self._unlisted[0] if self._unlisted else InputError(f"{root}: no subfolder holds photos{hint}")
        if loose:
            log.warning("%s: %d photos outside the subfolders are in no group, and are left out.", root, len(loose))
        return [PhotoGroup(name, photos) for name, photos in found.items()]
