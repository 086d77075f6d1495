"""The job for videos and cameras: `run --video` and `run --camera`."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.references import read_mark
from cafcn_deploy.inference.session import Notice, Session
from cafcn_deploy.inputs.capture import SourceEvent
from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.frames import Frame, Step
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.sources import camera_source, video_source
from cafcn_deploy.jobs.digests import digest, predictor_digest
from cafcn_deploy.jobs.figures import Meter
from cafcn_deploy.jobs.frames import FrameRun
from cafcn_deploy.jobs.groups import OnRecord
from cafcn_deploy.jobs.options import Output, Summary, require_positive
from cafcn_deploy.jobs.targets import Targets
from cafcn_deploy.outputs.lines import Record
from cafcn_deploy.predictor import Marks, Objects, Predictor
from cafcn_deploy.results import FrameResult
from cafcn_deploy.types import Size

log = logging.getLogger(__name__)

OnFrame = Callable[[Frame, Sequence[FrameResult]], None]
"""Called with each frame and its result for each object, in order. A source in which nothing is followed has none."""
_MOST_AHEAD = 16  # steps of a file, each of which holds its frames at full size


class _Done(NamedTuple):
    """A frame that has left the workers, or without one, lines about the sources."""

    records: Sequence[Record]
    frame: Frame | None = None
    results: Sequence[FrameResult] = ()
    outputs: Sequence[Any] = ()


class StreamJob:
    """Masks videos and cameras, which are named as `--video` and `--camera` name them. It can be run once.

    Without an `output`, nothing is written. `paced` plays files at their own speed. Cameras and URLs are given
    `wait` seconds to appear.
    """

    def __init__(
        self,
        videos: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        output: Output | None = None,
        references: Objects | None = None,
        *,
        follow: Marks | None = None,
        cameras: Sequence[str | int] | str | int = (),
        camera_size: Size | None = None,
        fps: float | None = None,
        smooth: bool = True,
        paced: bool = False,
        wait: float = 0,
    ) -> None:
        require_positive("--fps", fps)
        if not wait >= 0:
            raise InputError(f"--wait must be at least 0, not {wait:g}")
        videos = [videos] if isinstance(videos, str | os.PathLike) else videos
        cameras = [cameras] if isinstance(cameras, str | int) else cameras
        sources = [video_source(os.fspath(video), fps) for video in videos]
        sources += [camera_source(str(camera), camera_size, fps) for camera in cameras]
        if not sources:
            raise InputError("give at least one video or camera")
        self._output, self._smooth, self._count = output, smooth, len(sources)
        self.targets, self.feed = Targets(references, follow), Feed(sources, paced, wait)
        if self.targets.marks and len(sources) > 1:
            raise InputError("--follow marks the first frame of one source, but there are several")
        self._last_objects: dict[int | None, list[str | None]] = {}
        self.meter: Meter | None = None
        """The frame rate, the latency and the faults, once the sources are open."""

    def stop(self) -> None:
        """Make `run` return once the frames under way are written. Any thread may call it."""
        self.feed.stop.set()

    def run(
        self,
        predictor: Predictor,
        on_record: OnRecord | None = None,
        on_frame: OnFrame | None = None,
        on_start: Callable[[Meter], None] | None = None,
        on_session: Callable[[Session], None] | None = None,
    ) -> Summary:
        """Run until the files end or `stop` is called. Nothing is written until every source has given a frame.

        `on_session` is given the session before the sources open. Any thread may then `follow` and `unfollow` with it.
        """
        if self.meter:
            raise InputError("this StreamJob has run; make another")
        if not self.targets and self._count > predictor.capacity:
            raise InputError(f"{self._count} sources do not fit in a bank of {predictor.capacity}")
        session = predictor.session(self.targets.encode(predictor), smooth=self._smooth)
        for name, mark in self.targets.marks.items():
            session.follow(name, mark)
        if on_session:
            on_session(session)
        summary = Summary()
        with ExitStack() as stack:
            try:
                feed = stack.enter_context(self.feed)
            except InputError:
                if self.feed.stop.is_set():  # while it waited for a camera
                    return Summary(interrupted=True)
                raise
            for mark in self.targets.marks.values():  # one that does not fit must leave the last run's results alone
                read_mark(mark, LoadedPhoto(feed.captures[0].first.photo, predictor.bundle.manifest.input_size))
            files = stack.enter_context(self._open_output(predictor, self._output)) if self._output else None
            if not self.targets and self._count == 1:
                log.info(
                    "Without references, recent frames are the group: in a fixed scene, that finds what stands out."
                )
            if files:
                session.start_ids_at(files.record.next_id)

            def finish(frame: Frame, photo: LoadedPhoto, results: Sequence[FrameResult]) -> _Done:
                outputs = files.render(frame, photo, results) if files else ()
                return _Done([result.as_record() for result in results], frame, results, outputs)

            self.meter = meter = Meter(feed)
            if on_start:
                on_start(meter)
            # A live frame that waited for a thread would only grow old.
            ahead = predictor.threads if feed.live else min(4 * predictor.threads, _MOST_AHEAD)
            steps = self._steps(files.record.next_frame if files else 0)
            for done in stack.enter_context(closing(session.run(steps, finish, ahead))):
                records = [*self._removals(done.frame, done.results), *done.records] if done.frame else done.records
                if files and done.frame:
                    files.write(done.outputs, records)
                elif files:
                    files.append(records)
                if done.frame:
                    meter.add(done.frame.stamp, done.results)
                if done.frame and on_frame:
                    on_frame(done.frame, done.results)
                if on_record:
                    for record in records:
                        on_record(record)
            summary.interrupted = feed.stop.is_set() and not feed.live
            meter.stop()
        figures = meter.read()
        summary.done, summary.present = figures.frames, figures.present
        summary.failed = sum(capture.failure is not None for capture in feed.captures)
        return summary

    def _removals(self, frame: Frame, results: Sequence[FrameResult]) -> list[Record]:
        """A line for each object whose lines end here. Without it, a reader would be left at `present: true`."""
        before = self._last_objects.get(frame.stamp.view, ())
        now = self._last_objects[frame.stamp.view] = [result.object for result in results]
        return [{"object": name, "state": "removed"} | frame.stamp.as_record() for name in before if name not in now]

    def _open_output(self, predictor: Predictor, output: Output) -> FrameRun:
        settings = digest(predictor_digest(predictor), self.targets.digest, self._smooth)
        return FrameRun(output, self.feed, settings, self.targets.names, self.targets.files)

    def _steps(self, first: int) -> Iterator[Step | Notice[_Done]]:
        """The feed's steps, numbered from `first`, with its news in their place among them."""
        held: list[SourceEvent] = []
        for step in self.feed.steps():
            new = [event for event in self.feed.take_events() if event.state != "ended"]
            numbers = {frame.stamp.view: frame.stamp.number for frame in step}
            before = [event for event in held + new if numbers.get(event.view, -1) >= event.next_frame]
            yield from (Notice(_Done([event.as_record()])) for event in before)
            yield [replace(frame, stamp=replace(frame.stamp, number=frame.stamp.number + first)) for frame in step]
            yield from (Notice(_Done([event.as_record()])) for event in held if event not in before)
            held = [event for event in new if event not in before]  # a lost source's last frame may be in the next step
        for capture in self.feed.captures:
            if capture.failure:
                yield Notice(_Done([{"name": capture.source.label, "error": capture.failure}]))
