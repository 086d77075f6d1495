"""The manifest: everything that the runner knows about a model. docs/bundle.md gives the format."""

from typing import Annotated

import msgspec

FORMAT = 2
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
RANGES = "ranges.json"
RECIPE = "recipe.json"
MATCHER = "matcher-"
"""Goes before the names of the matcher's graphs and ranges."""
ENGINE_FOLDER = "engine"
"""Where `build-engine --out` puts the engine, beside a copy of its bundle."""

Positive = Annotated[int, msgspec.Meta(gt=0, le=4096)]
FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Download(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A weights file that the graphs read but the bundle does not hold."""

    repository: str
    file: FileName
    sha256: Sha256


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT
    name: str
    input_size: Positive
    bank_capacity: Positive
    includes_self: bool
    """Whether a picture counts among its own references."""
    judges_presence: bool
    """Whether the decoder's `presence` is a calibrated log likelihood ratio. If not, it is to be ignored."""
    licence: str
    files: dict[FileName, Sha256]
    downloads: dict[FileName, Download] = {}


class MatcherManifest(Manifest, frozen=True):
    """The manifest as it applies to a bundle's matcher. It is derived, and never stored."""
