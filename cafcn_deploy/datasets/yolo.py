"""YOLO's text files of boxes or outlines, as Ultralytics, Darknet and the labelling tools lay them out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, read_lines
from cafcn_deploy.datasets.finder import PhotoFinder, split_of
from cafcn_deploy.datasets.shapes import as_points
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import list_files, list_photos, output_stems, walk_folders

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_FURTHEST = 1.5  # a coordinate may overhang the photo, but beyond this it is in pixels


def find_names(folder: Path) -> Path | None:
    """The file that names the classes, if this folder is a YOLO dataset's."""
    for file in sorted(list_files(folder, ".yaml", ".yml"), key=lambda file: file.stem != "data"):
        if b"names" in file.read_bytes() and "names" in _settings(file):
            return file
    lists = [place / name for place in (folder, folder / "labels") for name in _NAME_LISTS]
    return next((file for file in lists if file.is_file()), None)


def has_tree(folder: Path) -> bool:
    """Whether `images/` and `labels/` are here, which is enough without names."""
    if not ((folder / "images").is_dir() and (folder / "labels").is_dir()):
        return False
    return any(list_files(each, ".txt") for each in walk_folders(folder / "labels"))


def read(root: Path, names_file: Path | None, left_out: LeftOut) -> list[LabelledPhoto]:
    settings = _settings(names_file) if names_file and names_file.suffix in (".yaml", ".yml") else {}
    with parsing(names_file, "a YOLO dataset's settings"):
        names = settings.get("names") or (read_lines(names_file) if names_file and not settings else [])
        classes = {int(key): name for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
        # The paths in data.yaml are seldom right on another machine, so the tree beside it comes first.
        files = list(_label_files(root))
        if not files and settings.get("path") and (root / settings["path"]).is_dir():
            root = root / settings["path"]
            files = list(_label_files(root))
        image_root = (root / settings["image_root"]).resolve() if settings.get("image_root") else None

    finder = PhotoFinder(root, [], [f"{file.with_suffix('')}.jpg" for file in files], left_out)
    listed: dict[Path, dict[str, Path]] = {}
    labelled = []
    for file in files:
        photo = None
        for folder in _photo_folders(file.parent, root, image_root):
            if folder not in listed:
                listed[folder] = photos_by_stem(folder)
            photo = photo or listed[folder].get(file.stem)
        if photo is None and not split_of(file.parent.relative_to(root).parts):
            photo = finder.find(f"{file.with_suffix('')}.jpg")
        elif photo is None:
            left_out.add("photos", "not found", file.with_suffix(".jpg").name)
        if photo:
            annotations = _annotations(file, classes, has_keypoints="kpt_shape" in settings)
            labelled.append(LabelledPhoto(photo, file, annotations, full_scale=1))
    unlabelled = {photo for photos in listed.values() for photo in photos.values()} - {one.photo for one in labelled}
    for photo in sorted(unlabelled):
        left_out.add("photos", "no label file", photo)
    return labelled


def photos_by_stem(folder: Path) -> dict[str, Path]:
    photos = list_photos(folder) if folder.is_dir() else []
    return dict(zip(output_stems(photos), photos, strict=True))


def _settings(file: Path) -> dict[str, Any]:
    import yaml

    try:
        # This loader leaves every value as text, so that a class may be called `no` or `007`.
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML ({' '.join(str(error).split())})") from error
    return settings if isinstance(settings, dict) else {}


def _label_files(root: Path) -> Iterator[Path]:
    """The text files in a `labels` tree or in CVAT's `obj_<split>_data`, and those beside a photo of their name."""
    for folder in walk_folders(root):
        files = [file for file in list_files(folder, ".txt") if file.name not in _NAME_LISTS]
        if any(part.lower() == "labels" or part.startswith("obj_") for part in folder.relative_to(root).parts):
            yield from files
        elif files:
            photos = photos_by_stem(folder)
            yield from (file for file in files if file.stem in photos)


def _photo_folders(labels: Path, root: Path, image_root: Path | None) -> list[Path]:
    parts = labels.relative_to(root).parts
    places = [place for place, part in enumerate(parts) if part.lower() == "labels"]
    if not places:
        return [labels]
    before, after = parts[: places[0]], parts[places[0] + 1 :]
    beside = root.joinpath(*before, "Images" if parts[places[0]] == "Labels" else "images", *after)
    return [beside if beside.is_dir() or not image_root else image_root.joinpath(*after), labels]


def _annotations(file: Path, classes: dict[int, str], has_keypoints: bool) -> list[Annotation]:
    annotations = []
    for number, line in enumerate(read_lines(file), start=1):
        if not line:
            continue
        with parsing(f"{file}, line {number}", "a class's number and a box or an outline"):
            index, *values = map(float, line.split())
            if classes and index not in classes:
                raise ValueError(f"class {index:g} has no name")
            # A predictor may end the line with its confidence.
            points = as_points(values[:4] if has_keypoints else values[: len(values) // 2 * 2])
            if len(points) < 2 or points.max() > _FURTHEST:
                raise ValueError("it needs at least four values, from 0 to 1")
        label = classes.get(int(index), f"class {index:g}")
        if len(points) == 2:
            (x, y), (width, height) = points.tolist()
            annotations.append(Annotation(label, (x - width / 2, y - height / 2, width, height)))
        else:
            annotations.append(Annotation(label, outlines=[points]))
    return annotations
