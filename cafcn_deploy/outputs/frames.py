"""Writes a stream's results, pictures and videos into an output folder."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cafcn_deploy.choices import SAVE_FOLDERS
from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.frames import Frame
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.ledger import RESULTS, Lines, OutputFolder, json_line
from cafcn_deploy.outputs.photos import output_path, picture_files
from cafcn_deploy.outputs.video import OverlayVideo
from cafcn_deploy.results import FrameResult
from cafcn_deploy.types import Pixels

OLDER_RESULTS = "results.1.jsonl"
_SHEET_FRAMES = 64


@dataclass(frozen=True)
class Rendered:
    frame: Frame
    result: FrameResult
    line: bytes
    overlay: Pixels | None


class FrameWriter:
    """Entering it clears the last run. A live feed's results rotate at `rotate_bytes`."""

    def __init__(
        self, out: OutputFolder, feed: Feed, save: Collection[str], references: Sequence[Path], rotate_bytes: float
    ) -> None:
        self._out, self._feed, self._save = out, feed, frozenset(save)
        files = [capture.source.path for capture in feed.captures if capture.source.path]
        self._inputs = [*files, *references]
        self._rotate_bytes = rotate_bytes if feed.live else float("inf")
        self._sheet = _Sheet()

    def __enter__(self) -> "FrameWriter":
        claimed = [SAVE_FOLDERS[kind] for kind in self._save] + ([OLDER_RESULTS] if self._feed.live else [])
        self._out.begin(claimed, self._inputs)
        self._results = Lines(self._out.claim(RESULTS).open("ab", buffering=0))
        self._written = 0
        self._older: Path | None = None
        self._videos = {c.view: OverlayVideo(self._claim_video, c.live) for c in self._feed.captures}
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            stack.callback(self._results.file.close)
            for video in self._videos.values():
                stack.callback(video.close)
            if self._sheet.tiles:
                sheet = render.encode(render.contact_sheet(self._sheet.tiles), ".jpg")
                self._out.write(output_path("sheet", "sheet"), sheet)

    def render(self, frame: Frame, photo: LoadedPhoto, results: Sequence[FrameResult]) -> Rendered:
        """The part that needs no order, for the worker threads."""
        (result,) = results
        for relative, data in picture_files(result, frame.pixels, result.name, self._save - {"overlay"}):
            self._out.write(relative, data)
        overlay = render.overlay(frame.pixels, result.mask) if "overlay" in self._save else None
        return Rendered(frame, result, json_line(result.as_record()), overlay)

    def write(self, rendered: Rendered) -> None:
        self.append(rendered.line)
        if rendered.overlay is not None:
            stamp = rendered.frame.stamp
            aspect = self._feed.captures[stamp.view or 0].pixel_aspect
            self._videos[stamp.view].add(stamp.name, rendered.overlay, stamp.seconds or 0, aspect)
        if "sheet" in self._save:
            self._sheet.offer(rendered.frame, rendered.result)

    def _claim_video(self, name: str) -> Path:
        return self._out.claim(f"{SAVE_FOLDERS['overlay']}/{name}.mp4")

    def append(self, line: bytes) -> None:
        if self._written and self._written + len(line) > self._rotate_bytes:
            self._results.file.close()
            self._older = self._older or self._out.claim(OLDER_RESULTS)
            (path := self._out.root / RESULTS).replace(self._older)
            self._results, self._written = Lines(path.open("ab", buffering=0)), 0
        self._results.append(line)
        self._written += len(line)


class _Sheet:
    """Evenly spaced frames of a stream whose length is not known."""

    def __init__(self) -> None:
        self.tiles: list[Pixels] = []
        self._seen, self._spacing = dict[int | None, int](), 1
        self._counts: list[int] = []

    def offer(self, frame: Frame, result: FrameResult) -> None:
        count = self._seen[frame.stamp.view] = self._seen.get(frame.stamp.view, -1) + 1
        if count % self._spacing == 0:
            self.tiles.append(render.tile(shrink(frame.pixels, render.TILE), result.small_mask, result.size))
            self._counts.append(count)
        if len(self.tiles) > _SHEET_FRAMES:
            self._spacing *= 2
            kept = [index for index, count in enumerate(self._counts) if count % self._spacing == 0]
            self.tiles, self._counts = [self.tiles[i] for i in kept], [self._counts[i] for i in kept]
