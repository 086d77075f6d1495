"""Short digests that change when a file or a setting does."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from cafcn_deploy import __version__
from cafcn_deploy.outputs.lines import json_line
from cafcn_deploy.predictor import Predictor


def digest(*values: object) -> str:
    return hashlib.sha256(json_line(values)).hexdigest()[:16]


def files_digest(paths: Iterable[Path]) -> str:
    """Of their names, sizes and times. It stays the same when their folder is moved."""
    facts: list[object] = []
    for path in paths:
        facts.append(path.name)
        with suppress(OSError):
            stat = path.stat()
            facts += [stat.st_size, stat.st_mtime_ns]
    return digest(facts)


def value_digest(value: Any) -> str:
    """Of a photo, a mask or a box. What cannot be looked into counts as new each time."""
    if isinstance(value, str | os.PathLike):
        return files_digest([Path(value)])
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.ndarray | Image):
        return digest(np.shape(np.asarray(value)), value_digest(value.tobytes()))
    return repr(value) if value is None or isinstance(value, tuple | list) else uuid.uuid4().hex


def predictor_digest(predictor: Predictor) -> str:
    engine = str(predictor.engine.record.variant)
    settings = astuple(replace(predictor.postprocessor, matcher=None))
    return digest(__version__, predictor.bundle.digest, engine, settings, predictor.capacity)
