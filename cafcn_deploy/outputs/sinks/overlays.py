"""All the objects drawn over their picture: a JPEG for each photo, and a video for each source."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from cafcn_deploy.inputs.frames import Stamp
from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.sinks.base import Context, Item, Sink
from cafcn_deploy.types import Pixels

if TYPE_CHECKING:
    from cafcn_deploy.outputs.video import OverlayVideo


class Overlays(Sink[tuple[Stamp, Pixels] | None]):
    subfolder = "overlays"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._videos: dict[int | None, OverlayVideo] = {}
        self._to_seal: list[str] = []

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        suffix = ".mp4" if self.context.pixel_aspects else ".jpg"
        return (f"{self.subfolder}/{stem}{suffix}" for stem in stems)

    def render(self, item: Item) -> tuple[Stamp, Pixels] | None:
        layers = item.photo.layers
        # In a stream, an object keeps its colour when another is removed.
        places = [self.context.classes.index(label) for label in item.labels] if item.stamp else None
        overlay = render.draw_results(layers.visible, item.results, places=places)
        if item.stamp:
            return item.stamp, overlay
        self.folder.write(
            f"{self.subfolder}/{item.stem}.jpg", render.encode(overlay, ".jpg", layers.profile), item.group
        )
        return None

    def write(self, rendered: tuple[Stamp, Pixels] | None) -> None:
        if rendered is None:
            return
        stamp, overlay = rendered
        if stamp.view not in self._videos:
            from cafcn_deploy.outputs.video import OverlayVideo

            self._videos[stamp.view] = OverlayVideo(self._claim, self.context.live)
        self._videos[stamp.view].add(stamp.name, overlay, stamp.seconds or 0.0, self.context.pixel_aspects[stamp.view])

    def close(self) -> None:
        with ExitStack() as stack:
            for video in self._videos.values():
                stack.callback(video.close)
        for relative in self._to_seal:
            self.folder.seal(relative)

    def _claim(self, name: str) -> Path:
        relative = f"{self.subfolder}/{name}.mp4"
        if not self.context.live:  # a live run's videos could be hours long, and can never be made again anyway
            self._to_seal.append(relative)
        return self.folder.claim(relative)
