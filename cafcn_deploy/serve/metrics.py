"""Prometheus metrics for `serve`."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    """One server's metrics. No label holds a client's text, so their number is bounded."""

    def __init__(self, queue: Callable[[], float], objects: Callable[[], float]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("cafcn_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._seconds = Histogram("cafcn_request_seconds", "Time to the answer.", ["route"], registry=registry)
        self.photos = Counter("cafcn_photos", "Photos: present, absent or failed.", ["outcome"], registry=registry)
        self.batches = Histogram(
            "cafcn_batch_requests", "Requests that ran together.", buckets=[1, 2, 4, 8, 16, 32], registry=registry
        )
        Gauge("cafcn_queue_requests", "Requests under way.", registry=registry).set_function(queue)
        Gauge("cafcn_objects", "Named objects.", registry=registry).set_function(objects)

    async def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), media_type=media_type)

    def measured(self, app: ASGIApp) -> ASGIApp:
        async def measuring(scope: Scope, receive: Receive, send: Send) -> None:
            began = time.perf_counter()

            async def counting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("endpoint"), "__name__", "other").lstrip("_")
                    self._requests.labels(route, message["status"]).inc()
                    self._seconds.labels(route).observe(time.perf_counter() - began)
                await send(message)

            await app(scope, receive, counting)

        return measuring
