"""Runs groups of photos into an output folder, and knows which are finished, so that a later run can carry on."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from natsort import natsorted

from cafcn_deploy.errors import InputError, OutputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inference.groups import Group, Prediction
from cafcn_deploy.inputs.folders import RECORDS, output_stems
from cafcn_deploy.jobs.digests import digest, files_digest, predictor_digest
from cafcn_deploy.jobs.options import Output, Summary
from cafcn_deploy.jobs.targets import Targets, name_after
from cafcn_deploy.outputs.archive import Archive
from cafcn_deploy.outputs.folder import OutputFolder, RunRecord
from cafcn_deploy.outputs.lines import LineFile, Record, json_line, read_lines
from cafcn_deploy.outputs.results_file import RESULTS, ResultsFile
from cafcn_deploy.outputs.sinks import Context, Item, sink_class
from cafcn_deploy.outputs.writer import Writer
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import Failure

log = logging.getLogger(__name__)

OnRecord = Callable[[Record], None]
"""Called with each line of the results, once it and its picture's files are written."""
_PROGRESS = f"{RECORDS}/.groups"


@dataclass(frozen=True)
class PhotoGroup:
    """One folder's photos."""

    name: str
    """Its subfolder in the outputs, or "" in a run of one group."""
    photos: Sequence[Path]

    @cached_property
    def stems(self) -> list[str]:
        return [self.qualified(stem) for stem in output_stems(self.photos)]

    @cached_property
    def digest(self) -> str:
        """Of the photos as they were when it was first asked for, which is before they are read."""
        return files_digest(self.photos)

    def qualified(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


@dataclass
class _Progress:
    """How far a group has come."""

    group: str
    digest: str
    lines: int | None = None
    """Its lines in the results once it is finished, and None until then."""
    saved: list[str] = field(default_factory=list)


class _Rendered(NamedTuple):
    records: list[Record]
    outputs: list[Any] | Failure


class GroupRun:
    """Entering it takes the output folder. With `carry_on`, what an earlier run with the same settings did is kept.

    `groups` are those known at the start. A `batch` has no others, so a clash in any is refused before any change.
    """

    def __init__(
        self,
        predictor: Predictor,
        targets: Targets,
        output: Output,
        root: Path,
        groups: Sequence[PhotoGroup],
        *,
        carry_on: bool,
        batch: bool,
    ) -> None:
        self._predictor, self._targets, self._output, self._root = predictor, targets, output, root
        self._groups, self._carry_on, self._batch = groups, carry_on, batch
        self._references = targets.encode(predictor)
        self._folder = OutputFolder(output.root)
        self._results = ResultsFile(self._folder)
        self._progress: dict[str, _Progress] = {}
        self.summary = Summary()

    def __enter__(self) -> "GroupRun":
        with ExitStack() as stack:
            stack.enter_context(self._folder)
            stack.callback(self._results.close)
            self._begin()
            self._progress_file = stack.enter_context(closing(LineFile(self._folder.root / _PROGRESS)))
            stack.callback(self._writer.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if not isinstance(error, OutputError):
                self._writer.publish(natsorted(self._progress))

    def is_finished(self, group: PhotoGroup) -> bool:
        progress = self._progress.get(group.name)
        if progress is None or progress.lines is None:
            return False
        return progress.digest == group.digest and set(self._record.save) <= set(progress.saved)

    def publish_if_due(self) -> None:
        if self._writer.is_due():
            self._writer.publish(natsorted(self._progress))

    def check(self, groups: Sequence[PhotoGroup]) -> None:
        """Refuse groups that would replace a file of the user's, or one of their own photos."""
        if any(group.name in self._progress for group in groups):
            self._folder.ledger.load()
        self._folder.check_inputs((photo for group in groups for photo in group.photos), self._writer.subfolders)
        self._folder.check_free(path for group in groups for path in self._writer.plan(group.name, group.stems))

    def run(self, groups: Sequence[PhotoGroup], on_record: OnRecord | None = None) -> None:
        """Run groups that have been checked."""
        self._start(groups)
        by_name = {group.name: group for group in groups}
        tasks = (Group(group.name, group.photos, self._references) for group in groups)
        done = self._predictor.map_groups(tasks, lambda task, *rest: self._render(by_name[task.name], *rest))
        with closing(done):
            for group in groups:
                self._write(group, (next(done) for _ in group.photos), on_record)

    def _begin(self) -> None:
        folder, last = self._folder, self._folder.last_run()
        lone = any(not group.name for group in self._groups)
        settings = digest(predictor_digest(self._predictor), self._targets.digest, lone)
        root = str(self._root.resolve())
        carried = last if self._carry_on and last and self._continues(last, settings, root) else None
        save = self._output.kinds
        if save is None:
            save = frozenset(carried.save if carried else ["mask"])
        save |= {kind for kind in (carried.save if carried else ()) if sink_class(kind).is_document}
        inputs = digest(root, sorted(save), [(group.name, group.digest) for group in self._groups])
        repeats = self._batch and last is not None and (last.settings, last.inputs) == (settings, inputs)
        repeatable = self._batch and (repeats or not carried)
        classes = carried.classes if carried else list(self._targets.names)
        self._record = RunRecord(settings, inputs if repeatable else None, sorted(save), root, classes)
        self._writer = Writer(Context(folder, self._targets.names, classes, self._root), save)

        folder.check_inputs([self._root.resolve(), *self._targets.files], self._writer.subfolders)
        folder.check_free([RESULTS])
        if self._batch:
            self.check(self._groups)
        if carried:
            self._progress = self._verified_progress()
        else:
            folder.clear(delete=self._output.overwrite or (repeats and folder.is_untouched()))
        write_whole(folder.root / _PROGRESS, b"".join(json_line(asdict(one)) for one in self._progress.values()))
        folder.begin(self._record, self._writer.subfolders)
        self._results.open()

    def _continues(self, last: RunRecord, settings: str, root: str) -> bool:
        """The folder of photos may have been moved, as long as it still holds every group."""
        if last.settings != settings:
            return False
        return last.root == root or self._read_progress().keys() <= {group.name for group in self._groups}

    def _read_progress(self) -> dict[str, _Progress]:
        return {keys["group"]: _Progress(**keys) for keys in read_lines(self._folder.root / _PROGRESS)}

    def _verified_progress(self) -> dict[str, _Progress]:
        """A group that has lost a file or a line is no longer finished. One with an edited file still is."""
        progress, incomplete = self._read_progress(), self._folder.incomplete_groups()
        lines = self._results.count_by_group()
        for name, one in progress.items():
            if name in incomplete or lines[name] != one.lines:
                one.lines = None
        return progress

    def _start(self, groups: Sequence[PhotoGroup]) -> None:
        """Make room. What was made from other photos is archived; what will be made again the same is replaced."""
        again = {group.name: group for group in groups if group.name in self._progress}
        changed = {name for name, group in again.items() if self._progress[name].digest != group.digest}
        if again:
            with Archive(self._folder.root, "Earlier results") as archive:
                self._results.remove_groups(again, () if self._output.overwrite else changed, archive)
                self._folder.remove_groups(changed, archive, self._output.overwrite)
        unchanged = again.keys() - changed
        for group in groups:
            saved = self._progress[group.name].saved if group.name in unchanged else []
            self._note(_Progress(group.name, group.digest, None, saved))
            self._writer.start_group(group.name)
        known = set(self._record.classes)
        new = [label for group in groups for label in self._labels(group) if label not in known]
        if new:
            self._record.classes += new
            self._folder.record_run(self._record)
        self._results.open()
        lone = [group for group in groups if len(group.photos) == 1]
        if lone and not self._targets:
            others = f" (and {len(lone) - 1} more like it)" if len(lone) > 1 else ""
            log.info("%s: a group of one%s gives plain saliency, whatever stands out.", lone[0].photos[0], others)

    def _labels(self, group: PhotoGroup) -> list[str]:
        return self._targets.names or [group.name or name_after(self._root)]

    def _render(self, group: PhotoGroup, index: int, outcome: Prediction | Failure) -> _Rendered:
        name = group.qualified(group.photos[index].name)
        if isinstance(outcome, Failure):
            failure = Failure(name, InputError(str(outcome.error)))  # without the traceback, which holds pixels
            return _Rendered([failure.as_record()], failure)
        position = index, len(group.photos)
        item = Item(outcome.photo, outcome.results, name, group.stems[index], self._labels(group), group.name, position)
        return _Rendered([result.as_record() | {"name": name} for result in outcome.results], self._writer.render(item))

    def _write(self, group: PhotoGroup, photos: Iterable[_Rendered], on_record: OnRecord | None) -> None:
        lines, failed_before = 0, self.summary.failed
        for records, outputs in photos:
            if isinstance(outputs, Failure):
                self._writer.write_failure(group.name, outputs)
                self.summary.failed += 1
            else:
                self._writer.write(outputs)
                self.summary.done += 1
                self.summary.present += any(record["present"] for record in records)
            self._results.append(b"".join(map(json_line, records)))
            lines += len(records)
            if on_record:
                for record in records:
                    on_record(record)
        self._writer.end_group(group.name)
        if self.summary.failed == failed_before:
            saved = sorted({*self._progress[group.name].saved, *self._record.save})
            self._note(_Progress(group.name, group.digest, lines, saved))

    def _note(self, progress: _Progress) -> None:
        self._progress[progress.group] = progress
        self._progress_file.append(json_line(asdict(progress)))
