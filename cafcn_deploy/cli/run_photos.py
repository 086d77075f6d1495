"""`run --group` and `run --groups`."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cafcn_deploy.cli.leaving import abandon
from cafcn_deploy.cli.run_settings import RunSettings
from cafcn_deploy.cli.terminal import NOTHING_RAN, SOME_FAILED, progress, say
from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.references import References
from cafcn_deploy.inputs.folders import list_photos, list_subfolders, require_photos
from cafcn_deploy.outputs.ledger import OutputFolder, json_line
from cafcn_deploy.outputs.photos import PhotoFolder, PhotoWriter, signature
from cafcn_deploy.predictor import Predictor

Found = tuple[list[PhotoFolder], list[InputError]]
"""The groups, and an error for each folder that could not be listed."""


def one_folder(folder: Path) -> Found:
    return [PhotoFolder("", require_photos(folder))], []


def groups_in(root: Path) -> Found:
    folders, errors = [], []
    for path in list_subfolders(root):
        try:
            folders += [PhotoFolder(path.name, photos)] if (photos := list_photos(path)) else []
        except InputError as error:
            errors.append(error)
    return folders, errors


def subfolders(root: Path) -> Found:
    folders, errors = groups_in(root)
    if not folders:
        hint = "; for a folder that is one group, use --group" if list_photos(root) else ""
        raise errors[0] if errors else InputError(f"{root}: no subfolder holds photos{hint}")
    if loose := list_photos(root):
        say(f"{root}: {len(loose)} photos outside the subfolders are in no group, and are left out.")
    return folders, errors


def run_photos(found: Found, settings: RunSettings, resume: bool) -> int:
    """Return the exit status."""
    folders, unlisted = found
    for error in unlisted:
        say(f"error: {error}")
    references = require_photos(settings.reference) if settings.reference else None
    predictor = abandon(settings.open_predictor())
    began = time.perf_counter()
    bank = predictor.encode_references(references) if references else None
    with OutputFolder(settings.out) as out:
        writer = PhotoWriter(out, settings.save, what_decides(predictor, settings))
        inputs = [folder.photos[0].parent for folder in folders] + [path.parent for path in references or ()]
        kept = writer.begin(inputs, folders, resume)
        if kept:
            say(f"{len(kept)} of {len(folders)} groups were already done.")
        counts = write_groups(writer, predictor, [f for f in folders if f.name not in kept], bank, settings)
    seconds = time.perf_counter() - began
    say(
        f"{counts['done']} photos in {seconds:.2f} s with {predictor.bundle.manifest.name} on "
        f"{predictor.engine.record.variant}: the object is in {counts['present']}"
        + (f", and {counts['failed']} more failed" if counts["failed"] else "")
        + f". Results are in {settings.out}."
    )
    if not (counts["done"] or kept):
        return NOTHING_RAN
    return SOME_FAILED if counts["failed"] or unlisted else 0


def write_groups(
    writer: PhotoWriter,
    predictor: Predictor,
    folders: Sequence[PhotoFolder],
    bank: References | None,
    settings: RunSettings,
) -> Counter[str]:
    """Count the photos that are `done`, of those the `present`, and the `failed`."""
    if not bank and (lone := [folder for folder in folders if len(folder.photos) == 1]):
        others = f" (and {len(lone) - 1} more like it)" if len(lone) > 1 else ""
        say(f"{lone[0].photos[0]}: a group of one{others} gives plain saliency, whatever stands out.")
    counts = Counter[str]()
    with progress(sum(len(folder.photos) for folder in folders)) as show:
        for number, record in enumerate(writer.write(predictor, folders, bank), start=1):
            if "error" in record:
                say(f"error: {record['error']}")
            counts["failed" if "error" in record else "done"] += 1
            counts["present"] += record.get("present", False)
            if settings.stdout:
                print(json_line(record).decode(), end="", file=sys.stdout, flush=True)
            show(number, record["name"])
    return counts


def what_decides(predictor: Predictor, settings: RunSettings) -> object:
    references = signature(sorted(settings.reference.iterdir()), None) if settings.reference else None
    engine = str(predictor.engine.record.variant)
    return [predictor.bundle.digest, engine, settings.threshold, settings.refine, settings.bank, references]
