"""`results.jsonl`, and the compressed files that a live source's older lines rotate into."""

import re
import shutil
import zlib
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from cafcn_deploy.outputs.archive import Archive
from cafcn_deploy.outputs.folder import OutputFolder
from cafcn_deploy.outputs.ledger import checksum_of
from cafcn_deploy.outputs.lines import LineFile, parse_line, raw_lines

RESULTS = "results.jsonl"
_ROTATED = re.compile(r"results\.([0-9]+)\.jsonl(\.gz)?")


class ResultsFile:
    """The lines of a run over files. The ledger follows each one, so that an edit shows even after a kill."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder, self._path = folder, folder.root / RESULTS
        self._file: LineFile | None = None
        self._checksum: int | None = None

    def append(self, lines: bytes) -> None:
        file = self._file or self.open()
        if self._checksum is not None:
            self._checksum = zlib.crc32(lines, self._checksum)
            self._folder.ledger.add(RESULTS, None, self._checksum)
        file.append(lines)

    def open(self) -> LineFile:
        """Open it afresh, since an editor may have put another file in its place."""
        self.close()
        self._folder.check_free([RESULTS])
        if not self._path.exists():
            self._folder.ledger.add(RESULTS, None, 0)
        self._file = LineFile(self._path)
        self._checksum = checksum_of(self._path) if self._folder.ledger.is_unchanged(RESULTS) else None
        return self._file

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def count_by_group(self) -> Counter[str | None]:
        return Counter(map(_group_of, raw_lines(self._path)))

    def remove_groups(self, groups: Collection[str], archived: Collection[str], archive: Archive) -> None:
        """Take out these groups' lines. Those of the `archived` ones go to the archive."""
        self.close()
        if not any(_group_of(line) in groups for line in raw_lines(self._path)):
            return
        with self._folder.replacing(RESULTS, archive) as partial, partial.open("wb") as kept:
            kept.writelines(line for line in raw_lines(self._path) if _group_of(line) not in groups)
            if old := [line for line in raw_lines(self._path) if _group_of(line) in archived]:
                archive.place(RESULTS).write_bytes(b"".join(old))


class RotatingResults:
    """The lines of a live run. Older ones are compressed into numbered files, of which the last `keep` stay."""

    def __init__(self, folder: OutputFolder, most_bytes: float, keep: int | None) -> None:
        self._folder, self._most_bytes, self._keep = folder, most_bytes, keep
        self._file = LineFile(folder.claim(RESULTS))
        self._compressor = ThreadPoolExecutor(1, "cafcn-compress")
        self._compressing: Future[None] = self._compressor.submit(self._compress, self._rotated())

    def is_full(self, coming: int) -> bool:
        return bool(self._file.size) and self._file.size + coming > self._most_bytes

    def append(self, lines: bytes) -> None:
        self._file.append(lines)

    def rotate(self) -> None:
        self._compressing.result()
        self._file.close()
        taken = [_ROTATED.fullmatch(name) for name in [*self._rotated(), *_names_in(self._folder)]]
        number = 1 + max((int(match[1]) for match in taken if match), default=0)
        if self._file.path.exists():
            self._file.path.replace(self._folder.claim(f"results.{number:06d}.jsonl"))
        self._file = LineFile(self._folder.claim(RESULTS))
        self._compressing = self._compressor.submit(self._compress, self._rotated())

    def close(self) -> None:
        self._file.close()
        self._compressor.shutdown()
        self._compressing.result()

    def _rotated(self) -> list[str]:
        return sorted(path for path in list(self._folder.ledger.entries) if _ROTATED.fullmatch(path))

    def _compress(self, rotated: list[str]) -> None:
        """Also finishes what a killed run left."""
        from isal import igzip

        root, ledger = self._folder.root, self._folder.ledger
        for name in rotated:
            if not name.endswith(".gz") and ledger.owns(name):
                with (
                    self._folder.replacing(f"{name}.gz") as partial,
                    (root / name).open("rb") as plain,
                    partial.open("wb") as file,
                    igzip.IGzipFile(name, "wb", fileobj=file) as packed,
                ):
                    shutil.copyfileobj(plain, packed)
                (root / name).unlink()
        if self._keep is not None:
            compressed = [name for name in self._rotated() if name.endswith(".gz") and ledger.owns(name)]
            for name in compressed[: max(0, len(compressed) - self._keep)]:
                (root / name).unlink()


def _names_in(folder: OutputFolder) -> list[str]:
    return [path.name for path in folder.root.glob("results.*")]


def _group_of(line: bytes) -> str | None:
    match parse_line(line):
        case {"name": str(name)}:
            return name.rpartition("/")[0]
    return None
