import json
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cafcn_deploy import Predictor
from cafcn_deploy.bundle import check_replaceable, open_bundle
from cafcn_deploy.errors import InputError, OutputError
from cafcn_deploy.inputs.photos import read_picture
from cafcn_training import runs
from cafcn_training.export.bundle import export
from cafcn_training.export.tracing import Bank, Decoder, Encoder
from cafcn_training.recipe import read_recipe
from cafcn_training.train.loop import train


def finish(recipe, dataset, run, **options):
    return list(train(read_recipe(str(recipe), "init" in options), [dataset], run, **options))


def read_log(run):
    return [json.loads(line) for line in (run / runs.LOG).read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(tiny_recipe, dataset, tmp_path_factory):
    finish(tiny_recipe(), dataset, run := tmp_path_factory.mktemp("run"))
    return run


def test_the_loss_falls(trained):
    log = read_log(trained)
    assert log[-1]["step"] == 60
    assert log[-1]["loss"] < 0.85 * log[0]["loss"]
    assert 0 < log[-1]["iou"] <= 1


def test_a_killed_run_resumes_exactly(trained, tiny_recipe, dataset, tmp_path):
    recipe, run = tiny_recipe(), tmp_path / "run"
    command = [sys.executable, "-m", "cafcn_deploy", "train", recipe, "--data", dataset, "--out", run]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        # Step 30 is logged but not saved, so the resumed run must also drop that line.
        while process.poll() is None and not ((log := run / runs.LOG).exists() and '"step": 30' in log.read_text()):
            time.sleep(0.01)
        process.kill()
    assert runs.read_state(run).step in (20, 40)
    finish(recipe, dataset, run)
    resumed, unbroken = (load_file(folder / runs.CHECKPOINT) for folder in (run, trained))
    assert resumed.keys() == unbroken.keys()
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    assert read_log(run) == read_log(trained)


def test_a_run_refuses_another_recipe_and_a_foreign_folder(trained, tiny_recipe, dataset, tmp_path):
    with pytest.raises(InputError, match="another recipe"):
        finish(tiny_recipe(steps=61), dataset, trained)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="other files"):
        finish(tiny_recipe(), dataset, tmp_path)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_barely_began_exports(tiny_recipe, dataset, tmp_path, steps):
    finish(tiny_recipe(), dataset, tmp_path / "run", max_steps=steps)
    assert runs.read_state(tmp_path / "run").step == steps
    assert export(tmp_path / "run", tmp_path / "bundle") < 2e-3


def test_minutes_end_a_run_that_would_take_days(tiny_recipe, dataset, tmp_path):
    last = finish(tiny_recipe(steps=10**7, validate_every=10**7), dataset, tmp_path, minutes=0.03)[-1]
    assert last.done == 1
    assert 1 <= runs.read_state(tmp_path).step == last.step < 10**7


def test_fine_tuning_starts_from_the_shipped_weights(dataset, tmp_path):
    finish("edge", dataset, tmp_path, init="edge", max_steps=1)
    shipped, tuned = (runs.load_network(model)[0].state_dict() for model in ("edge", tmp_path))
    assert all(torch.allclose(tuned[name], shipped[name], atol=1e-3) for name in shipped if "calibration" not in name)
    assert not torch.equal(tuned["saliency.weight"], shipped["saliency.weight"])


def test_fine_tuning_refuses_another_network(tiny_recipe, dataset, tmp_path):
    with pytest.raises(InputError, match="its network is not"):
        finish(tiny_recipe(), dataset, tmp_path, init="edge")


@pytest.mark.skipif(torch.cuda.is_available(), reason="two processes would need two GPUs")
def test_two_processes_train_one_run(trained, tiny_recipe, dataset, tmp_path, monkeypatch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    arguments = ["train", tiny_recipe(), "--data", dataset, "--out", tmp_path, "--max-steps=20", "--minutes=60"]
    done = subprocess.run([sys.executable, *launch, "-m", "cafcn_deploy", *arguments], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    log = read_log(tmp_path)
    assert [line["step"] for line in log] == [10, 20]
    assert log[1]["loss"] < log[0]["loss"] != read_log(trained)[0]["loss"]
    assert runs.read_state(tmp_path).step == 20


def test_export_does_not_replace_a_model_that_another_run_made(trained, tmp_path):
    shutil.copytree(open_bundle("edge").folder, tmp_path / "mine")
    with pytest.raises(OutputError, match="holds another model"):
        export(trained, tmp_path / "mine")
    assert open_bundle(tmp_path / "mine").digest == open_bundle("edge").digest


@torch.no_grad()
def test_the_exported_model_predicts_what_pytorch_does(trained, dataset, tmp_path):
    export(trained, tmp_path / "bundle")
    check_replaceable(tmp_path / "bundle", (trained / "exported.txt").read_text().split())  # by this run's next export
    photos = sorted(next((dataset / "images").iterdir()).iterdir())
    with Predictor(tmp_path / "bundle", backend="onnxruntime", precision="fp32") as predictor:
        masks = [result.small_mask / 255 for result in predictor.predict(photos)]
    network, count = runs.load_network(trained)[0], len(photos)
    summaries, *features = Encoder(network)(torch.tensor(np.stack([read_picture(p, 64).pixels for p in photos])))
    bank = Bank(network)(summaries[None], torch.ones(1, count))
    expected = Decoder(network, len(features))(*features, *bank, 1 - torch.eye(count))[0].numpy()
    differences = [np.abs(mask - wanted).mean() for mask, wanted in zip(masks, expected, strict=True) if mask.any()]
    assert differences
    assert max(differences) < 5e-3
