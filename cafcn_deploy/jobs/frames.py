"""Writes a stream into an output folder. A live one carries on after the history that is there."""

import logging
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from cafcn_deploy.errors import OutputError
from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.folders import list_photos
from cafcn_deploy.inputs.frames import Frame, Stamp
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.jobs.digests import digest, files_digest
from cafcn_deploy.jobs.options import Output
from cafcn_deploy.outputs.folder import OutputFolder, RunRecord
from cafcn_deploy.outputs.lines import Record, json_line, raw_lines
from cafcn_deploy.outputs.results_file import RESULTS, ResultsFile, RotatingResults
from cafcn_deploy.outputs.sinks import Context, Item, sink_class
from cafcn_deploy.outputs.sinks.base import FRAMES
from cafcn_deploy.outputs.writer import Writer
from cafcn_deploy.results import FrameResult

log = logging.getLogger(__name__)

_PUBLISH_SECONDS = 60
_FRAME, _ID = re.compile(rb'"frame": ([0-9]+)'), re.compile(rb'"id": ([0-9]+)')
_NUMBERED_FILE = re.compile(r"/(?:sheet-)?([0-9]+)\.[a-z0-9]+\Z")


class FrameRun:
    """Entering it takes the output folder.

    `settings` is a digest of all that decides the results, `objects` are the results' names, and `inputs` are the
    files that are read besides the sources.
    """

    def __init__(
        self, output: Output, feed: Feed, settings: str, objects: Sequence[str], inputs: Sequence[Path]
    ) -> None:
        self._output, self._feed, self._objects, self._inputs = output, feed, objects, inputs
        self._settings = digest(settings, [(capture.source.label, capture.source.fps) for capture in feed.captures])
        self._folder = OutputFolder(output.root)
        self._first_classes, self._recording = list(objects) or ["object"], threading.Lock()

    def __enter__(self) -> "FrameRun":
        with ExitStack() as stack:
            stack.enter_context(self._folder)
            self._begin()
            self._results: ResultsFile | RotatingResults
            if self._feed.live:
                self._results = RotatingResults(self._folder, self._output.rotate_mb * 1e6, self._output.keep_rotated)
            else:
                self._results = ResultsFile(self._folder)
                self._results.open()
            stack.callback(self._results.close)
            stack.callback(self._writer.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if not isinstance(error, OutputError):
                self._writer.end_group("")
                self._writer.publish([""])

    def render(self, frame: Frame, photo: LoadedPhoto, results: Sequence[FrameResult]) -> list[Any]:
        """The part that needs no order, for the worker threads."""
        name, labels = frame.stamp.name, [result.object or self._first_classes[0] for result in results]
        if labels != self._first_classes:
            self._record_steering(labels)
        return self._writer.render(Item(photo, results, name, name, labels, stamp=frame.stamp))

    def write(self, outputs: Sequence[Any], records: Sequence[Record]) -> None:
        self._writer.write(outputs)
        self.append(records)
        if self._feed.live and self._writer.is_due():
            self._writer.publish([""], _PUBLISH_SECONDS)

    def append(self, records: Sequence[Record]) -> None:
        lines = b"".join(map(json_line, records))
        if isinstance(self._results, RotatingResults):
            if self._results.is_full(len(lines)):
                with self._recording:  # the numbers are about to leave the file that a restart reads
                    self._folder.record_run(self.record)
                self._results.rotate()
            self._count_past(lines)
        self._results.append(lines)

    def _record_steering(self, labels: Sequence[str]) -> None:
        """Objects were added or removed on the way, so no later run is a repeat of this one."""
        with self._recording:
            new = [label for label in labels if label not in self.record.classes]
            if new or self.record.inputs is not None:
                self.record.classes.extend(new)
                self.record.inputs = None
                self._folder.record_run(self.record)

    def _begin(self) -> None:
        folder, last = self._folder, self._folder.last_run()
        carried = last if self._feed.live and not self._output.overwrite else None
        carried = carried if carried and carried.settings == self._settings and carried.inputs is None else None
        save = set(self._output.kinds or ())
        save |= {kind for kind in (carried.save if carried else ()) if sink_class(kind).is_document}
        paths = [capture.source.path for capture in self._feed.captures]
        files = [path for path in paths if path]
        inputs = digest(sorted(save), [_source_digest(path) for path in files]) if all(paths) else None
        self.record = RunRecord(self._settings, inputs, sorted(save), classes=list(self._first_classes))
        if carried:
            self._carry_on(carried)
        aspects = {capture.view: capture.pixel_aspect for capture in self._feed.captures}
        first = self.record.next_frame
        context = Context(
            folder, self._objects, self.record.classes, folder.root / FRAMES, self._feed.live, first, aspects
        )
        self._writer = Writer(context, save, stream=True)

        folder.check_inputs([*files, *self._inputs], self._writer.subfolders)
        folder.check_free([RESULTS, *self._writer.plan("", [Stamp(view, first).name for view in aspects])])
        if not carried:
            repeats = (
                inputs is not None and last is not None and (last.settings, last.inputs) == (self._settings, inputs)
            )
            folder.clear(delete=self._output.overwrite or (repeats and folder.is_untouched()))
        elif first:
            log.info("Carrying on after the results in %s, from frame %d.", folder.root, first)
        folder.begin(self.record, self._writer.subfolders)

    def _carry_on(self, last: RunRecord) -> None:
        """Number the frames and the ids on from the history. After a kill, files can be ahead of the lines."""
        numbered = (_NUMBERED_FILE.search(path) for path in self._folder.ledger.entries)
        self.record.next_frame = max([last.next_frame, *(int(match[1]) + 1 for match in numbered if match)])
        self.record.next_id, self.record.classes = last.next_id, last.classes
        with suppress(OSError):
            for line in raw_lines(self._folder.root / RESULTS):
                self._count_past(line)

    def _count_past(self, lines: bytes) -> None:
        record = self.record
        record.next_frame = max([record.next_frame, *(int(number) + 1 for number in _FRAME.findall(lines))])
        record.next_id = max([record.next_id, *(int(id_) + 1 for id_ in _ID.findall(lines))])


def _source_digest(path: Path) -> str:
    return digest(str(path.resolve()), files_digest(list_photos(path) if path.is_dir() else [path]))
