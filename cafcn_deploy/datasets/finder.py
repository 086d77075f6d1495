"""Finds the photo that a label file names, though the name may be a path or a URL on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePath
from urllib.parse import unquote

from cafcn_deploy.datasets.annotations import LeftOut
from cafcn_deploy.inputs.folders import PHOTO_SUFFIXES, list_photos, walk_folders

_SPLIT = re.compile(r"(?:.*_)?(train|val|test)(?:ing|id|idation)?\d*(?:_data)?", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's
_NOT_PHOTOS = re.compile(r"segmentation(class|object).*|.*visuali[sz]ations?|masks|overlays|cutouts")

_Key = tuple[str, ...]


class PhotoFinder:
    """Looks in the `likely` folders, then anywhere below `root`. `names` are all that the labels give."""

    def __init__(
        self, root: Path, likely: Sequence[Path], names: Iterable[str], left_out: LeftOut, split: str | None = None
    ) -> None:
        self._root, self._names, self._left_out, self._split = root, set(names), left_out, split
        self._likely = [folder for folder in likely if folder.is_dir()]

    def find(self, name: str) -> Path | None:
        """A photo that is missing, or that could be any of several, is counted as left out."""
        for folder in self._likely:
            if os.path.isfile(photo := folder / name.replace("\\", "/")):  # noqa: PTH113 (this never raises)
                return photo
        matches = self._matches(name)
        if len(matches) == 1:
            return matches[0]
        shown = _plain(name).rpartition("/")[2] if "://" in name else name  # a signed URL holds a key
        self._left_out.add("photos", "several files have that name" if matches else "not found", shown)
        return None

    def _matches(self, name: str) -> list[Path]:
        key = _key(name)
        # A match must be long enough to tell this name from the others, or `a/1.jpg` could get `b/1.jpg`.
        rivals = self._stated[key[0]]
        needed = 1 + max((_shared(key, _key(rival)) for rival in rivals if _key(rival) != key), default=0)
        file_name = _plain(name).rpartition("/")[2]
        ranks = {
            photo: (_shared(key, own), photo.name == file_name, photo.stem == PurePath(file_name).stem)
            for photo, own in self._present[key[0]]
            if _shared(key, own) >= min(needed, len(key))
        }
        best = max(ranks.values(), default=None)
        if best and not best[2] and sum(_key(rival) == key for rival in rivals) > 1:
            return []  # uploads that differ only in their prefixes
        return [photo for photo, rank in ranks.items() if rank == best]

    @cached_property
    def _stated(self) -> dict[str, list[str]]:
        stated = defaultdict(list)
        for name in self._names:
            stated[_key(name)[0]].append(name)
        return stated

    @cached_property
    def _present(self) -> dict[str, list[tuple[Path, _Key]]]:
        present = defaultdict(list)
        for folder in walk_folders(self._root):
            parts = folder.relative_to(self._root).parts
            other_split = self._split and split_of(parts) not in (None, self._split)
            if not other_split and not any(_NOT_PHOTOS.fullmatch(part.lower()) for part in parts):
                for photo in list_photos(folder):
                    key = _key(photo.absolute().as_posix())
                    present[key[0]].append((photo, key))
        return present


def split_of(names: Iterable[str]) -> str | None:
    """`train`, `val` or `test`, if one of these names of folders or files says so."""
    return next((match[1].lower() for name in names if (match := _SPLIT.fullmatch(name))), None)


def _plain(name: str) -> str:
    """Without Windows' separators, or a URL's escapes and parameters."""
    path, _, query = unquote(name).replace("\\", "/").partition("?")
    return query.removeprefix("d=") if query.startswith("d=") else path  # Label Studio's local files


def _key(name: str) -> _Key:
    """The stem, then the folders from the innermost, in a spelling that every system agrees on."""
    *folders, file = unicodedata.normalize("NFC", _plain(name)).casefold().split("/")
    stem, suffix = os.path.splitext(file)  # noqa: PTH122 (`name` may be no valid path)
    stem = _UPLOAD_PREFIX.sub("", stem if suffix in PHOTO_SUFFIXES else file)
    return stem.replace(" ", "_"), *reversed(folders)


def _shared(one: _Key, other: _Key) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
