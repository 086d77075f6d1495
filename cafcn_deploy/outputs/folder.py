"""An output folder that knows which files are its own. It touches no others, and deletes its own only if told to."""

import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from cafcn_deploy.errors import OutputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.folders import RECORDS
from cafcn_deploy.outputs.archive import EARLIER, Archive
from cafcn_deploy.outputs.ledger import LEDGER, Ledger, checksum_of, ledger_lines

_RUN = f"{RECORDS}/.run"


@dataclass
class RunRecord:
    """What a later run needs to know to carry this one on, or to see that it repeats it."""

    settings: str
    """A digest of the model, the references and the options that decide the results."""
    inputs: str | None
    """A digest of the input files and of what is saved, or None if the results could not be made again."""
    save: list[str]
    root: str | None = None
    classes: list[str] = field(default_factory=list)
    next_frame: int = 0
    next_id: int = 1


class OutputFolder:
    """Entering it takes its lock, and nothing changes until `clear` or `begin`. Any thread may write."""

    def __init__(self, root: Path) -> None:
        self.root, self.ledger = root, Ledger(root)
        self._records, self._scratch = root / RECORDS, root / RECORDS / ".partial"
        self._stack = ExitStack()

    def __enter__(self) -> "OutputFolder":
        from filelock import FileLock, Timeout

        try:
            self._records.mkdir(parents=True, exist_ok=True)
            self._stack.enter_context(FileLock(self._records / ".lock", timeout=0))
        except Timeout:
            raise OutputError(f"{self.root}: another run is writing here") from None
        self._stack.callback(self.ledger.close)
        self.ledger.load()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def last_run(self) -> RunRecord | None:
        try:
            return RunRecord(**json.loads((self.root / _RUN).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def record_run(self, record: RunRecord) -> None:
        write_whole(self.root / _RUN, json.dumps(asdict(record)).encode())

    def check_inputs(self, inputs: Iterable[Path], subfolders: Collection[str]) -> None:
        """Refuse an input that is, or links to, something that this run would move or write."""
        claimed = {path.name for path in self._records.glob("[!.]*")}
        # Our archive may be read from. A folder of the user's with that name must not become it.
        names = (claimed | set(subfolders)) - {EARLIER} if EARLIER in claimed else {*claimed, *subfolders, EARLIER}
        ours = {os.path.realpath(self.root / name) for name in names}
        written_to = [self.root / folder for folder in {path.rpartition("/")[0] for path in self.ledger.entries}]
        ours |= {os.path.realpath(folder) for folder in written_to if self.ledger.is_linked(folder)}
        prefixes, real_folders = tuple(folder + os.sep for folder in ours), dict[Path, str]()
        for path in inputs:
            if path.parent not in real_folders:
                real_folders[path.parent] = os.path.realpath(path.parent)
            real = os.path.realpath(path) if path.is_symlink() else f"{real_folders[path.parent]}{os.sep}{path.name}"
            if (real + os.sep).startswith(prefixes):
                raise OutputError(f"{path}: is both an input and an output; give --out another folder")

    def check_free(self, planned: Iterable[str]) -> None:
        """Refuse to go on if something of the user's is where one of these files would go."""
        existing: dict[str, bool] = {"": True}

        def exists(folder: str) -> bool:
            if folder not in existing:
                existing[folder] = exists(folder.rpartition("/")[0]) and os.path.lexists(self.root / folder)
                if existing[folder] and not (self.root / folder).is_dir() and not self.ledger.owns(folder):
                    raise self._in_the_way(folder)
            return existing[folder]

        for relative in planned:
            if exists(relative.rpartition("/")[0]):
                self._check_one(relative)

    def is_untouched(self) -> bool:
        """Whether every result is known to be just as it was written."""
        return all(self.ledger.is_unchanged(path) for path in self._owned() if not _is_private(path))

    def clear(self, delete: bool) -> None:
        """Move the earlier runs' files to the archive, or delete them. Edited ones are moved all the same."""
        entries = {path: self.ledger.entries[path] for path in self._owned()}
        (self.root / _RUN).unlink(missing_ok=True)  # first, so that a half-cleared folder is never carried on
        nothing = all(_is_private(path) or not (self.root / path).lstat().st_size for path in entries)
        with Archive(self.root, "Edited results" if delete else "Earlier results") as archive:
            self._remove(entries, archive, delete or nothing)
            if archive.folder:  # so that it is an output folder too, whose files are not taken for photos
                archive.place(LEDGER).write_bytes(ledger_lines(entries))
                for marker in self._records.glob("[!.]*"):
                    archive.place(f"{RECORDS}/{marker.name}").touch()
        self.ledger.rewrite({})

    def remove_groups(self, groups: Collection[str], archive: Archive, delete: bool) -> None:
        """As `clear`, for some groups' files. The ledger must be freshly loaded."""
        entries = self.ledger.entries
        paths = {path for path, entry in entries.items() if entry.group in groups}
        self._remove([path for path in paths if self.ledger.owns(path)], archive, delete)
        self.ledger.rewrite({path: entry for path, entry in entries.items() if path not in paths})

    def incomplete_groups(self) -> set[str | None]:
        """The groups with a file that has gone."""
        return {entry.group for path, entry in self.ledger.entries.items() if not os.path.lexists(self.root / path)}

    def begin(self, record: RunRecord, subfolders: Collection[str]) -> None:
        """Start to write, and mark the subfolders as ours, so that they are never read as photos."""
        self.ledger.rewrite({path: self.ledger.entries[path] for path in self._owned()})
        for marker in self._records.glob("[!.]*"):
            if not (self.root / marker.name).exists():
                marker.unlink()
        for name in subfolders:
            (self._records / name).touch()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        self.record_run(record)

    def write(self, relative: str, data: bytes, group: str) -> None:
        """Write one of a group's files whole. If it is there and the user has edited it, the edit stays."""
        if self._check_one(relative) and self.ledger.is_edited(relative):
            return
        path = self._enter(relative, group, zlib.crc32(data))
        write_whole(path, data, self._workplace(path))

    def link(self, relative: str, target: Path, group: str) -> None:
        """Make a relative link, which still holds when both folders are moved together."""
        path = self.root / relative
        if self._check_one(relative):
            if not path.is_symlink():
                return
            path.unlink()
        pointer = os.path.relpath(target.parent.resolve() / target.name, path.parent.resolve())
        self._enter(relative, group, zlib.crc32(os.fsencode(pointer))).symlink_to(pointer)

    @contextmanager
    def replacing(self, relative: str, archive: Archive | None = None) -> Iterator[Path]:
        """Yield a path to fill, which then replaces a file of the whole run. An edited one is archived first."""
        path = self.root / relative
        self._make_folder(path.parent)
        partial = self._workplace(path) / f".{path.name}.partial"
        try:
            yield partial
            if self._check_one(relative) and not self.ledger.is_unchanged(relative):
                with Archive(self.root, f"Your edited {relative}") as own:
                    shutil.copy2(path, (archive or own).place(relative))
            partial.replace(self._enter(relative, None, checksum_of(partial)))
        finally:
            partial.unlink(missing_ok=True)

    def claim(self, relative: str, group: str | None = None) -> Path:
        """The path for a file that the caller writes bit by bit."""
        if not _is_private(relative):
            self._check_one(relative)
        return self._enter(relative, group, None)

    def seal(self, relative: str) -> None:
        """Note a claimed file's checksum once it is whole, so that a later edit shows."""
        if (self.root / relative).is_file():
            self.ledger.add(relative, None, checksum_of(self.root / relative))

    def _owned(self) -> list[str]:
        return [path for path in self.ledger.entries if self.ledger.owns(path)]

    def _check_one(self, relative: str) -> bool:
        """Whether a file of ours is there. Anything else that is there is refused."""
        if not os.path.lexists(self.root / relative):
            return False
        if not self.ledger.owns(relative):
            raise self._in_the_way(relative)
        return True

    def _in_the_way(self, relative: str) -> OutputError:
        return OutputError(f"{self.root / relative}: is not from an earlier run; move it, or choose another --out")

    def _enter(self, relative: str, group: str | None, checksum: int | None) -> Path:
        path = self.root / relative
        self._make_folder(path.parent)
        self.ledger.add(relative, group, checksum)
        return path

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():  # asked each time, since a user may move a long run's folders away
            folder.mkdir(parents=True, exist_ok=True)

    def _workplace(self, path: Path) -> Path:
        """Where a file is written before it is renamed. A folder behind a link may be on another disk."""
        return path.parent if self.ledger.is_linked(path.parent) else self._scratch

    def _remove(self, paths: Collection[str], archive: Archive, delete: bool) -> None:
        for path in paths:
            if _is_private(path) or (delete and not self.ledger.is_edited(path)):
                (self.root / path).unlink()
            else:
                archive.move(path)
        for folder in sorted({parent for path in paths for parent in Path(path).parents[:-1]}, reverse=True):
            with suppress(OSError):  # it holds other files, or is a link
                (self.root / folder).rmdir()


def _is_private(relative: str) -> bool:
    return relative.startswith(f"{RECORDS}/")
