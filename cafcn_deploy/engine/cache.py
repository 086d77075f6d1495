"""Finds the engine that the options ask for, building it if need be. A stale or damaged one is rebuilt."""

import atexit
import hashlib
import itertools
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from cafcn_deploy.backends import RUNTIMES, installed, why_unavailable
from cafcn_deploy.backends.cuda.gpu import find_gpu, gpu_setup
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.engine.messages import CALIBRATED
from cafcn_deploy.engine.record import Engine, EngineOptions, packaged_folder, read_engine
from cafcn_deploy.errors import BackendError, OutputError
from cafcn_deploy.files import cache_folder, write_whole

if TYPE_CHECKING:
    from cafcn_deploy.engine.build import Trial

log = logging.getLogger(__name__)


def obtain_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    """The engine beside the bundle, or else the last explicit build, or else the first that passes its check."""
    if reason := why_unavailable(options.backend):
        raise BackendError(f"{options.backend} cannot run here: {reason}")
    engine = _usable(bundle, options, _home(bundle))
    if engine is None:
        with _locked(bundle) as home:
            engine = _usable(bundle, options, home) or _build_missing(bundle, options, home)  # we may have waited
    if engine.record.gpu_failure and options.backend == "auto":
        log.warning(
            "Running on the CPU, because the GPU failed: %s. `cafcn-deploy build-engine` tries it again.",
            engine.record.gpu_failure.reason,
        )
    return engine


def build_engine(
    bundle: Bundle, options: EngineOptions, photos: Path | None, report: Callable[["Trial"], None]
) -> Engine:
    """Try every variant, and make the fastest the one that `run` uses wherever its options admit it."""
    from cafcn_deploy.engine.build import Builder, choose

    with _locked(bundle) as home, _scratch(home) as scratch:
        trials: list[Trial] = []
        try:
            for trial in Builder(bundle, scratch, photos).trials(options, thorough=True):
                trials.append(trial)
                report(trial)
        except KeyboardInterrupt:
            # It serves `run` where nothing was chosen before, and displaces nothing that was.
            if any(trial.engine and not trial.failure and not trial.engine.is_unchecked for trial in trials):
                engine = _keep(choose(trials), home)
                for admitting in _admitting(engine):
                    _point(home, _automatic_name(admitting), engine)
                log.info("Stopped early. %s is kept.", engine.record.variant)
            raise
        engine = _keep(choose(trials), home)
        for admitting in _admitting(engine):
            _point(home, _explicit_name(admitting), engine)
        return engine


def _admitting(engine: Engine) -> list[EngineOptions]:
    """The options of `run` that the engine serves. One that cannot run here must not displace one that can."""
    variant = engine.record.variant
    backends = [variant.backend] if engine.is_unchecked else ["auto", variant.backend]
    return list(itertools.starmap(EngineOptions, itertools.product(backends, ("auto", variant.precision))))


def _usable(bundle: Bundle, options: EngineOptions, home: Path) -> Engine | None:
    chosen = _chosen(bundle, options, home)
    if chosen and chosen.is_usable(bundle):
        return chosen
    engine = _follow(home, _successor_name(chosen) if chosen else _automatic_name(options))
    return engine if engine and _suits(engine, options) and engine.is_usable(bundle) else None


def _chosen(bundle: Bundle, options: EngineOptions, home: Path) -> Engine | None:
    engines = read_engine(packaged_folder(bundle, bundle.folder)), _follow(home, _explicit_name(options))
    return next((engine for engine in engines if engine and _suits(engine, options)), None)


def _suits(engine: Engine, options: EngineOptions) -> bool:
    record = engine.record
    if record.gpu_failure and options.backend == "auto" and record.gpu_failure.setup != gpu_setup():
        return False
    return options.admits(record.variant) and not why_unavailable(record.variant.backend)


def _build_missing(bundle: Bundle, options: EngineOptions, home: Path) -> Engine:
    stale = _chosen(bundle, options, _home(bundle))  # a read-only cache still says what the user chose
    action = "Checking the" if stale and stale.is_unchecked else "Building an"
    log.info("%s engine for %s on this machine; later runs reuse it.", action, bundle.manifest.name)
    engine = _rebuild(bundle, stale, home) if stale else None
    engine = engine or _build_likeliest(bundle, options, home)
    _point(home, _successor_name(stale) if stale else _automatic_name(options), engine)
    return engine


def _rebuild(bundle: Bundle, stale: Engine, home: Path) -> Engine | None:
    from cafcn_deploy.engine.build import Builder, choose

    with _scratch(home) as scratch:
        builder = Builder(bundle, scratch, ranges=_kept_ranges(stale))
        trials = [builder.check(stale)] if stale.is_unchecked and stale.is_whole(bundle) else []
        try:
            if all(trial.failure for trial in trials):
                trials += builder.trials(EngineOptions(*msgspec.structs.astuple(stale.record.variant)), thorough=False)
            engine = choose(trials)
        except BackendError as error:
            log.warning("The engine chosen earlier cannot be rebuilt: %s", error)
            return None
        record = msgspec.structs.replace(engine.record, gpu_failure=stale.record.gpu_failure)
        return _keep(replace(engine, record=record).saved(), home)


def _build_likeliest(bundle: Bundle, options: EngineOptions, home: Path) -> Engine:
    from cafcn_deploy.engine.build import Builder, choose

    if options.backend == "auto" and not any(RUNTIMES[name].for_gpus for name in installed()) and find_gpu():
        log.warning("No back end for the GPU is installed, so the CPU is used; see `cafcn-deploy doctor`.")
    with _scratch(home) as scratch:
        trials: list[Trial] = []
        for trial in Builder(bundle, scratch).trials(options, thorough=False):
            trials.append(trial)
            if not trial.failure:
                break
        engine = _keep(choose(trials), home)
    for trial in trials[:-1]:
        log.warning("Not using %s: %s", trial.variant, trial.failure)
    return engine


@contextmanager
def _scratch(home: Path) -> Iterator[Path]:
    folder = home / f"building-{os.urandom(4).hex()}"  # never a killed build's, whose child may still be ending
    try:
        folder.mkdir()
        yield folder
    except OSError as error:
        raise OutputError(f"{home}: {error.strerror}; set CAFCN_CACHE to another folder") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _keep(built: Engine, home: Path) -> Engine:
    """Move it to a folder with a name of its own, so that a process that is loading the last engine is undisturbed."""
    folder = Path(tempfile.mkdtemp(dir=home, prefix=f"{built.folder.parent.name}-"))
    folder.rmdir()  # Windows does not rename onto a folder
    return Engine(built.folder.rename(folder), built.record)


def _kept_ranges(stale: Engine) -> bytes | None:
    if CALIBRATED not in stale.record.files:
        return None
    path = stale.folder / CALIBRATED
    if path.is_file() and zlib.crc32(ranges := path.read_bytes()) == stale.record.files[CALIBRATED]:
        return ranges
    log.warning("The engine's calibration is damaged, so the model's own is used; run build-engine to redo it.")
    return None


def _home(bundle: Bundle) -> Path:
    return cache_folder().absolute() / "engines" / bundle.digest


@contextmanager
def _locked(bundle: Bundle) -> Iterator[Path]:
    from filelock import FileLock

    home = _home(bundle)
    try:
        home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        log.warning("%s: %s, so the engine is not kept; set CAFCN_CACHE to keep it.", home, error.strerror)
        home = Path(tempfile.mkdtemp(prefix="cafcn-"))
        atexit.register(shutil.rmtree, home, ignore_errors=True)
    with FileLock(home / "lock"):
        named = {pointer.read_text(errors="replace") for pointer in home.glob("*.choice")}
        for folder in [path for path in home.iterdir() if path.is_dir() and path.name not in named]:
            shutil.rmtree(folder, ignore_errors=True)
        yield home


def _explicit_name(options: EngineOptions) -> str:
    return f"explicit-{options.backend}-{options.precision}"


def _automatic_name(options: EngineOptions) -> str:
    """Installing another back end changes the name, so that `auto` chooses again."""
    backends = "+".join(installed()) if options.backend == "auto" else options.backend
    return f"automatic-{backends}-{options.precision}-{options.attention}"


def _successor_name(stale: Engine) -> str:
    return f"successor-{hashlib.sha256(msgspec.json.encode(stale.record)).hexdigest()[:16]}"


def _point(home: Path, name: str, engine: Engine) -> None:
    write_whole(home / f"{name}.choice", engine.folder.name.encode())


def _follow(home: Path, name: str) -> Engine | None:
    try:
        return read_engine(home / (home / f"{name}.choice").read_text())
    except (OSError, ValueError):
        return None
