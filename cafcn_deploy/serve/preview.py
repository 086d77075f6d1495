"""A page that shows a stream as it runs. Nothing is drawn unless a browser asks for it."""

import ipaddress
import json
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.references import Reference, cut_out, read_reference
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.inputs.frames import Frame
from cafcn_deploy.jobs.figures import StreamFigures
from cafcn_deploy.outputs import render
from cafcn_deploy.results import FrameResult
from cafcn_deploy.types import Pixels

_LONGEST_SIDE, _THUMBNAIL = 960, 128
_PAGE = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # so that no other site can embed the camera's picture
    "X-Content-Type-Options": "nosniff",
}


class Preview:
    """Making one takes the port, so that a clash is found before anything else starts."""

    def __init__(self, host: str, port: int, objects: Mapping[str | None, Sequence[Reference]], most: int) -> None:
        shown = [own[index] for own in objects.values() for index in spread(len(own), most)]
        self._references = [(Path(str(reference.photo)).name, _thumbnail(reference)) for reference in shown]
        self._newest: dict[int, tuple[Frame, Sequence[FrameResult]]] = {}
        self._thread: threading.Thread | None = None
        try:
            self._server = _Server(host, port, self._answer)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(
                f"the preview cannot listen on {host}, port {port}: {reason}; see --preview-host and --preview-port"
            ) from error
        self.private = self._server.private
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_address[1]}/"

    def __enter__(self) -> "Preview":
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._server.shutdown()
        self._server.server_close()

    def serve(self, engine: str, figures: Callable[[], StreamFigures]) -> None:
        self._engine, self._figures = engine, figures
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.1,), name="cafcn-preview")
        self._thread.start()

    def show(self, frame: Frame, results: Sequence[FrameResult]) -> None:
        self._newest[frame.stamp.view or 0] = frame, results

    def _answer(self, path: str) -> tuple[bytes, str] | None:
        if path in _PAGE:
            name, kind = _PAGE[path]
            return (files("cafcn_deploy.serve") / "page" / name).read_bytes(), kind
        if path == "/state.json":
            state = {
                "engine": self._engine,
                "figures": asdict(self._figures()),
                "views": {view: _best(results).as_record() for view, (_, results) in self._newest.copy().items()},
                "references": [name for name, _ in self._references],
            }
            return json.dumps(state).encode(), "application/json"
        if picture := re.fullmatch(r"/(view|reference)/([0-9]{1,4})\.jpg", path):
            index = int(picture[2])
            if picture[1] == "view" and index in self._newest:
                return _overlay(*self._newest[index]), "image/jpeg"
            if picture[1] == "reference" and index < len(self._references):
                return self._references[index][1], "image/jpeg"
        return None


def _best(results: Sequence[FrameResult]) -> FrameResult:
    return max(results, key=lambda result: (result.present, result.score))


def _thumbnail(reference: Reference) -> bytes:
    """The reference as the model sees it, so that a `.mask.png` shows."""
    picture = cut_out(read_reference(reference, 2 * _THUMBNAIL), 2 * _THUMBNAIL)
    scale = _THUMBNAIL / picture.size[1]
    return render.encode(_resized(picture.pixels, picture.size, min(scale, _LONGEST_SIDE / picture.size[0])), ".jpg")


def _overlay(frame: Frame, results: Sequence[FrameResult]) -> bytes:
    size = results[0].size
    pixels = _resized(frame.pixels, size, min(1, _LONGEST_SIDE / max(size)))
    return render.encode(render.draw_results(pixels, results), ".jpg")


def _resized(pixels: Pixels, size: tuple[int, int], scale: float) -> Pixels:
    return np.asarray(cv2.resize(pixels, [max(1, round(length * scale)) for length in size]), np.uint8)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Server(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which looks its own name up and can hang on a device without DNS."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, answer: Callable[[str], tuple[bytes, str] | None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.answer, self.private = answer, _is_loopback(str(self.server_address[0]))


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 30, True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a tab was closed
            super().handle()

    def do_GET(self) -> None:
        # A site whose name has been pointed at 127.0.0.1 still sends that name.
        if self.server.private and not _is_loopback(self._host()):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as localhost")
        elif answer := self.server.answer(self.path.partition("?")[0]):
            body, kind = answer
            self.send_response(HTTPStatus.OK)
            for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not worth a line each."""

    def _host(self) -> str | None:
        try:
            return urlsplit("//" + self.headers.get("Host", "")).hostname
        except ValueError:
            return None
