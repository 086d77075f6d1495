"""The options of `run` that photos and streams share."""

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


def parse_save(text: str) -> frozenset[str]:
    kinds = frozenset(part.strip().lower() for part in text.split(",")) - {"", "none"}
    if unknown := kinds - SAVE_FOLDERS.keys():
        raise InputError(f"--save takes {', '.join(SAVE_FOLDERS)} or none, not {', '.join(sorted(unknown))}")
    return kinds
