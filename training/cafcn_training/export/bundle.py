"""Turns a training run into a bundle, and checks the bundle against PyTorch."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from cafcn_deploy.backends.base import pad_bank, reference_weights
from cafcn_deploy.bundle import Bundle, check_replaceable, matcher_manifest, open_bundle
from cafcn_deploy.bundle.downloads import fetch
from cafcn_deploy.bundle.manifest import MANIFEST, MATCHER, RANGES, RECIPE, WEIGHTS, Manifest
from cafcn_deploy.engine.calibration import measure_ranges, run_graphs
from cafcn_deploy.errors import BundleError
from cafcn_deploy.files import replacing_folder
from cafcn_deploy.graphs.loading import load_graphs
from cafcn_training import runs
from cafcn_training.export.shared_weights import share_weights
from cafcn_training.export.tracing import Bank, Decoder, Encoder, trace
from cafcn_training.models.network import Graphs
from cafcn_training.models.norms import fold_batch_norms
from cafcn_training.models.similarity import MatcherGraphs, SimilarityNetwork

_EXPORTED = "exported.txt"
"""In a run: the digest of each bundle made from it. Only those may be replaced by its next export."""
_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 0.02  # a barely trained network, unsure everywhere, feels FP16 most


def export(run: Path, out: Path) -> float:
    """Write the bundle, and return the mean difference between its masks and PyTorch's."""
    state = runs.read_state(run)
    exported = (run / _EXPORTED).read_text().split() if (run / _EXPORTED).exists() else []
    check_replaceable(out, exported)
    network, recipe = runs.load_network(run)
    downloads = {f"{name}.safetensors": download for name, download in network.downloads.items()}
    manifest = Manifest(
        name=run.resolve().name if state.init else recipe.name,
        input_size=network.input_size,
        bank_capacity=network.bank_capacity,
        includes_self=network.includes_self,
        judges_presence=network.judges_presence,
        licence=recipe.licence,
        files={},
        downloads=downloads,
    )
    groups = load_file(run / runs.CALIBRATION)["pixels"]
    heads: dict[str, tuple[Graphs, Manifest]] = {"": (network, manifest)}
    if isinstance(network, SimilarityNetwork) and network.matcher:
        heads[MATCHER] = MatcherGraphs(network), matcher_manifest(manifest)
    trained = {prefix: _masks(*head, groups[0]) for prefix, head in heads.items()}
    fold_batch_norms(network, lambda: _masks(network, manifest, groups[0][:2]))
    stored = {k: (v.half() if v.is_floating_point() else v).contiguous() for k, v in network.stored_state().items()}
    network.load_stored_state(stored)
    expected = {prefix: _masks(*head, groups[0]) for prefix, head in heads.items()}
    for prefix in heads:
        if not (rounding := (expected[prefix] - trained[prefix]).abs().mean().item()) <= _ROUNDING_TOLERANCE:
            raise BundleError(f"{run}: storing its weights in FP16 changes the masks by {rounding:.4f}")

    with replacing_folder(out) as folder:
        (folder / WEIGHTS).write_bytes(save(stored))
        (folder / RECIPE).write_bytes(msgspec.json.format(msgspec.json.encode(recipe)))
        sources = {WEIGHTS: folder / WEIGHTS} | {name: fetch(download) for name, download in downloads.items()}
        for prefix, head in heads.items():
            for name, model in trace(*head, groups[0]).items():
                (folder / f"{prefix}{name}.onnx").write_bytes(share_weights(model, sources).SerializeToString())
        _write_manifest(folder, manifest)
        bundle = open_bundle(folder)
        parts = filter(None, (bundle, bundle.matcher))
        difference = float(np.max([_check_and_calibrate(part, groups, expected[part.prefix]) for part in parts]))
        if not difference <= _TOLERANCE:
            raise BundleError(f"{run}: the ONNX masks differ from PyTorch's by {difference:.4f}")
        _write_manifest(folder, manifest)
    with suppress(OSError):  # a read-only run exports too
        (run / _EXPORTED).write_text("\n".join([*exported, open_bundle(out).digest, ""]))
    return difference


def _check_and_calibrate(bundle: Bundle, groups: Tensor, expected: Tensor) -> float:
    """Write the INT8 ranges, and return how far the graphs' masks are from the expected ones."""
    graphs = load_graphs(bundle)
    masks = np.concatenate([values["mask"] for values in run_graphs(graphs, bundle.manifest, groups[0].numpy())])
    ranges = measure_ranges(graphs, bundle.manifest, list(groups.numpy()))
    (bundle.folder / f"{bundle.prefix}{RANGES}").write_bytes(msgspec.json.encode(ranges))
    return float(np.abs(masks - expected.numpy()).mean())


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    paths = sorted(path for path in folder.iterdir() if path.name != MANIFEST)
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    encoded = msgspec.json.encode(msgspec.structs.replace(manifest, files=files))
    (folder / MANIFEST).write_bytes(msgspec.json.format(encoded) + b"\n")


@torch.no_grad()
def _masks(network: Graphs, manifest: Manifest, pixels: Tensor) -> Tensor:
    """A group's masks, each picture against the whole group, as `run_graphs` decodes it."""
    summaries, *features = Encoder(network)(pixels)
    bank = Bank(network)(*map(torch.from_numpy, pad_bank(list(summaries.numpy()), manifest).values()))
    weights = torch.from_numpy(reference_weights(len(pixels), range(len(pixels)), manifest))
    mask: Tensor = Decoder(network, len(features))(*features, *bank, weights)[0]
    return mask
