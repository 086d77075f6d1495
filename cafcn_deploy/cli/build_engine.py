"""`cafcn-deploy build-engine`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cafcn_deploy.choices import Attention
from cafcn_deploy.cli import options
from cafcn_deploy.cli.terminal import printable, say

if TYPE_CHECKING:
    from cafcn_deploy.backends.base import Variant
    from cafcn_deploy.bundle import Bundle
    from cafcn_deploy.engine.build import Trial


def command(
    calibration: Annotated[
        Path | None, typer.Option(help="Your own photos, in this folder and below, to set INT8's ranges.")
    ] = None,
    attention: Annotated[Attention, typer.Option(help="Our CUDA kernel, or the runtime's own operators.")] = "auto",
    out: Annotated[
        Path | None, typer.Option(help="Write the engine and its model here, for --model. Other runs do not use it.")
    ] = None,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Compile a model for this machine, check it against FP32, and make it the engine that `run` uses."""
    from cafcn_deploy.backends import why_unavailable
    from cafcn_deploy.bundle import open_bundle
    from cafcn_deploy.bundle.manifest import ENGINE_FOLDER
    from cafcn_deploy.engine.cache import build_engine
    from cafcn_deploy.engine.package import package_engines
    from cafcn_deploy.engine.record import EngineOptions

    bundle, wanted = open_bundle(model), EngineOptions(backend, precision, attention)
    if out is None and (bundle.folder / ENGINE_FOLDER).exists():
        out = bundle.folder  # its own engine would otherwise go on being used
    if out:
        engines = package_engines(bundle, wanted, calibration, _report, out)
    else:
        engines = [build_engine(part, wanted, calibration, partial(_report, part)) for part in bundle.parts]
    for part, engine in zip(bundle.parts, engines, strict=True):
        print(printable(f"Chose {_title(part, engine.record.variant)}: {out or engine.folder}"))
    if reason := why_unavailable(engines[0].record.variant.backend):
        say(f"`run` does not use this engine here, because {reason}.")


def _title(part: "Bundle", variant: "Variant") -> str:
    return f"{variant} for the matcher" if part.prefix else str(variant)


def _report(part: "Bundle", trial: "Trial") -> None:
    facts = []
    if engine := trial.engine:
        facts.append(f"{engine.size / 1e6:6.1f} MB")
        if engine.record.agreement is None:
            facts.append("unchecked: it cannot run here, and is checked at its first load")
        else:
            facts.append(str(engine.record.agreement))
            facts.append(f"latency {engine.record.milliseconds:7.2f} ms")
    if trial.failure:
        facts.append(f"FAILED: {trial.failure}")
    print(printable(f"{_title(part, trial.variant):<33} " + "   ".join(facts)), flush=True)
