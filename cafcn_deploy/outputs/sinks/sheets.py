"""A contact sheet for each group: evenly spaced pictures, each above its overlay."""

from collections import Counter
from collections.abc import Iterable, Sequence

from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.sinks.base import Context, Item, Sink
from cafcn_deploy.types import Pixels

_MOST_TILES = 64


class Sheets(Sink[Item | Pixels | None]):
    subfolder = "sheets"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tiles: list[tuple[int, Pixels]] = []
        self._seen, self._spacing = Counter[int | None](), 1

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        return [self._path(group)]

    def render(self, item: Item) -> Item | Pixels | None:
        if item.position is None:  # whether a frame is wanted depends on those before it
            return item
        index, count = item.position
        return _tile(item) if index in spread(count, _MOST_TILES) else None

    def write(self, rendered: Item | Pixels | None) -> None:
        if isinstance(rendered, Item):
            self._offer(rendered)
        elif rendered is not None:
            self._tiles.append((0, rendered))

    def end_group(self, group: str) -> None:
        tiles, self._tiles = [tile for _, tile in self._tiles], []
        if tiles:
            self.folder.write(self._path(group), render.encode(render.contact_sheet(tiles), ".jpg"), group)

    def _offer(self, frame: Item) -> None:
        """A stream's length is not known, so the spacing doubles whenever the sheet is full."""
        view = frame.stamp.view if frame.stamp else None
        if self._seen[view] % self._spacing == 0:
            self._tiles.append((self._seen[view], _tile(frame)))
        self._seen[view] += 1
        if len(self._tiles) > _MOST_TILES:
            self._spacing *= 2
            self._tiles = [(count, tile) for count, tile in self._tiles if count % self._spacing == 0]

    def _path(self, group: str) -> str:
        first = self.context.first_frame
        return f"{self.subfolder}/{group or (f'sheet-{first:06d}' if first else 'sheet')}.jpg"


def _tile(item: Item) -> Pixels:
    return render.tile(item.photo.picture, item.results, item.name.removeprefix(f"{item.group}/"))
