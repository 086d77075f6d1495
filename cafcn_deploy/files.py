"""Where the cache lives, and writes that appear whole or not at all."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cafcn_deploy.errors import OutputError

PARTIAL_SUFFIX = ".cafcn-partial"


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("CAFCN_CACHE") or user_cache_path("cafcn-deploy"))


def write_whole(path: Path, data: bytes, workplace: Path | None = None) -> None:
    """The file is written under another name, beside its place or in `workplace`, and then moved."""
    partial = (workplace or path.parent) / f".{os.getpid()}-{threading.get_ident()}{PARTIAL_SUFFIX}"
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise OutputError(f"{path}: {error.strerror}") from error


def write_report(path: Path, data: bytes) -> None:
    """To a path that the user named. A pipe or a device, such as /dev/stdout, is written to and not replaced."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)
    else:
        write_whole(path, data)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the given one's place once the block has filled it."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", folder.parent) as scratch:
        (fresh := Path(scratch, "new")).mkdir()
        yield fresh
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        fresh.rename(folder)
