import http.client
import io
import json
import os
import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"
HOSTILE_NAME = "<img src=x>&amp;"


@pytest.fixture
def previewing(start, write_video, photos, cups, tmp_path):
    """A run that lasts ten minutes, since a file plays at its own speed, and the address of its page."""
    video = write_video(tmp_path / f"{HOSTILE_NAME}.mp4", [photos[5]] * 1200, fps=2)
    running = start("--video", video, "--reference", cups, "--preview", "--preview-port", 0)
    running.until(lambda: len(running.results) > 1)
    return running, re.search(r"Preview: (\S+)", running.log)[1]


def get(url, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", path, headers={"Host": host} if host else {})
    response = connection.getresponse()
    answer = response.status, response.read()
    connection.close()
    return answer


def test_it_serves_loopback_and_only_under_a_loopback_name(previewing):
    running, url = previewing
    assert urlsplit(url).hostname == "127.0.0.1"
    state = json.loads(get(url, "/state.json")[1])
    assert state["views"]["0"] in running.results
    assert Image.open(io.BytesIO(get(url, "/view/0.jpg")[1])).size == (320, 240)
    for host in ("localhost:9000", "[::1]:9000", "127.0.0.1"):
        assert get(url, "/", host)[0] == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com", "["):
        assert {get(url, path, host)[0] for path in ("/", "/state.json", "/view/0.jpg")} == {403}
    for path in ("/view/1.jpg", "/reference/8.jpg", "/../preview.py"):
        assert get(url, path)[0] == 404
    assert running.stop() == 130


def test_a_taken_port_gets_one_line(cli, predictor, video, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("run", "--video", video, "--preview-port", port, "--out", tmp_path, status=2)
    assert f"cannot listen on 127.0.0.1, port {port}" in done.stderr


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_page_in_a_browser(previewing, tmp_path):
    _, url = previewing
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1200,800"]
    command += ["--virtual-time-budget=1000", f"--screenshot={tmp_path / 'page.png'}", "--dump-dom", url]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert len(re.findall(r'<img src="reference/', page)) == 8
    assert int(re.search(r'id="frames">(\d+)<', page)[1]) > 0
    assert re.search(r"<b>(Present|Absent)</b>", page)
    assert "&lt;img src=x&gt;&amp;amp;" in page
    overlay = np.asarray(Image.open(tmp_path / "page.png").convert("L"))[150:550, 100:750]
    assert overlay.std() > 10
