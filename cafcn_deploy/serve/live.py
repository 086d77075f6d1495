"""The live view's routes: a page that shows a stream and steers it. Nothing is drawn unless a browser asks."""

import logging
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

import cv2
import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cafcn_deploy.errors import CafcnError, InputError
from cafcn_deploy.inference.references import Reference, cut_out, read_reference
from cafcn_deploy.inference.session import Session
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.jobs.stream import StreamJob
from cafcn_deploy.outputs import render
from cafcn_deploy.results import FrameResult
from cafcn_deploy.serve.responses import Refusal, file_route, json_response, make_app
from cafcn_deploy.serve.screens import Screens, Shown
from cafcn_deploy.serve.steering import Entry, Steering, result_of
from cafcn_deploy.types import Pixels

log = logging.getLogger(__name__)

T = TypeVar("T")
_LONGEST_SIDE, _THUMBNAIL = 960, 128
_PATIENCE = 0.1  # seconds for which a request waits for a new frame; a browser has only six connections
_STALLED_SECONDS, _STALLED_FRAMES = 2.0, 3
_LONGEST_BODY = 4096
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Picture(msgspec.Struct):
    picture: str
    """The `X-Picture` header that it came with."""


class _Drawn(_Picture):
    box: tuple[_Share, _Share, _Share, _Share]
    """x, y, width and height, as shares of the picture."""
    name: str | None = None


class _Name(msgspec.Struct):
    name: str


class LiveView:
    """`app` is the ASGI application, and `public` its paths that need no token. The job calls `attach` and `show`.

    At most `most` of an object's references are shown. Those that the user keeps go into `folder`.
    """

    def __init__(self, job: StreamJob, engine: str, most: int, folder: Path) -> None:
        self._job, self._engine = job, engine
        self._screens, self._steering = Screens(), Steering(job.targets, folder)
        self.show = self._screens.show
        shown = [own[index] for own in job.targets.objects.values() for index in spread(len(own), most)]
        self._references = [(Path(str(reference.photo)).name, _thumbnail(reference)) for reference in shown]
        public = [file_route("/page.css", "page/page.css"), file_route("/page.js", "page/page.js")]
        private = [
            file_route("/", "page/index.html"),
            Route("/state.json", self._state),
            Route("/view/{view:int}.jpg", self._picture),
            Route("/reference/{index:int}.jpg", self._reference),
            Route("/hold", self._hold, methods=["POST", "DELETE"]),
            Route("/follow", self._follow, methods=["POST"]),
            Route("/follow/{id:int}", self._followed, methods=["PATCH", "DELETE"]),
            Route("/follow/{id:int}/keep", self._keep, methods=["POST"]),
        ]
        self.public, self.app = {route.path for route in public}, make_app(private + public)

    def attach(self, session: Session) -> None:
        try:
            self._steering.attach(session)
        except CafcnError as error:
            log.warning("The live view can only watch: %s", error)

    async def _state(self, request: Request) -> Response:
        newest, meter = self._screens.newest(), self._job.meter
        sources = [self._source(view, newest.get(view)) for view in range(len(self._job.feed.sources))]
        current = {view: shown.results for view, shown in newest.items() if sources[view]["state"] == "live"}
        state = {
            "run": self._screens.run,
            "engine": self._engine,
            "figures": asdict(meter.read()) if meter else None,
            "sources": sources,
            "objects": [_describe(entry, current) for entry in self._steering.entries],
            "views": {view: _best(results).as_record() for view, results in current.items() if results},
            "references": [name for name, _ in self._references],
        }
        return json_response(state)

    def _source(self, view: int, shown: Shown | None) -> dict[str, Any]:
        """Its state is waiting, live, stalled, offline or ended."""
        feed = self._job.feed
        if shown is None:
            return {"label": feed.sources[view].label, "state": "waiting", "error": None}
        capture, age = feed.captures[view], time.monotonic() - shown.arrived
        state: str = capture.state
        if state == "online":
            state = "stalled" if age > max(_STALLED_SECONDS, _STALLED_FRAMES / capture.rate) else "live"
        return {"label": capture.source.label, "state": state, "error": capture.failure}

    def _picture(self, request: Request) -> Response:
        view = request.path_params["view"]
        if view not in self._screens.newest():
            raise Refusal(404, "that source has given no frame")
        shown = self._screens.send(view, request.query_params.get("after"), _PATIENCE)
        if shown is None:
            return Response(status_code=204)
        places = {entry.key: entry.id for entry in self._steering.entries}
        results = [result for result in shown.results if result.object in places or not places]
        pixels = shown.frame.pixels
        width, height = pixels.shape[1] * float(self._job.feed.captures[view].pixel_aspect), pixels.shape[0]
        pixels = _resized(pixels, (width, height), min(1, _LONGEST_SIDE / max(width, height)))
        if results:
            pixels = render.draw_results(pixels, results, places=[places.get(result.object, 0) for result in results])
        drawn = ",".join(str(places[result.object]) for result in results if places)
        headers = {"X-Picture": self._screens.key(shown.frame), "X-Objects": drawn}
        return Response(render.encode(pixels, ".jpg"), headers=headers, media_type="image/jpeg")

    async def _reference(self, request: Request) -> Response:
        if request.path_params["index"] >= len(self._references):
            raise Refusal(404, "there is no such reference")
        return Response(self._references[request.path_params["index"]][1], media_type="image/jpeg")

    async def _hold(self, request: Request) -> Response:
        key = (await _body(request, _Picture)).picture
        if request.method == "POST":
            self._screens.hold(key)
        else:
            self._screens.release(key)
        return Response(status_code=204)

    async def _follow(self, request: Request) -> Response:
        drawn = await _body(request, _Drawn)
        return json_response(_describe(await run_in_threadpool(self._start_following, drawn), {}), 201)

    def _start_following(self, drawn: _Drawn) -> Entry:
        hold = self._screens.hold(drawn.picture)
        self._screens.release(drawn.picture)
        size = hold.frame.pixels.shape[1::-1]
        x, y, width, height = (round(share * length) for share, length in zip(drawn.box, 2 * size, strict=True))
        entry = self._steering.follow(hold, (x, y, width, height), drawn.name)
        # The page's next picture then shows it, and none is drawn in vain.
        self._screens.wait_for_object(entry.view or 0, entry.name, 2 * _PATIENCE)
        return entry

    async def _followed(self, request: Request) -> Response:
        id_ = request.path_params["id"]
        if request.method == "DELETE":
            await run_in_threadpool(self._steering.remove, id_)
            return Response(status_code=204)
        name = (await _body(request, _Name)).name
        return json_response(_describe(await run_in_threadpool(self._steering.rename, id_, name), {}))

    def _keep(self, request: Request) -> Response:
        try:
            folder = self._steering.keep(request.path_params["id"], self._screens.newest())
        except OSError as error:
            raise Refusal(500, f"{error.filename}: {error.strerror}") from error
        option = f"--reference {shlex.quote(str(folder))}"
        log.info("Kept. Later runs find it with %s", option)
        return json_response({"folder": str(folder), "option": option})


async def _body(request: Request, kind: type[T]) -> T:
    if int(request.headers.get("content-length", _LONGEST_BODY + 1)) > _LONGEST_BODY:
        raise Refusal(413, f"send at most {_LONGEST_BODY} bytes of JSON, with their length")
    try:
        return msgspec.json.decode(await request.body(), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(str(error)) from error


def _describe(entry: Entry, current: dict[int, Sequence[FrameResult]]) -> dict[str, Any]:
    """`current` holds the results of the sources that are live. Without one, `present` is unknown."""
    results = [result for result in (result_of(entry, own) for own in current.values()) if result]
    best = _best(results) if results else None
    return {
        "id": entry.id,
        "name": entry.name,
        "view": entry.view,
        "colour": "#{:02x}{:02x}{:02x}".format(*render.colour_of(entry.id)),
        "present": best and best.present,
        "score": best and round(best.score, 4),
        "box": best and best.box,
    }


def _best(results: Sequence[FrameResult]) -> FrameResult:
    return max(results, key=lambda result: (result.present, result.score))


def _thumbnail(reference: Reference) -> bytes:
    """The marked object alone, so that a `.mask.png` shows."""
    picture = cut_out(read_reference(reference, 2 * _THUMBNAIL), 2 * _THUMBNAIL)
    scale = _THUMBNAIL / picture.size[1]
    return render.encode(_resized(picture.pixels, picture.size, min(scale, _LONGEST_SIDE / picture.size[0])), ".jpg")


def _resized(pixels: Pixels, size: tuple[float, float], scale: float) -> Pixels:
    return np.asarray(cv2.resize(pixels, [max(1, round(length * scale)) for length in size]), np.uint8)
