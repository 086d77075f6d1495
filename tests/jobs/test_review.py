"""The review page, contact sheets and overlays: what a person looks at."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import compose
import numpy as np
import pytest
from PIL import Image
from skimage import data

from cafcn_deploy import Output, PhotoJob
from cafcn_deploy.outputs.render import colour_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "<img src=x onerror=alert(1)>&amp;{script}\"'"
# Opens the page in a frame and uses it as a person would, since the page's own policy lets no other script in.
DRIVER = """<iframe src="out/review.html" width="1100" height="900"></iframe><pre id="seen"></pre><script>
onload = async () => {
  const page = frames[0].document, seen = {};
  const shown = () => [...page.querySelectorAll("figure")]
    .filter((f) => f.offsetParent).map((f) => f.querySelector(".name").textContent);
  const set = (id, value, event) => {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event(event));
  };
  seen.titles = [...page.querySelectorAll("h2 bdi")].map((title) => title.textContent);
  seen.widths = [...page.images].map((image) => image.naturalWidth);
  seen.grouped = shown();
  set("order", "together", "change"); seen.together = shown();
  set("state", "absent", "change"); seen.absent = shown();
  set("state", "", "change"); set("order", "group", "change"); set("search", "ROCKET", "input");
  seen.searched = shown();
  document.getElementById("seen").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_review_page_in_a_browser(predictor, cups, tmp_path):
    shutil.copytree(cups, tmp_path / "root/mixed")
    shutil.copytree(cups, tmp_path / "root" / HOSTILE, ignore=shutil.ignore_patterns("[1238]*"))
    shutil.copy(cups / "7-gravel.jpg", tmp_path / "root" / HOSTILE / os.fsdecode(b"caf\xe9.jpg"))
    (tmp_path / "root/mixed/<b>empty.jpg").touch()
    PhotoJob(tmp_path / "root", Output(tmp_path / "out", "review"), subfolders=True).run(predictor)
    shutil.rmtree(tmp_path / "root")
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --allow-file-access-from-files --virtual-time-budget=3000 --window-size=1200,1000 --dump-dom"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *flags.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", tmp_path / "driver.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search(r'<pre id="seen">(.*?)</pre>', dom, re.DOTALL)[1]))
    assert seen["titles"] == ["mixed", HOSTILE] and seen["widths"] == [192] * 13
    assert seen["grouped"][:2] == seen["together"][:2] == ["mixed/<b>empty.jpg", "mixed/8-no-cup.jpg"]
    assert sorted(seen["grouped"]) == sorted(seen["together"]) and f"{HOSTILE}/caf\\udce9.jpg" in seen["grouped"]
    assert seen["absent"] == ["mixed/8-no-cup.jpg"]
    assert seen["searched"] == ["mixed/4-rocket.jpg", f"{HOSTILE}/4-rocket.jpg"]


def test_overlays_and_sheets_show_colours_and_names(predictor, views, tmp_path):
    (tmp_path / "photos").mkdir()
    picture, masks = compose.compose(data.gravel, [("cat", 350, 200, 200, 5), ("cup", 120, 160, 200, 0)])

    def run(photo, cup):
        picture.save(tmp_path / "photos" / photo)
        output = Output(tmp_path / "out", "overlay,sheet", overwrite=True)
        PhotoJob(tmp_path / "photos", output, {cup: views["cup"], "cat": views["cat"]}).run(predictor)
        (tmp_path / "photos" / photo).unlink()
        return [
            np.asarray(Image.open(next((tmp_path / "out" / name).iterdir())), int) for name in ("overlays", "sheets")
        ]

    (overlay, sheet), (renamed_overlay, renamed_sheet) = run("a.png", "cup"), run("other.png", "coffee mug")
    tint = (overlay - 0.6 * np.asarray(picture)) / 0.4
    for index, name in enumerate(["cup", "cat"]):
        assert np.abs(np.median(tint[np.asarray(masks[name]) > 127], axis=0) - colour_of(index)).max() < 20
    rows, columns = np.nonzero(np.abs(overlay - renamed_overlay).max(-1) > 60)
    assert rows.max() < masks["cup"].getbbox()[1] + 20 and columns.max() < 200
    changed = np.abs(sheet - renamed_sheet).max(-1) > 60
    assert changed[:20].any() and changed[-20:].any() and not changed[32:176].any()
