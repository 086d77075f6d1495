"""`run --watch`."""

import threading
from collections import Counter
from pathlib import Path

from cafcn_deploy.cli.interrupts import stopping_on_signal
from cafcn_deploy.cli.run_photos import groups_in, what_decides, write_groups
from cafcn_deploy.cli.run_settings import RunSettings
from cafcn_deploy.cli.terminal import SOME_FAILED, say
from cafcn_deploy.errors import OutputError
from cafcn_deploy.inputs.folders import require_photos
from cafcn_deploy.inputs.watch import settled_folders
from cafcn_deploy.outputs.ledger import OutputFolder
from cafcn_deploy.outputs.photos import PhotoFolder, signature
from cafcn_deploy.outputs.watched import WatchWriter


def run_watch(root: Path, settle: float, settings: RunSettings, resume: bool) -> int:
    """Run until told to stop, and return the exit status."""
    existing, _ = groups_in(root)  # the watch tries an unreadable folder again
    references = require_photos(settings.reference) if settings.reference else []
    stop, totals = threading.Event(), Counter[str]()
    with settings.open_predictor() as predictor, OutputFolder(settings.out) as out, stopping_on_signal(stop):
        bank = predictor.encode_references(references) if references else None
        writer = WatchWriter(out, settings.save, what_decides(predictor, settings))
        inputs = [root, *(root / folder.name for folder in existing), *references]
        kept = writer.begin(inputs, existing, resume)
        done = {folder.name: signature(folder.photos, None) for folder in existing if folder.name in kept}
        if kept:
            say(f"{len(kept)} groups were already done.")
        say(f"Watching {root}: each subfolder is a group. Ctrl-C stops.")
        for path, photos in settled_folders(root, settle, stop):
            if done.get(path.name) == (current := signature(photos, None)):
                continue
            if path.name in done:
                try:
                    writer.forget(path.name)
                except OutputError as error:
                    say(f"error: {error}")
                    totals["failed"] += len(photos)
                    continue
            done[path.name] = current
            counts = write_groups(writer, predictor, [PhotoFolder(path.name, photos)], bank, settings)
            say(f"{path.name}: {counts['done']} photos, and the object is in {counts['present']}.")
            totals += counts
    failed = f", and {totals['failed']} more failed" if totals["failed"] else ""
    say(f"{totals['done']} photos{failed}. Results are in {settings.out}.")
    return SOME_FAILED if failed else 0
