"""A bundle from elsewhere is untrusted."""

import hashlib
import json
import os
import shutil

import onnx
import pytest

from cafcn_deploy import BundleError
from cafcn_deploy.bundle import MODELS, open_bundle
from cafcn_deploy.graphs.loading import load_graphs


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(MODELS / "edge", tmp_path / "bundle")


def edit_manifest(folder, **changes):
    keys = json.loads((folder / "manifest.json").read_text())
    changes["files"] = keys["files"] | changes.get("files", {})
    (folder / "manifest.json").write_text(json.dumps(keys | changes))


def test_the_shipped_models_are_whole_and_small():
    for name in ("edge", "large"):
        bundle = open_bundle(name)
        assert sum(len(bundle.read(file)) for file in bundle.manifest.files) < 16e6


@pytest.mark.parametrize("name", ["weights.safetensors", "encoder.onnx", "ranges.json", "manifest.json"])
def test_a_cut_file_is_named(copy, name):
    os.truncate(copy / name, 100)
    with pytest.raises(BundleError, match=name):
        open_bundle(copy)


def test_a_newer_format_is_refused(copy):
    edit_manifest(copy, format=3, unknown_today=True)
    with pytest.raises(BundleError, match="format 3 needs a newer"):
        open_bundle(copy)


@pytest.mark.parametrize("name", ["../secret", "/secret", "a/b"])
def test_the_manifest_cannot_name_outside_files(copy, name):
    edit_manifest(copy, files={name: "0" * 64})
    with pytest.raises(BundleError, match="files"):
        open_bundle(copy)


def test_a_link_out_of_the_bundle_is_refused(copy):
    (copy / "ranges.json").rename(copy.parent / "outside")
    (copy / "ranges.json").symlink_to(copy.parent / "outside")
    with pytest.raises(BundleError, match="outside the bundle"):
        open_bundle(copy)


def test_a_graph_cannot_name_outside_files(copy):
    model = onnx.load(copy / "decoder.onnx", load_external_data=False)
    next(tensor for tensor in model.graph.initializer if tensor.external_data).external_data[0].value = "../secret"
    (copy / "decoder.onnx").write_bytes(data := model.SerializeToString())
    edit_manifest(copy, files={"decoder.onnx": hashlib.sha256(data).hexdigest()})
    with pytest.raises(BundleError, match="not a file of this bundle"):
        load_graphs(open_bundle(copy))


def test_a_backbone_from_a_folder_must_be_the_pinned_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFCN_BACKBONES", str(tmp_path))
    with pytest.raises(BundleError, match=r"facebook/dinov2-small/model\.safetensors: missing"):
        load_graphs(open_bundle("large"))
    (tmp_path / "facebook/dinov2-small").mkdir(parents=True)
    (tmp_path / "facebook/dinov2-small/model.safetensors").write_text("another")
    with pytest.raises(BundleError, match="checksum"):
        load_graphs(open_bundle("large"))


def test_large_masks_the_example_group(cli, cups, tmp_path, read_results):
    cli(
        "run", "--group", cups, "--out", tmp_path, "--model", "large", "--backend", "onnxruntime", "--precision", "fp32"
    )
    records = read_results(tmp_path)
    assert [record["present"] for record in records] == [True] * 7 + [False]
    assert records[3]["area"] == pytest.approx(0.11, abs=0.02)
