"""Finds the engine for a request, building it if need be. A stale or damaged one is rebuilt."""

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
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from cafcn_deploy.backends import installed, obstacle
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.manifest import ENGINE_FOLDER
from cafcn_deploy.engine.job import CALIBRATED
from cafcn_deploy.engine.record import Engine, Request, read_engine
from cafcn_deploy.errors import BackendError, OutputError
from cafcn_deploy.files import cache_folder, write_whole

if TYPE_CHECKING:
    from cafcn_deploy.engine.build import Trial

log = logging.getLogger(__name__)


def obtain_engine(bundle: Bundle, request: Request) -> Engine:
    """The engine beside the bundle, or else the last explicit build, or else the last automatic one."""
    if reason := obstacle(request.backend):
        raise BackendError(f"{request.backend} cannot run here: {reason}")
    if engine := _usable(bundle, request, _home(bundle)):
        return engine
    with _locked(bundle) as home:
        if engine := _usable(bundle, request, home):  # another process may just have built it
            return engine
        stale = _chosen(bundle, request, _home(bundle))  # a read-only cache still says what the user chose
        action = "Checking the" if stale and stale.record.difference is None else "Building an"
        log.info("%s engine for %s on this machine; later runs reuse it.", action, bundle.manifest.name)
        if stale:
            try:
                engine = _build(bundle, Request(*msgspec.structs.astuple(stale.record.variant)), home, stale=stale)
                _point(home, _successor_name(stale), engine)
                return engine
            except BackendError as error:
                log.warning("The engine chosen earlier cannot be rebuilt: %s", error)
        engine = _build(bundle, request, home)
        _point(home, _successor_name(stale) if stale else _automatic_name(request), engine)
        return engine


def build_engine(bundle: Bundle, request: Request, photos: Path | None, report: Callable[["Trial"], None]) -> Engine:
    """Build anew, and make the result the one that `run` uses wherever its options admit it."""
    with _locked(bundle) as home:
        engine = _build(bundle, request, home, photos=photos, report=report)
        variant = engine.record.variant
        # One that cannot run here must not displace one that can.
        backends = [variant.backend] if engine.record.difference is None else ["auto", variant.backend]
        for backend, precision in itertools.product(backends, ("auto", variant.precision)):
            _point(home, _explicit_name(Request(backend, precision)), engine)
        return engine


def _usable(bundle: Bundle, request: Request, home: Path) -> Engine | None:
    chosen = _chosen(bundle, request, home)
    if chosen and chosen.is_usable(bundle):
        return chosen
    engine = _follow(home, _successor_name(chosen) if chosen else _automatic_name(request))
    return engine if engine and request.admits(engine.record.variant) and engine.is_usable(bundle) else None


def _chosen(bundle: Bundle, request: Request, home: Path) -> Engine | None:
    engines = read_engine(bundle.folder / ENGINE_FOLDER), _follow(home, _explicit_name(request))
    admitted = (engine for engine in engines if engine and request.admits(engine.record.variant))
    return next((engine for engine in admitted if not obstacle(engine.record.variant.backend)), None)


def _build(
    bundle: Bundle,
    request: Request,
    home: Path,
    photos: Path | None = None,
    stale: Engine | None = None,
    report: Callable[["Trial"], None] | None = None,
) -> Engine:
    from cafcn_deploy.engine.build import Calibration, build

    calibration = Calibration(photos, _kept_ranges(stale) if stale else None)
    unchecked = stale if stale and stale.record.difference is None and stale.is_whole(bundle) else None
    scratch = home / f"building-{os.urandom(4).hex()}"  # never a killed build's, whose child may still be ending
    try:
        scratch.mkdir()
        built = build(
            bundle, request, calibration, scratch, report or (lambda trial: None), unchecked, thorough=bool(report)
        )
        # A name of its own, so that a process that is loading the last engine is not disturbed.
        folder = Path(tempfile.mkdtemp(dir=home, prefix=f"{built.folder.parent.name}-"))
        folder.chmod(built.folder.stat().st_mode)
        return Engine(built.folder.replace(folder), built.record)
    except OSError as error:
        raise OutputError(f"{home}: {error.strerror}; set CAFCN_CACHE to another folder") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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


def _explicit_name(request: Request) -> str:
    return f"explicit-{request.backend}-{request.precision}"


def _automatic_name(request: Request) -> str:
    """Installing another back end changes the name, so that `auto` measures again."""
    backends = "+".join(installed()) if request.backend == "auto" else request.backend
    return f"automatic-{backends}-{request.precision}-{request.attention}"


def _successor_name(stale: Engine) -> str:
    return f"successor-{hashlib.sha256(msgspec.json.encode(stale.record)).hexdigest()[:16]}"


def _point(home: Path, name: str, engine: Engine) -> None:
    write_whole(home / f"{name}.choice", engine.folder.name.encode())


def _follow(home: Path, name: str) -> Engine | None:
    try:
        return read_engine(home / (home / f"{name}.choice").read_text())
    except (OSError, ValueError):
        return None
