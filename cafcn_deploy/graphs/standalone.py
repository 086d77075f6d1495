"""Copies a model out as ONNX files that need nothing else: no weights file, no download and no custom operator."""

import hashlib
from pathlib import Path

import msgspec

from cafcn_deploy.bundle import Bundle, check_replaceable
from cafcn_deploy.bundle.manifest import MANIFEST, RANGES
from cafcn_deploy.files import replacing_folder
from cafcn_deploy.graphs.loading import inline_attention, load_graphs


def write_standalone(bundle: Bundle, out: Path) -> None:
    """The copy is a bundle too, for every back end that reads ONNX."""
    files: dict[str, bytes] = {}
    for part in filter(None, (bundle, bundle.matcher)):
        for role, graph in load_graphs(part).items():
            files[f"{part.prefix}{role}.onnx"] = inline_attention(graph).SerializeToString()
        files[part.prefix + RANGES] = part.read(RANGES)
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items())}
    manifest = msgspec.structs.replace(bundle.manifest, files=checksums, downloads={})
    check_replaceable(out, [Bundle(out, manifest).digest])
    files[MANIFEST] = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    with replacing_folder(out) as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
