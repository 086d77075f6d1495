"""Opens a bundle, and hands out its files only once their checksums hold."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cafcn_deploy.bundle.downloads import fetch
from cafcn_deploy.bundle.manifest import ENGINE_FOLDER, FORMAT, MANIFEST, MATCHER, RANGES, Manifest, MatcherManifest
from cafcn_deploy.errors import BundleError, OutputError

SHIPPED = ("edge", "large")
MODELS = Path(__file__).parents[1] / "models"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @property
    def digest(self) -> str:
        """Names the model's content, wherever the folder is."""
        return hashlib.sha256(msgspec.json.encode(self.manifest, order="sorted")).hexdigest()[:16]

    @property
    def prefix(self) -> str:
        """Goes before the names of the files that the matcher has its own of."""
        return MATCHER if isinstance(self.manifest, MatcherManifest) else ""

    @property
    def matcher(self) -> "Bundle | None":
        """The graphs that find a marked object, as a bundle of their own, if the model has them."""
        if self.prefix or f"{MATCHER}decoder.onnx" not in self.manifest.files:
            return None
        return Bundle(self.folder, matcher_manifest(self.manifest))

    @property
    def parts(self) -> "list[Bundle]":
        """Itself, and its matcher if it has one. Each needs an engine."""
        return [self, self.matcher] if self.matcher else [self]

    def verified(self, name: str) -> Path:
        if name in self.manifest.downloads:
            return fetch(self.manifest.downloads[name])
        self.read(name)
        return self.folder / name

    def read(self, name: str) -> bytes:
        if name == RANGES or name.endswith(".onnx"):
            name = self.prefix + name
        if name not in self.manifest.files:
            raise BundleError(f"{self.folder}: {name!r} is not a file of this bundle")
        path = self.folder / name
        if not path.is_file():
            raise BundleError(f"{path}: missing from the bundle")
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.manifest.files[name]:
            raise BundleError(f"{path}: damaged (its checksum is not the manifest's)")
        return data


def matcher_manifest(manifest: Manifest) -> MatcherManifest:
    changes = {"name": f"{manifest.name}'s matcher", "includes_self": True, "judges_presence": True}
    return msgspec.convert(msgspec.to_builtins(manifest) | changes, MatcherManifest)


def open_bundle(model: str | Path) -> Bundle:
    """`model` is a shipped model's name or a folder."""
    folder = MODELS / model if model in SHIPPED else Path(model)
    if not (folder / MANIFEST).is_file():
        raise BundleError(f"{model}: not a model; give {', '.join(SHIPPED)} or a folder that `export` wrote")
    try:
        keys = msgspec.json.decode((folder / MANIFEST).read_text("utf-8-sig"), type=dict[str, object])
        if isinstance(version := keys.get("format"), int) and version > FORMAT:
            raise BundleError(f"{folder}: bundle format {version} needs a newer cafcn-deploy")
        bundle = Bundle(folder, msgspec.convert(keys, Manifest))
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise BundleError(f"{folder / MANIFEST}: {error}") from error
    # A shipped model's files may be an installer's links, and are checked when an engine is built.
    for name in () if folder.parent == MODELS else bundle.manifest.files:
        if (folder / name).resolve().parent != folder.resolve():
            raise BundleError(f"{folder / name}: links to a file outside the bundle")
        bundle.read(name)
    return bundle


def check_replaceable(folder: Path, digests: Collection[str]) -> None:
    """A bundle may be written only where there is nothing, or nothing but one of these models and its engine."""
    held = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if not held:
        return
    there = open_bundle(folder) if MANIFEST in held else None
    if there is None or held - {MANIFEST, ENGINE_FOLDER, *there.manifest.files}:
        raise OutputError(f"{folder}: holds files that are not a bundle's; give --out a new folder")
    if there.digest not in digests:
        raise OutputError(f"{folder}: holds another model, which would be lost; give --out a new folder, or delete it")
