"""Fetches a pinned weights file once, or finds it in a folder on an offline device."""

import hashlib
import os
from pathlib import Path

from cafcn_deploy.bundle.manifest import Download
from cafcn_deploy.errors import BundleError

FOLDER_VARIABLE = "CAFCN_BACKBONES"
_REVISIONS = {
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1": "ed25f3a31f01632728cabb09d1542f84ab7b0056"
}
"""The commit that holds the file with each checksum, so that a new upload to its repository breaks no bundle."""


def fetch(download: Download) -> Path:
    if folder := os.environ.get(FOLDER_VARIABLE):
        path = Path(folder, download.repository, download.file)
        if not path.is_file():
            raise BundleError(f"{path}: missing; copy it from https://huggingface.co/{download.repository}")
    else:
        path = _from_hub(download)
    if hashlib.sha256(path.read_bytes()).hexdigest() != download.sha256:
        raise BundleError(f"{path}: its checksum is not the pinned one; delete it and fetch it again")
    return path


def _from_hub(download: Download) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    place, revision = (download.repository, download.file), _REVISIONS.get(download.sha256)
    cached = try_to_load_from_cache(*place, revision=revision)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(*place, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise BundleError(
            f"cannot download {download.file} from https://huggingface.co/{download.repository} "
            f"({type(error).__name__}); without a network, copy it to DIR/{download.repository}/ "
            f"and set {FOLDER_VARIABLE}=DIR"
        ) from error
