"""Answers and refusals. Every refusal is JSON with the one key `error`."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from cafcn_deploy.errors import CafcnError, InputError

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


class Refusal(HTTPException):
    """A status, and what the client should know."""

    def response(self) -> Response:
        return json_response({"error": self.detail}, self.status_code, self.headers)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that any name can be written."""
    return Response(json.dumps(value) + "\n", status, headers, "application/json")


def file_route(path: str, name: str, package: str = "cafcn_deploy.serve") -> Route:
    """A route to a page, a script or a style sheet in a package."""

    def page(request: Request) -> Response:
        return Response((files(package) / name).read_bytes(), media_type=_MEDIA_TYPES[PurePosixPath(name).suffix])

    return Route(path, page)


def make_app(routes: Sequence[BaseRoute]) -> Starlette:
    handled = HTTPException, CafcnError, ClientDisconnect, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _on_error))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail, error.headers).response()
    if isinstance(error, InputError | ClientDisconnect):
        return Refusal(400, str(error)).response()
    return Refusal(500, str(error) if isinstance(error, CafcnError) else "the server failed; see its log").response()
