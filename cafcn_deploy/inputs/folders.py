"""Finds the photos in folders, and names what is made from them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from natsort import natsorted

from cafcn_deploy.errors import InputError

PHOTO_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".heic",
        ".heif",
        ".hif",
        ".avif",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".ppm",
        ".pgm",
    ]
)
FOCUS_SUFFIX = ".mask.png"
"""`<stem>.mask.png` says which object in the photo beside it is meant."""
RECORDS = ".cafcn"
"""An output folder's records. A file in it named after a subfolder marks that subfolder as ours."""


def list_photos(folder: Path) -> list[Path]:
    """The photos directly in a folder, in natural order."""
    names = [entry.name for entry in _visible(folder) if _may_be_photo(entry)]
    photos = [
        name
        for name in names
        if name[name.rfind(".") :].lower() in PHOTO_SUFFIXES and not name.lower().endswith(FOCUS_SUFFIX)
    ]
    return [folder / name for name in natsorted(sorted(photos))]


def require_photos(folder: Path) -> list[Path]:
    if photos := list_photos(folder):
        return photos
    hint = ", only subfolders (--groups takes a folder of groups)" if list_subfolders(folder) else ""
    raise InputError(f"{folder}: no photos here{hint}")


def reference_photos(path: Path) -> list[Path]:
    """What `--reference` names: one photo, or a folder's."""
    return [path] if path.is_file() else require_photos(path)


def find_focus(photo: Path) -> Path | None:
    """The photo's `<name>.mask.png` or `<stem>.mask.png`, in any letter case."""
    if not photo.is_file():
        return None
    masks = {file.name[: -len(FOCUS_SUFFIX)]: file for file in list_files(photo.parent, FOCUS_SUFFIX)}
    return masks.get(photo.name) or masks.get(photo.stem)


def list_files(folder: Path, *endings: str) -> list[Path]:
    """The files directly in a folder whose names have one of these endings in any case, in natural order."""
    names = [entry.name for entry in _visible(folder) if entry.name.lower().endswith(endings)]
    return [folder / name for name in natsorted(sorted(names)) if (folder / name).is_file()]


def list_subfolders(folder: Path, outputs: bool = False) -> list[Path]:
    """The subfolders that may hold inputs: not hidden, not an archiver's, and not our `outputs` unless asked."""
    names = [entry.name for entry in _visible(folder) if _is_folder(entry) and entry.name != "__MACOSX"]
    ours = {path.name for path in (folder / RECORDS).glob("*")}
    return [folder / name for name in natsorted(sorted(names)) if outputs or name not in ours]


def walk_folders(
    folder: Path, above: tuple[Path, ...] = (), on_error: Callable[[InputError], None] | None = None
) -> Iterator[Path]:
    """A folder and all its subfolders. Links are followed, except those that lead back up.

    With `on_error`, a folder that cannot be listed is handed to it and left out.
    """
    try:
        subfolders = list_subfolders(folder)
    except InputError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    yield folder
    above = (*above, folder.resolve())
    for subfolder in subfolders:
        target = subfolder.resolve()
        if not any(parent.is_relative_to(target) for parent in above):
            yield from walk_folders(subfolder, above, on_error)


def find_photos(folder: Path) -> list[Path]:
    """The photos in a folder and in all its subfolders."""
    return [photo for each in walk_folders(folder) for photo in list_photos(each)]


def find_groups(root: Path, on_error: Callable[[InputError], None] | None = None) -> dict[str, list[Path]]:
    """The photos of every subfolder that has any, at any depth, by its path from `root`: `cups`, `shoes/red`."""
    folders = walk_folders(root, on_error=on_error)
    groups = {each.relative_to(root).as_posix(): list_photos(each) for each in folders if each != root}
    return {name: photos for name, photos in groups.items() if photos}


def output_stems(photos: Sequence[Path]) -> list[str]:
    """A different stem for each photo. `a.jpg` and `a.png` keep their whole names, as do `a` and `A`."""
    stems = [photo.stem for photo in photos]
    while True:
        counts = Counter(stem.casefold() for stem in stems)
        longer = [p.name if counts[s.casefold()] > 1 else s for p, s in zip(photos, stems, strict=True)]
        if longer == stems:
            return stems
        stems = longer


def _may_be_photo(entry: os.DirEntry[str]) -> bool:
    """A broken link counts, so that it is reported. A pipe does not, since reading it would never end."""
    if entry.is_symlink():
        return os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113 (these never raise)
    return entry.is_file()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error


def spread(count: int, most: int) -> list[int]:
    """At most `most` indices, evenly spaced over the whole range."""
    return list(range(count)) if count <= most else [(2 * index + 1) * count // (2 * most) for index in range(most)]
