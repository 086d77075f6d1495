"""The options of `run`, once they have been checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cafcn_deploy.choices import SAVE_FOLDERS, BackendName, Precision
from cafcn_deploy.errors import InputError

if TYPE_CHECKING:
    from cafcn_deploy.predictor import Predictor


@dataclass(frozen=True)
class RunSettings:
    model: str
    backend: BackendName
    precision: Precision
    threshold: float
    refine: bool
    bank: int | None
    reference: Path | None
    out: Path
    save: frozenset[str]
    stdout: bool

    def open_predictor(self) -> "Predictor":
        import cv2

        from cafcn_deploy.predictor import Predictor

        cv2.setNumThreads(1)  # the predictor's threads already fill the cores
        return Predictor(
            self.model,
            backend=self.backend,
            precision=self.precision,
            threshold=self.threshold,
            refine=self.refine,
            bank=self.bank,
        )


@dataclass(frozen=True)
class StreamSettings:
    videos: Sequence[str]
    cameras: Sequence[str]
    camera_size: tuple[int, int] | None
    fps: float | None
    preview: tuple[str, int] | None
    """The host and port to listen on."""
    rotate_bytes: float


def parse_size(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"([1-9][0-9]{0,4})[xX×]([1-9][0-9]{0,4})", text)):
        raise InputError(f"--camera-size takes WIDTHxHEIGHT, such as 1280x720, not {text}")
    return int(size[1]), int(size[2])


def parse_save(text: str) -> frozenset[str]:
    kinds = frozenset(part.strip().lower() for part in text.split(",")) - {"", "none"}
    if unknown := kinds - SAVE_FOLDERS.keys():
        raise InputError(f"--save takes {', '.join(SAVE_FOLDERS)} or none, not {', '.join(sorted(unknown))}")
    return kinds
