"""`review.html`: one self-contained page of every picture with its overlay, the least trustworthy first."""

import base64
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import NamedTuple

from PIL import Image

from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.lines import json_line, parse_line, raw_lines
from cafcn_deploy.outputs.parts import Parts
from cafcn_deploy.outputs.sinks.base import Context, Item, Sink
from cafcn_deploy.results import Failure

_FILE = "review.html"
_SIDE, _QUALITY = 192, 60
_STATES = ("failed", "absent", "found")


class _Place(NamedTuple):
    """Where a picture's figure lies in its group's part. These sort in the order of the page."""

    state: int
    value: float
    offset: int


class Review(Sink[tuple[str, bytes]]):
    subfolder, is_document = None, True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts = Parts(self.folder, "review")

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        return [_FILE]

    def start_group(self, group: str) -> None:
        self._parts.discard(group)

    def render(self, item: Item) -> tuple[str, bytes]:
        picture = render.draw_results(render.thumbnail(item.photo.picture, _SIDE), item.results)
        Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG", quality=_QUALITY, optimize=True)
        source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        found = [result.quality for result in item.results if result.present]
        value = min(found) if found else max((result.score for result in item.results), default=0)
        note = render.describe(item.results) + (f" · quality {value:.2f}" if found else "")
        image = f'<img alt="" loading="lazy" src="{source}">'
        return item.group, _figure("found" if found else "absent", value, image, item.name, note)

    def write(self, rendered: tuple[str, bytes]) -> None:
        self._parts.append(*rendered)

    def write_failure(self, group: str, failure: Failure) -> None:
        self._parts.append(
            group, _figure("failed", 0, f"<p>{escape(str(failure.error))}</p>", failure.name, "not read")
        )

    def publish(self, groups: Sequence[str]) -> None:
        places = {group: sorted(self._places(group)) for group in groups}
        order = sorted((group for group in groups if places[group]), key=lambda group: places[group][0][:2])
        page = files("cafcn_deploy.outputs.sinks")
        script = (page / "review.js").read_text("utf-8")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        head, foot = (page / "review.html").read_text("utf-8").replace("{digest}", digest).split("{groups}")
        # A name that is not valid Unicode is shown with its escapes.
        with (
            self.folder.replacing(_FILE) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.write(head)
            for group in order:
                file.writelines(self._section(group, places[group]))
            file.write(foot.replace("{script}", script))

    def close(self) -> None:
        self._parts.close()

    def _places(self, group: str) -> Iterator[_Place]:
        offset = 0
        for line in raw_lines(self._parts.path(group)):
            if record := parse_line(line):
                yield _Place(record[0], record[1], offset)
            offset += len(line)

    def _section(self, group: str, places: Sequence[_Place]) -> Iterator[str]:
        found = sum(_STATES[place.state] == "found" for place in places)
        title = escape(group or ", ".join(self.context.classes))
        yield f"<section><h2><bdi>{title}</bdi> <small>found in {found} of {len(places)}</small></h2>\n"
        yield '<div class="grid">\n'
        with self._parts.path(group).open("rb") as part:
            for place in places:
                part.seek(place.offset)
                yield parse_line(part.readline())[2]
        yield "</div></section>\n"


def _figure(state: str, value: float, content: str, name: str, note: str) -> bytes:
    rank = _STATES.index(state)
    caption = f'<figcaption><bdi class="name">{escape(name)}</bdi><span class="note">{escape(note)}</span></figcaption>'
    figure = f'<figure class="{state}" data-rank="{rank + 0.999 * value:.5f}">{content}{caption}</figure>\n'
    return json_line([rank, value, figure])
