"""`cafcn-deploy serve`."""

import threading
from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.interrupts import stopping_on_signal
from cafcn_deploy.cli.terminal import needs_extra, say
from cafcn_deploy.process import use_one_opencv_thread
from cafcn_deploy.serve.limits import Limits

_LIMITS = Limits()
_GRACE_SECONDS = 75  # longer than an upload may take, and shorter than systemd waits


def command(
    host: Annotated[str, typer.Option(help="The address. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    token: options.Token = None,
    reference: options.Reference = None,
    objects: Annotated[
        Path | None,
        typer.Option(envvar="CAFCN_OBJECTS", help="Where named objects are kept. [default: the user's data folder]"),
    ] = None,
    max_upload_mb: Annotated[int, typer.Option(min=1, help="The largest request.")] = _LIMITS.upload_mb,
    max_photos: Annotated[int, typer.Option(min=1, help="The most photos in a request.")] = _LIMITS.photos,
    max_megapixels: Annotated[int, typer.Option(min=1, max=256, help="The largest photo.")] = _LIMITS.megapixels,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests under way.")] = _LIMITS.queue,
    max_objects: Annotated[int, typer.Option(min=0, help="The most objects that are kept.")] = _LIMITS.objects,
    refine: options.Refine = False,
    min_score: options.MinScore = 0.5,
    threshold: options.Threshold = 0.5,
    bank: options.Bank = None,
    threads: options.Threads = None,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Answer requests for masks over HTTP. Its /docs page describes them.

    Ctrl-C or SIGTERM stops it, once the requests that it has accepted are answered.
    """
    from platformdirs import user_data_path

    from cafcn_deploy.cli.run_jobs import describe_engine
    from cafcn_deploy.predictor import Predictor
    from cafcn_deploy.serve.objects import ObjectStore
    from cafcn_deploy.serve.server import Server

    with needs_extra("serve"):
        from cafcn_deploy.serve.api import Api

    limits = Limits(max_upload_mb, max_photos, max_megapixels, max_queue, max_objects)
    use_one_opencv_thread()
    with (
        Server(host, port, token, "--") as server,
        Predictor(
            model,
            backend=backend,
            precision=precision,
            threshold=threshold,
            min_score=min_score,
            refine=refine,
            bank=bank,
            threads=threads,
        ) as predictor,
    ):
        store = ObjectStore(predictor, objects or user_data_path("cafcn-deploy") / "objects", reference or [], limits)
        stopped = threading.Event()
        with (
            Api(predictor, store, limits) as api,
            stopping_on_signal(stopped.set),
            server.serving(api.app, api.public, _GRACE_SECONDS),
        ):
            if server.made_token:
                say(f"Token: {server.token} (send it as `Authorization: Bearer TOKEN`; CAFCN_TOKEN sets your own)")
            say(f"Serving {describe_engine(predictor)} at {server.url} (its manual is at {server.url}/docs)")
            while not stopped.wait(1):
                server.check()
    say("Stopped.")
