"""Writes a model and its engines into one folder. The cache's choice of engine does not change."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from cafcn_deploy.bundle import Bundle, check_replaceable
from cafcn_deploy.bundle.manifest import MANIFEST
from cafcn_deploy.engine.build import Builder, Trial, choose
from cafcn_deploy.engine.record import Engine, EngineOptions, packaged_folder
from cafcn_deploy.files import replacing_folder


def package_engines(
    bundle: Bundle, options: EngineOptions, photos: Path | None, report: Callable[[Bundle, Trial], None], out: Path
) -> list[Engine]:
    """Try every variant for each of the model's parts, and keep the fastest. `out` may hold nothing, or this model."""
    check_replaceable(out, [bundle.digest])
    with tempfile.TemporaryDirectory(prefix="cafcn-") as scratch:
        engines = []
        for part in bundle.parts:
            trials = []
            for trial in Builder(part, Path(tempfile.mkdtemp(dir=scratch)), photos).trials(options, thorough=True):
                trials.append(trial)
                report(part, trial)
            engines.append(choose(trials))
        check_replaceable(out, [bundle.digest])  # minutes may have passed
        with replacing_folder(out) as folder:
            for name in (MANIFEST, *bundle.manifest.files):
                shutil.copyfile(bundle.folder / name, folder / name)
            for part, engine in zip(bundle.parts, engines, strict=True):
                shutil.copytree(engine.folder, packaged_folder(part, folder))
    return [Engine(packaged_folder(part, out), one.record) for part, one in zip(bundle.parts, engines, strict=True)]
