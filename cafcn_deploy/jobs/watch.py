"""The job for a folder into which groups of photos keep coming: `run --watch`."""

import logging
import os
import threading
from pathlib import Path

from cafcn_deploy.errors import OutputError
from cafcn_deploy.inputs.folders import find_groups, list_subfolders
from cafcn_deploy.inputs.watch import settled_groups
from cafcn_deploy.jobs.groups import GroupRun, OnRecord, PhotoGroup
from cafcn_deploy.jobs.options import Output, Summary, require_positive
from cafcn_deploy.jobs.targets import Targets
from cafcn_deploy.predictor import Objects, Predictor

log = logging.getLogger(__name__)


class WatchJob:
    """Runs each subfolder of an inbox as a group, once it has not changed for `settle` seconds.

    It carries on after what an earlier watch with the same settings wrote. `output.overwrite` starts afresh
    instead, unless `resume` is also given.
    """

    def __init__(
        self,
        inbox: str | os.PathLike[str],
        output: Output | None = None,
        references: Objects | None = None,
        *,
        settle: float = 2,
        resume: bool = False,
    ) -> None:
        require_positive("--settle", settle)
        self._root, self._output, self._settle = Path(inbox), output or Output(), settle
        self._carry_on = resume or not self._output.overwrite
        list_subfolders(self._root)  # a wrong path fails at once
        self._targets = Targets(references)
        self._stop = threading.Event()

    def stop(self) -> None:
        """Make `run` return once the group under way is done. Any thread may call it."""
        self._stop.set()

    def run(self, predictor: Predictor, on_record: OnRecord | None = None) -> Summary:
        """Run until `stop` is called. A group that fails is logged, and the others go on."""
        # An unreadable folder is left for the watch to try again.
        existing = [PhotoGroup(*found) for found in find_groups(self._root, lambda _: None).items()]
        with GroupRun(
            predictor, self._targets, self._output, self._root, existing, carry_on=self._carry_on, batch=False
        ) as run:
            run.summary.kept = sum(map(run.is_finished, existing))
            if run.summary.kept:
                log.info("%d groups were already done.", run.summary.kept)
            log.info("Watching %s: each subfolder is a group.", self._root)
            tried: dict[str, str] = {}
            for settled in settled_groups(self._root, self._settle, self._stop):
                for group in (PhotoGroup(*found) for found in settled.items()):
                    if not run.is_finished(group) and tried.get(group.name) != group.digest:
                        tried[group.name] = group.digest
                        _run_group(run, group, on_record)
                run.publish_if_due()
        return run.summary


def _run_group(run: GroupRun, group: PhotoGroup, on_record: OnRecord | None) -> None:
    try:
        run.check([group])
    except OutputError as error:
        log.error("error: %s", error)
        run.summary.failed += len(group.photos)
        return
    done, present = run.summary.done, run.summary.present
    run.run([group], on_record)
    log.info(
        "%s: %d photos, and the object is in %d.", group.name, run.summary.done - done, run.summary.present - present
    )
