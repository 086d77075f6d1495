"""The named objects that `serve` searches for. Each is kept in one file, so it is replaced whole or not at all."""

import hashlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inference.references import Reference, References, read_reference
from cafcn_deploy.inputs.folders import FOCUS_SUFFIX, reference_photos, spread
from cafcn_deploy.jobs.targets import check_names, name_after
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.serve.limits import Limits
from cafcn_deploy.serve.responses import Refusal
from cafcn_deploy.serve.uploads import Form, Upload
from cafcn_deploy.types import Box

log = logging.getLogger(__name__)

_SUFFIX, _FORMAT, _LONGEST_NAME = ".object", 1, 100


class _StoredPhoto(msgspec.Struct):
    name: str
    photo: bytes
    mask: bytes | None = None
    box: Box | None = None

    @property
    def reference(self) -> Reference:
        return Reference(self.photo, self.mask, self.box)


class _StoredObject(msgspec.Struct):
    """An object's file, in MessagePack. It holds the photos as they came, so it serves any model."""

    format: int
    name: str
    photos: list[_StoredPhoto]


@dataclass(frozen=True, eq=False)
class NamedObject:
    """An object that is ready to be searched for."""

    name: str
    photos: list[str]
    references: References
    read_only: bool = False
    """Whether it came from `--reference`."""

    def as_record(self) -> dict[str, object]:
        return {"name": self.name, "photos": self.photos, "read_only": self.read_only}


class ObjectStore:
    """The objects in a folder, and those that `--reference` gives. Any thread may call it."""

    def __init__(self, predictor: Predictor, folder: Path, references: Sequence[Path], limits: Limits) -> None:
        self._predictor, self._folder, self._limits = predictor, folder, limits
        self._objects: dict[str, NamedObject] = {}
        self._writing = threading.Lock()
        # The first reference loads or builds the matcher's engine, for which no client should have to wait.
        predictor.encode_references(Reference(np.zeros((64, 64, 3), np.uint8), box=(16, 16, 32, 32)))
        for path in sorted(folder.glob(f"*{_SUFFIX}")):
            self._load(path)
        names = [name_after(path) for path in references]
        check_names(names)
        for name, path in zip(names, references, strict=True):
            if name in self._objects:
                log.warning("%s: the --reference of this name hides the object that was kept.", name)
            photos = reference_photos(path)
            encoded = predictor.encode_references({name: photos})
            self._objects[name] = NamedObject(name, [photo.name for photo in photos], encoded, read_only=True)
        self.defaults = tuple(self._objects[name] for name in names)
        """What a request searches for if it names nothing."""

    def all(self) -> list[NamedObject]:
        return sorted(self._objects.copy().values(), key=lambda one: one.name)

    def get(self, name: str) -> NamedObject:
        found = self._objects.get(name)
        if found is None:
            raise Refusal(404, f"no object is called {name!r}; GET /v1/objects lists them")
        return found

    def put(self, name: str, form: Form) -> tuple[NamedObject, bool]:
        """Return the object, and whether it is new. If anything is refused, the old one stays."""
        if not name.isprintable() or len(name) > _LONGEST_NAME:
            raise InputError(f"an object's name is at most {_LONGEST_NAME} printable characters")
        for upload in form.files["photos"] + form.files["masks"]:
            upload.check(self._limits.megapixels)
        photos = _marked_photos(form)
        capacity = self._predictor.bundle.manifest.bank_capacity
        stored = _StoredObject(_FORMAT, name, [photos[index] for index in spread(len(photos), capacity)])
        with self._writing:
            self._check_writable(name)
            encoded = self._encode(stored)
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(self._path(name), msgspec.msgpack.encode(stored))
            is_new = name not in self._objects
            self._objects[name] = encoded
        return encoded, is_new

    def delete(self, name: str) -> None:
        with self._writing:
            self._check_writable(self.get(name).name)
            self._path(name).unlink(missing_ok=True)
            del self._objects[name]

    def _check_writable(self, name: str) -> None:
        there = self._objects.get(name)
        if there and there.read_only:
            raise Refusal(409, f"{name!r} comes from --reference, and cannot be changed here")
        if not there and len(self._objects) - len(self.defaults) >= self._limits.objects:
            raise Refusal(409, f"{self._limits.objects} objects are kept already (--max-objects); delete one")

    def _path(self, name: str) -> Path:
        """A client's text is never part of a path."""
        return self._folder / (hashlib.sha256(name.encode()).hexdigest()[:32] + _SUFFIX)

    def _load(self, path: Path) -> None:
        try:
            stored = msgspec.msgpack.decode(path.read_bytes(), type=_StoredObject)
            if stored.format > _FORMAT:
                raise InputError("it needs a newer cafcn-deploy")
            if path != self._path(stored.name):
                raise InputError(f"its name must be {self._path(stored.name).name}")
            self._objects[stored.name] = self._encode(stored)
        except (OSError, msgspec.DecodeError, InputError) as error:
            log.warning("%s: this object is left out: %s", path, error)

    def _encode(self, stored: _StoredObject) -> NamedObject:
        try:
            encoded = self._predictor.encode_references({stored.name: [one.reference for one in stored.photos]})
        except InputError:
            for one in stored.photos:  # to say which
                try:
                    read_reference(one.reference, self._predictor.bundle.manifest.input_size)
                except InputError as error:
                    raise Upload(one.name, one.photo).named(error) from error
            raise
        return NamedObject(stored.name, [one.name for one in stored.photos], encoded)


def together(objects: Sequence[NamedObject]) -> References | None:
    """References for all of these objects, which then compete as they do in `run`."""
    return reduce(References.joined, (one.references for one in objects)) if objects else None


def _marked_photos(form: Form) -> list[_StoredPhoto]:
    """Masks and boxes go with the photos in order. A `<stem>.mask.png` among the photos goes with its own."""
    uploads, masks, boxes = form.files["photos"], form.files["masks"], form.texts["boxes"]
    beside = {one.name[: -len(FOCUS_SUFFIX)]: one.data for one in uploads if one.name.lower().endswith(FOCUS_SUFFIX)}
    photos = [_StoredPhoto(*one) for one in uploads if not one.name.lower().endswith(FOCUS_SUFFIX)]
    for stem, mask in beside.items():
        owners = [photo for photo in photos if stem in (photo.name, photo.name.rpartition(".")[0])]
        if len(owners) != 1:
            raise InputError(f"{stem}{FOCUS_SUFFIX}: it must go with one photo called {stem}, not {len(owners)}")
        owners[0].mask = mask
    for field, count in ("masks", len(masks)), ("boxes", len(boxes)):
        if count not in (0, len(photos)):
            raise InputError(f"`{field}` needs one value for each of the {len(photos)} photos, not {count}")
    for photo, upload in zip(photos, masks, strict=False):
        photo.mask = upload.data
    for photo, text in zip(photos, boxes, strict=False):
        photo.box = _parse_box(text) if text else None
    return photos


def _parse_box(text: str) -> Box:
    try:
        x, y, width, height = (round(float(value)) for value in text.strip("[] ").split(","))
    except (ValueError, OverflowError):
        raise InputError(f"a box is X,Y,WIDTH,HEIGHT in pixels, not {text!r}") from None
    if max(abs(x), abs(y), abs(width), abs(height)) > 10**9:
        raise InputError(f"the box {text} is far larger than any photo")
    return x, y, width, height
