"""What the runner needs from a runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.cells import Memory
from cafcn_deploy.bundle.manifest import Manifest, MatcherManifest
from cafcn_deploy.types import Array, Graph, Pixels

if TYPE_CHECKING:
    from onnx import ModelProto


class Variant(msgspec.Struct, frozen=True):
    """One way to build an engine, with nothing left to `auto`."""

    backend: str
    precision: str
    attention: Literal["native", "plugin"] = "native"

    def __str__(self) -> str:
        name = self.backend if self.precision == "auto" else f"{self.backend} {self.precision}"
        return f"{name} with the plugin" if self.attention == "plugin" else name


class Maps(NamedTuple):
    """The decoder's outputs on the host, as FP32 that the caller owns."""

    mask: Array
    presence: Array
    attention: Array


class Backend(Protocol):
    """A loaded engine. Any thread may call it. Features and banks are opaque, and stay on its device."""

    batch_size: int
    """The most pictures that one call takes."""

    def encode(self, pixels: Pixels) -> Any:
        """[B, side, side, 3] to features."""

    def summaries(self, features: Any) -> Array:
        """[B, ...] on the host."""

    def make_bank(self, inputs: dict[str, Array]) -> Any:
        """Takes what `pad_bank` gives."""

    def decode(self, features: Any, bank: Any, weights: Array) -> Maps: ...

    def close(self) -> None: ...


class Runtime(Protocol):
    """The module that builds and loads one back end's engines. Each function may raise `BackendError`."""

    __file__: str

    def uses_gpu(self) -> bool: ...

    def fingerprint(self) -> str:
        """The runtime's version and the device. An engine is rebuilt when this changes."""

    def variants(self) -> list[Variant]:
        """What it can build on this machine, the likeliest to be fast and right first."""

    def build(self, graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
        """Write an engine into the folder, from graphs already in their precision and attention."""

    def load(self, folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
        """`threads` is how many will call it at once."""


def pad_bank(summaries: Sequence[Array], manifest: Manifest) -> dict[str, Array]:
    """The bank graph's inputs. Unused slots repeat the first summary, so every value is finite."""
    if isinstance(manifest, MatcherManifest):
        # Every input is in use, so that a check or a calibration reaches every layer.
        last = summaries[-1]
        prior = last[:, -1].reshape(round(len(last) ** 0.5), -1)
        return Memory(summaries).bank_inputs(recent=last, prior=prior)
    slots = np.arange(manifest.bank_capacity)
    valid = slots < len(summaries)
    return {"summaries": np.stack(summaries)[slots * valid][None], "valid": valid[None].astype(np.float32)}


def reference_weights(count: int, own_slots: Sequence[int | None], manifest: Manifest) -> Array:
    """Each picture's references in a bank of `count`. A lone picture pairs with itself."""
    weights = np.zeros((len(own_slots), manifest.bank_capacity), np.float32)
    weights[:, :count] = 1
    if count > 1 and not manifest.includes_self:
        for row, slot in enumerate(own_slots):
            if slot is not None:
                weights[row, slot] = 0
    return weights
