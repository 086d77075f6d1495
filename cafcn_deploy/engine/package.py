"""Writes a model and an engine for it into one folder. The cache's choice of engine does not change."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from cafcn_deploy.bundle import Bundle, check_replaceable
from cafcn_deploy.bundle.manifest import ENGINE_FOLDER, MANIFEST
from cafcn_deploy.engine.build import Builder, Trial, choose
from cafcn_deploy.engine.record import Engine, EngineOptions
from cafcn_deploy.files import replacing_folder


def package_engine(
    bundle: Bundle, options: EngineOptions, photos: Path | None, report: Callable[[Trial], None], out: Path
) -> Engine:
    """Try every variant, and keep the fastest. `out` may hold nothing, or this same model."""
    check_replaceable(out, [bundle.digest])
    with tempfile.TemporaryDirectory(prefix="cafcn-") as scratch:
        trials = []
        for trial in Builder(bundle, Path(scratch), photos).trials(options, thorough=True):
            trials.append(trial)
            report(trial)
        engine = choose(trials)
        check_replaceable(out, [bundle.digest])  # minutes may have passed
        with replacing_folder(out) as folder:
            for name in (MANIFEST, *bundle.manifest.files):
                shutil.copyfile(bundle.folder / name, folder / name)
            shutil.copytree(engine.folder, folder / ENGINE_FOLDER)
    return Engine(out / ENGINE_FOLDER, engine.record)
