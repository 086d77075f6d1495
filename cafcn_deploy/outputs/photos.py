"""Runs folders of photos into an output folder, and resumes such a run."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cafcn_deploy.choices import SAVE_FOLDERS
from cafcn_deploy.errors import InputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inference.groups import Group, Prediction
from cafcn_deploy.inference.references import References
from cafcn_deploy.inference.refine import refine
from cafcn_deploy.inputs.folders import RECORDS, output_stems, spread
from cafcn_deploy.inputs.photos import read_full, read_picture
from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.ledger import RESULTS, OutputFolder, json_line, read_lines
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import Failure, Result
from cafcn_deploy.types import Pixels

_SHEET_PHOTOS = 64
_FINISHED = f"{RECORDS}/.finished"

Record = dict[str, Any]


@dataclass(frozen=True)
class PhotoFolder:
    name: str
    """The group's subfolder in the outputs, or "" for a run of one group."""
    photos: Sequence[Path]

    @cached_property
    def stems(self) -> list[str]:
        stems = output_stems(self.photos)
        return [f"{self.name}/{stem}" for stem in stems] if self.name else stems

    @property
    def sheet_stem(self) -> str:
        return self.name or "sheet"

    @cached_property
    def on_sheet(self) -> set[int]:
        return set(spread(len(self.photos), _SHEET_PHOTOS))


def signature(paths: Sequence[Path], settings: object) -> str:
    """Changes when a file or a setting does."""
    stats = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths if path.exists()]
    return hashlib.sha256(json_line([settings, stats])).hexdigest()[:16]


class PhotoWriter:
    """`settings` is whatever else decides the results: a resumed run keeps only groups done under the same."""

    def __init__(self, out: OutputFolder, save: Collection[str], settings: object) -> None:
        self.out, self.save, self.settings = out, save, [sorted(save), settings]

    def begin(self, inputs: Sequence[Path], folders: Sequence[PhotoFolder], resume: bool) -> dict[str, list[Record]]:
        """Clear the last run. With `resume`, the groups that it finished are kept, and returned."""
        resumable = folders if resume else ()
        current = {folder.name: signature(folder.photos, self.settings) for folder in resumable}
        marks: list[Any] = read_lines(self.out.root / _FINISHED) if resumable else []
        marks = [mark for mark in marks if current.get(mark["group"]) == mark["signature"]]
        kept: dict[str, list[Record]] = {mark["group"]: [] for mark in marks}
        records: list[Any] = read_lines(self.out.root / RESULTS) if kept else []
        for record in records:
            kept.get(record["name"].rpartition("/")[0], []).append(record)
        damaged = self.out.incomplete_groups() if kept else set()
        kept = {
            f.name: kept[f.name]
            for f in resumable
            if len(kept.get(f.name, ())) == len(f.photos) and f.name not in damaged
        }
        planned = (
            output_path(kind, stem)
            for folder in folders
            for kind in self.save
            for stem in ([folder.sheet_stem] if kind == "sheet" else folder.stems)
        )
        self.out.begin([SAVE_FOLDERS[kind] for kind in self.save], inputs, kept, planned)
        write_whole(self.out.claim(RESULTS), b"".join(json_line(r) for group in kept.values() for r in group))
        write_whole(self.out.claim(_FINISHED), b"".join(json_line(mark) for mark in marks if mark["group"] in kept))
        self._results, self._finished = self.out.open_lines(), self.out.open_lines(_FINISHED)
        return kept

    def write(
        self, predictor: Predictor, folders: Sequence[PhotoFolder], references: References | None
    ) -> Iterator[Record]:
        """Yield each photo's line of the results, once its files are written."""
        by_name = {folder.name: folder for folder in folders}
        signatures: dict[str, str] = {}

        def groups() -> Iterator[Group]:
            for folder in folders:
                signatures[folder.name] = signature(folder.photos, self.settings)
                yield Group(folder.name, folder.photos, references)

        done = predictor.map_groups(groups(), lambda group, *rest: self._save(by_name[group.name], *rest))
        try:
            for folder in folders:
                tiles, failed = [], False
                for _ in folder.photos:
                    record, tile = next(done)
                    tiles += [] if tile is None else [tile]
                    failed |= "error" in record
                    self._results.append(json_line(record))
                    yield record
                if tiles:
                    sheet = render.encode(render.contact_sheet(tiles), ".jpg")
                    self.out.write(output_path("sheet", folder.sheet_stem), sheet, folder.name)
                if not failed:
                    self._finished.append(json_line({"group": folder.name, "signature": signatures.pop(folder.name)}))
        finally:
            done.close()

    def _save(self, folder: PhotoFolder, index: int, done: Prediction | Failure) -> tuple[Record, Pixels | None]:
        path, outcome = folder.photos[index], done if isinstance(done, Failure) else done.results[0]
        record = outcome.as_record() | {"name": f"{folder.name}/{path.name}" if folder.name else path.name}
        if isinstance(outcome, Failure):
            return record, None
        for relative, data in picture_files(outcome, path, folder.stems[index], self.save):
            self.out.write(relative, data, folder.name)
        if "sheet" in self.save and index in folder.on_sheet:
            return record, render.tile(read_picture(path, render.TILE).pixels, outcome.small_mask, outcome.size)
        return record, None


def output_path(kind: str, stem: str) -> str:
    return f"{SAVE_FOLDERS[kind]}/{stem}{_suffix(kind)}"


def picture_files(result: Result, photo: Path | Pixels, stem: str, save: Collection[str]) -> list[tuple[str, bytes]]:
    """The files that `--save` asks for from one photo or frame, each with its path in the output folder."""
    pictures = {"mask": result.mask} if "mask" in save else {}
    if {"overlay", "cutout", "attention"} & set(save):
        pixels = read_full(photo)
        if pixels.shape[1::-1] != result.size:
            raise InputError(f"{photo}: changed while it was being read")
        if "overlay" in save:
            pictures["overlay"] = render.overlay(pixels, result.mask)
        if "cutout" in save:
            fitted = result.small_mask.shape == pixels.shape[:2]
            alpha = result.mask if fitted else refine(result.small_mask, pixels)
            pictures["cutout"] = render.cutout(pixels, alpha)
        if "attention" in save:
            pictures["attention"] = render.heat_map(pixels, result.attention)
    return [(output_path(kind, stem), render.encode(picture, _suffix(kind))) for kind, picture in pictures.items()]


def _suffix(kind: str) -> str:
    return ".png" if kind in ("mask", "cutout") else ".jpg"
