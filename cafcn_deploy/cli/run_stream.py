"""`run --video` and `run --camera`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from cafcn_deploy.cli.interrupts import INTERRUPTED, stopping_on_signal
from cafcn_deploy.cli.run_settings import RunSettings, StreamSettings
from cafcn_deploy.cli.status_line import status_line
from cafcn_deploy.cli.terminal import SOME_FAILED, say
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.folders import require_photos, spread
from cafcn_deploy.inputs.sources import camera_source, video_source
from cafcn_deploy.jobs.figures import Meter
from cafcn_deploy.outputs.frames import FrameWriter
from cafcn_deploy.outputs.ledger import OutputFolder, json_line
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.serve.preview import Preview

_MOST_AHEAD = 16  # steps of a file, each of which holds its frames at full size


def run_stream(stream: StreamSettings, settings: RunSettings) -> int:
    """Return the exit status. The last run's results are cleared only once every source has given a frame."""
    sources = [video_source(text, stream.fps) for text in stream.videos]
    sources += [camera_source(text, stream.camera_size, stream.fps) for text in stream.cameras]
    references = require_photos(settings.reference) if settings.reference else []
    with ExitStack() as stack:
        predictor = stack.enter_context(settings.open_predictor())
        engine = f"{predictor.bundle.manifest.name} on {predictor.engine.record.variant}"
        if not references and len(sources) > predictor.capacity:
            raise InputError(f"{len(sources)} sources do not fit in a bank of {predictor.capacity}")
        bank = predictor.encode_references(references) if references else None
        preview = stack.enter_context(_open_preview(*stream.preview, references, predictor)) if stream.preview else None
        feed = stack.enter_context(Feed(sources, paced=preview is not None))
        stack.enter_context(stopping_on_signal(feed.stop))
        out = stack.enter_context(OutputFolder(settings.out))
        writer = stack.enter_context(FrameWriter(out, feed, settings.save, references, stream.rotate_bytes))
        if not references and len(sources) == 1:
            say("Without --reference, recent frames are the group: in a fixed scene, that finds what stands out.")
        meter = Meter(feed)
        if preview:
            preview.serve(engine, meter.read)
            say(f"Preview: {preview.url}" + ("" if preview.private else " (whoever can reach it can watch)"))
        # A live frame that waited for a thread would only grow old.
        ahead = predictor.threads if feed.live else min(4 * predictor.threads, _MOST_AHEAD)
        done = predictor.session(bank).run(feed.steps(), writer.render, ahead)
        with closing(done), status_line(lambda: str(meter.read())):
            for rendered in done:
                writer.write(rendered)
                _echo(rendered.line, settings)
                meter.add(rendered.result)
                if preview:
                    preview.show(rendered.frame, rendered.result)
        figures, unfinished = meter.read(whole_run=True), feed.stop.is_set() and not feed.live
        failed = [capture for capture in feed.captures if capture.failure]
        for capture in failed:
            writer.append(line := json_line({"name": capture.source.label, "error": capture.failure}))
            _echo(line, settings)
            say(f"error: {capture.failure}")
    say(f"{figures}. With {engine}, the object is in {figures.present}. Results are in {settings.out}.")
    return INTERRUPTED if unfinished else SOME_FAILED if failed else 0


def _open_preview(host: str, port: int, references: Sequence[Path], predictor: Predictor) -> Preview:
    return Preview(host, port, [references[index] for index in spread(len(references), predictor.capacity)])


def _echo(line: bytes, settings: RunSettings) -> None:
    if settings.stdout:
        print(line.decode(), end="", file=sys.stdout, flush=True)
