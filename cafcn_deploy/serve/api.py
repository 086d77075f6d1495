"""The routes of `serve`. openapi.yaml describes them."""

import asyncio
from dataclasses import asdict
from importlib.resources import files

import swagger_ui
import yaml
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from cafcn_deploy import __version__
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.serve.batcher import Batcher, Lines
from cafcn_deploy.serve.guard import TRUSTED
from cafcn_deploy.serve.limits import Limits
from cafcn_deploy.serve.metrics import Metrics
from cafcn_deploy.serve.objects import ObjectStore
from cafcn_deploy.serve.responses import file_route, json_response, make_app
from cafcn_deploy.serve.uploads import Uploads


class Api:
    """`app` is the ASGI application, and `public` its paths that need no token."""

    def __init__(self, predictor: Predictor, store: ObjectStore, limits: Limits) -> None:
        self._predictor, self._store, self._limits = predictor, store, limits
        self._uploads = Uploads(limits)
        self._metrics = Metrics(lambda: self._uploads.under_way, lambda: len(store.all()))
        self._batcher = Batcher(predictor, limits.megapixels, self._metrics.batches.observe)
        public = [
            Route("/health", self._health),
            Route("/", RedirectResponse("docs")),
            Route("/openapi.json", self._openapi),
            file_route("/docs", "docs/index.html"),
            file_route("/docs/docs.js", "docs/docs.js"),
            file_route("/docs/swagger-ui.js", "static/swagger-ui-bundle.js", swagger_ui.__name__),
            file_route("/docs/swagger-ui.css", "static/swagger-ui.css", swagger_ui.__name__),
        ]
        private = [
            Route("/v1/predict", self._predict, methods=["POST"]),
            Route("/v1/objects", self._list_objects),
            Route("/v1/objects/{name}", self._object, methods=["GET", "PUT", "DELETE"]),
            Route("/metrics", self._metrics.metrics),
        ]
        self.public = {route.path for route in public}
        self.app = self._metrics.measured(make_app(private + public))

    def __enter__(self) -> "Api":
        return self

    def __exit__(self, *_: object) -> None:
        self._batcher.close()

    async def _predict(self, request: Request) -> Response:
        async with self._uploads.receive(request, files=("photos",), texts=("object",)) as form:
            names = dict.fromkeys(filter(None, form.texts["object"] + request.query_params.getlist("object")))
            objects = tuple(map(self._store.get, names)) or self._store.defaults
            by_photo = await asyncio.wrap_future(self._batcher.submit(form.files["photos"], objects))
        for lines in by_photo:
            self._metrics.photos.labels(_outcome(lines)).inc()
        return json_response({"results": [line for lines in by_photo for line in lines]})

    async def _list_objects(self, request: Request) -> Response:
        return json_response({"objects": [one.as_record() for one in self._store.all()]})

    async def _object(self, request: Request) -> Response:
        name = request.path_params["name"]
        if request.method == "PUT":
            async with self._uploads.receive(request, files=("photos", "masks"), texts=("boxes",)) as form:
                kept, is_new = await run_in_threadpool(self._store.put, name, form)
            return json_response(kept.as_record(), 201 if is_new else 200)
        if request.method == "DELETE":
            await run_in_threadpool(self._store.delete, name)
            return Response(status_code=204)
        return json_response(self._store.get(name).as_record())

    async def _health(self, request: Request) -> Response:
        details = {
            "version": __version__,
            "model": self._predictor.bundle.manifest.name,
            "engine": str(self._predictor.engine.record.variant),
            "limits": asdict(self._limits) | {"queue_mb": self._limits.queue_mb},
        }
        return json_response({"status": "ok"} | (details if request.scope[TRUSTED] else {}))

    def _openapi(self, request: Request) -> Response:
        document = yaml.safe_load((files("cafcn_deploy.serve") / "docs/openapi.yaml").read_bytes())
        document["info"]["version"] = __version__
        return json_response(document)


def _outcome(lines: Lines) -> str:
    if "error" in lines[0]:
        return "failed"
    return "present" if any(line["present"] for line in lines) else "absent"
