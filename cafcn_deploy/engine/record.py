"""An engine on disk: the runtime's files, and a record of what was asked for and what was measured."""

import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

import cafcn_kernels
from cafcn_deploy import __version__
from cafcn_deploy.backends import runtime
from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.manifest import ENGINE_FOLDER, FileName
from cafcn_deploy.engine.check import Agreement
from cafcn_deploy.errors import BackendError

RECORD = "engine.json"


class EngineOptions(msgspec.Struct, frozen=True):
    """What the user asked for."""

    backend: str = "auto"
    precision: str = "auto"
    attention: str = "auto"

    def __str__(self) -> str:
        return ", ".join(f"--{key} {value}" for key, value in msgspec.structs.asdict(self).items() if value != "auto")

    def admits(self, variant: Variant) -> bool:
        wanted, offered = msgspec.structs.astuple(self), msgspec.structs.astuple(variant)
        return all(want in ("auto", offer) for want, offer in zip(wanted, offered, strict=True))


class GpuFailure(msgspec.Struct, frozen=True):
    """Why a CPU engine was chosen on a machine with a GPU."""

    reason: str
    setup: str
    """The GPU, driver and runtimes at the time. When they change, the GPU is tried again."""


class EngineRecord(msgspec.Struct, frozen=True):
    model: str
    variant: Variant
    fingerprint: str
    files: dict[FileName, int]
    """Each file's CRC-32."""
    agreement: Agreement | None = None
    """None if the engine could not run where it was built."""
    milliseconds: float | None = None
    gpu_failure: GpuFailure | None = None


@dataclass(frozen=True)
class Engine:
    folder: Path
    record: EngineRecord

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.record.files)

    @property
    def is_unchecked(self) -> bool:
        """Whether it has never run, since it was built where it could not."""
        return self.record.milliseconds is None

    def is_whole(self, bundle: Bundle) -> bool:
        """Whether it is undamaged, and made from this model."""
        try:
            return self.record.model == bundle.digest and checksums(self.folder) == self.record.files
        except OSError:
            return False

    def is_usable(self, bundle: Bundle) -> bool:
        """Whether it is whole, and has passed its check on this device with these versions."""
        try:
            current = self.record.agreement is not None and self.record.fingerprint == fingerprint(self.record.variant)
        except BackendError:
            return False
        return current and self.is_whole(bundle)

    def load(self, bundle: Bundle, threads: int) -> Backend:
        return runtime(self.record.variant.backend).load(self.folder, self.record.variant, bundle, threads)

    def saved(self) -> "Engine":
        """Itself, once its record is written into its folder."""
        (self.folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(self.record)))
        return self


def packaged_folder(bundle: Bundle, root: Path) -> Path:
    """Where the engine lies in a model's folder. The matcher's is inside the group's."""
    return root / ENGINE_FOLDER / ("matcher" if bundle.prefix else "")


def read_engine(folder: Path) -> Engine | None:
    try:
        return Engine(folder, msgspec.json.decode((folder / RECORD).read_bytes(), type=EngineRecord))
    except (OSError, msgspec.DecodeError):
        return None


def fingerprint(variant: Variant) -> str:
    """The code that builds and checks such an engine, its runtime's version, and the device."""
    module, package = runtime(variant.backend), Path(__file__).parents[1]
    folders = [package / "engine", package / "engine/probe", package / "graphs", Path(module.__file__).parent]
    if variant.attention == "plugin":
        folders.append(Path(cafcn_kernels.__file__).parent)
    return f"{__version__} {_source_checksum(*folders):08x} {module.fingerprint()}"


def checksums(folder: Path) -> dict[str, int]:
    files = [path for path in folder.iterdir() if path.name != RECORD and not path.is_dir()]
    return {path.name: zlib.crc32(path.read_bytes()) for path in files}


@cache
def _source_checksum(*folders: Path) -> int:
    """The version alone would not do: it stays the same across a `git pull`."""
    sources = [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in (".py", ".cu")]
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))
