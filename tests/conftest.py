import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A shell makes its background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Engines are built once for all tests, and never in the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("CAFCN_CACHE", str(folder))
        patch.delenv("CAFCN_TOKEN", raising=False)
        yield folder


@pytest.fixture(scope="session")
def test_data():
    """The public datasets under data/, and the sample files under formats/."""
    if not (folder := os.environ.get("CAFCN_TEST_DATA")):
        pytest.skip("CAFCN_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture(scope="session")
def cups():
    return ROOT / "examples/cups"


@pytest.fixture(scope="session")
def predictor(cache):
    from cafcn_deploy import Predictor

    with Predictor() as opened:
        yield opened


@pytest.fixture(scope="session")
def cli():
    """Runs the real command in a process of its own, and checks its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "cafcn_deploy", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def read_results():
    return lambda out: [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Three labelled groups of six composed photos."""
    import compose
    import numpy as np
    from skimage import data

    root, rng = tmp_path_factory.mktemp("dataset"), np.random.default_rng(0)
    for name in compose.OBJECTS:
        for kind in ("images", "masks"):
            (root / kind / name).mkdir(parents=True)
        for index, background in enumerate([data.grass, data.gravel, data.rocket] * 2):
            place = (name, *rng.integers(70, 130, 2).tolist(), int(rng.integers(80, 120)), int(rng.integers(-20, 20)))
            picture, masks = compose.compose(background, [place], (240, 200))
            picture.save(root / f"images/{name}/{index}.jpg")
            masks[name].save(root / f"masks/{name}/{index}.png")
    return root


@pytest.fixture(scope="session")
def views():
    """Three photos of each of the composed objects."""
    import compose
    from skimage import data

    backgrounds = data.gravel, data.rocket, data.brick
    return {
        name: [compose.compose(b, [(name, 200 + 30 * n, 180, 240, 10 * n)])[0] for n, b in enumerate(backgrounds)]
        for name in compose.OBJECTS
    }


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium. Playwright keeps an event loop running, so it must not outlast a module."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=60_000)
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as launched:
        yield launched
