"""The objects that a job searches for, with the names that its files and labels give them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.references import Reference, References
from cafcn_deploy.inputs.folders import FOCUS_SUFFIX, list_files
from cafcn_deploy.jobs.digests import digest, value_digest
from cafcn_deploy.predictor import Marks, Objects, Predictor, list_marks, list_objects

UNNAMED = "object"


class Targets:
    """A job's references and what it follows, listed but not yet read. It is false if there is neither."""

    def __init__(self, references: Objects | None, follow: Marks | None = None) -> None:
        self._encoded = references if isinstance(references, References) else None
        self.objects: dict[str | None, list[Reference]] = {}
        if references is not None and not isinstance(references, References):
            self.objects = list_objects(references)
        lone = name_after(Path(references)) if isinstance(references, str | os.PathLike) else UNNAMED
        self.names = [name or lone for name in (self._encoded.names if self._encoded else self.objects)]
        self.marks = list_marks(follow, alone=not self.names)
        if self.marks and None in self.objects:  # its lines must be told from the followed things'
            self.objects = {lone: self.objects[None]}
        self.names += [name or "1" for name in self.marks]
        if len(self.names) > 1:
            check_names(self.names)
        photos = [one.photo for own in self.objects.values() for one in own]
        masks = [one.mask for own in self.objects.values() for one in own] + list(self.marks.values())
        self.files = [Path(value) for value in photos + masks if isinstance(value, str | os.PathLike)]
        self.files += _focus_files(self.files)

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def digest(self) -> str:
        values = [(one.photo, one.mask, one.box) for own in self.objects.values() for one in own]
        parts = [self._encoded, *self.files, *self.marks.values(), *(value for triple in values for value in triple)]
        return digest(self.names, [len(own) for own in self.objects.values()], [value_digest(part) for part in parts])

    def encode(self, predictor: Predictor) -> References | None:
        if self._encoded:
            return predictor.encode_references(self._encoded)
        if None in self.objects:
            return predictor.encode_references(self.objects[None])
        named = {name: own for name, own in self.objects.items() if name is not None}
        return predictor.encode_references(named) if named else None


def _focus_files(photos: Sequence[Path]) -> list[Path]:
    """The masks beside the photos. Each folder is listed once, since it may hold thousands."""
    marked = {photo.parent / name for photo in photos for name in (photo.name, photo.stem)}
    folders = sorted({photo.parent for photo in photos if photo.is_file()})
    masks = [mask for folder in folders for mask in list_files(folder, FOCUS_SUFFIX)]
    return [mask for mask in masks if mask.parent / mask.name[: -len(FOCUS_SUFFIX)] in marked]


def named_by_path(paths: Sequence[Path]) -> Path | Mapping[str, Path] | None:
    """References as `--reference` gives them: each folder or photo is one object, named after it."""
    if len(paths) < 2:
        return paths[0] if paths else None
    names = [name_after(path) for path in paths]
    check_names(names)
    return dict(zip(names, paths, strict=True))


def name_after(path: Path) -> str:
    absolute = Path(os.path.normpath(path.absolute()))
    return (absolute.stem if path.is_file() else absolute.name) or UNNAMED


def check_names(names: Sequence[str]) -> None:
    """Each object's files go into a folder of its name."""
    seen = set()
    for name in names:
        if name in (".", "..") or set(name) & {"/", os.sep, "\0"}:
            raise InputError(f"{name!r} cannot name an object, since it cannot name a folder")
        if name.casefold() in seen:
            raise InputError(f"two objects are named {name}; rename one, or put one object's photos into one folder")
        seen.add(name.casefold())
