"""An engine on disk: the runtime's files, and a record of what was asked for and what was measured."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cafcn_deploy import __version__
from cafcn_deploy.backends import runtime
from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.manifest import FileName
from cafcn_deploy.errors import BackendError

RECORD = "engine.json"


class Request(msgspec.Struct, frozen=True):
    backend: str = "auto"
    precision: str = "auto"
    attention: str = "auto"

    def admits(self, variant: Variant) -> bool:
        wanted, offered = msgspec.structs.astuple(self), msgspec.structs.astuple(variant)
        return all(want in ("auto", offer) for want, offer in zip(wanted, offered, strict=True))


class Record(msgspec.Struct, frozen=True):
    model: str
    variant: Variant
    fingerprint: str
    files: dict[FileName, int]
    """Each file's CRC-32."""
    difference: float | None
    """The mean absolute difference from FP32 masks, or None if the engine could not run where it was built."""
    milliseconds: float | None


@dataclass(frozen=True)
class Engine:
    folder: Path
    record: Record

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.record.files)

    def is_whole(self, bundle: Bundle) -> bool:
        """Whether it is undamaged, and made from this model."""
        try:
            return self.record.model == bundle.digest and checksums(self.folder) == self.record.files
        except OSError:
            return False

    def is_usable(self, bundle: Bundle) -> bool:
        """Whether it is whole, and has passed its check on this device with these versions."""
        try:
            current = self.record.difference is not None and self.record.fingerprint == fingerprint(self.record.variant)
        except BackendError:
            return False
        return current and self.is_whole(bundle)

    def load(self, bundle: Bundle, threads: int) -> Backend:
        return runtime(self.record.variant.backend).load(self.folder, self.record.variant, bundle, threads)


def read_engine(folder: Path) -> Engine | None:
    try:
        return Engine(folder, msgspec.json.decode((folder / RECORD).read_bytes(), type=Record))
    except (OSError, msgspec.DecodeError):
        return None


def fingerprint(variant: Variant) -> str:
    return f"{__version__} {runtime(variant.backend).fingerprint()}"


def checksums(folder: Path) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in folder.iterdir() if path.name != RECORD}
