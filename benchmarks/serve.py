"""The speed and stamina of `serve`, and how soon the live view follows a box. All over loopback, client included.

    python benchmarks/serve.py [speed] [soak] [drag] [--photos N] [--requests N] [--drags N] [MODEL OPTIONS]

speed  photos a second, against `run --groups` on the same files. Start-up is left out of both.
soak   mixed good and bad requests from 32 clients: the statuses, and the memory after the first fifth and at the end.
drag   from letting go of the mouse to the first picture with that thing in it, on a 720p camera. It needs Chromium.
"""

import argparse
import http.client
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from stream import CUPS, camera
from urllib3 import encode_multipart_formdata

COMMAND = [sys.executable, "-m", "cafcn_deploy"]
PHOTOS = [("photos", path.name, path.read_bytes()) for path in sorted(CUPS.glob("*.jpg"))]
FORM = {"Content-Type": "multipart/form-data; boundary=cut-here"}
TIME_THE_DRAG = """(id) => {
    const canvas = document.querySelector("canvas");
    window.lag = new Promise((done) => canvas.addEventListener("pointerup", ({ timeStamp }) => {
        const check = () => canvas.dataset.objects === id && done(performance.now() - timeStamp);
        new MutationObserver(check).observe(canvas, { attributes: true });
    }, { once: true }));
}"""


def form(*fields):
    """Each field is (name, text) or (name, file name, bytes)."""
    named = [(name, tuple(rest) if len(rest) > 1 else rest[0]) for name, *rest in fields]
    return encode_multipart_formdata(named, "cut-here")[0]


@contextmanager
def started(*words):
    """Yields the command's process and the address that it prints."""
    with subprocess.Popen([*COMMAND, *map(str, words)], stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"(?:Preview:|Serving .* at) (http\S+)", log)):
                log += process.stderr.readline() or sys.exit(log)
            yield process, found[1]
        finally:
            process.terminate()


def send_all(url, requests, clients):
    """Each request is (method, path, body). Yields each one's status and body, in order."""
    own = threading.local()

    def send(request):
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
        own.connection.request(*request, FORM)
        response = own.connection.getresponse()
        return response.status, response.read()

    with ThreadPoolExecutor(clients) as pool:
        yield from pool.map(send, requests)


def speed(folder, options, model):
    groups = options.photos // len(PHOTOS)
    for index in range(groups):
        shutil.copytree(CUPS, folder / f"groups/{index}")
    cases = {
        "groups of eight": ([], [form(*PHOTOS)] * groups),
        "one photo a request, with references": (["--reference", CUPS], [form(photo) for photo in PHOTOS] * groups),
    }
    for index, (case, (references, bodies)) in enumerate(cases.items()):
        with started("serve", "--port", 0, "--objects", folder / "objects", *references, *model) as (_, url):
            requests = [("POST", "/v1/predict", body) for body in bodies]
            list(send_all(url, requests[:8], 8))
            began = time.perf_counter()
            count = sum(len(json.loads(body)["results"]) for _, body in send_all(url, requests, 8))
            served = count / (time.perf_counter() - began)
        ran = run_rate("--groups", folder / "groups", "--out", folder / f"out-{index}", *references, *model)
        print(f"{case}: serve {served:.0f} photos a second, run {ran:.0f}: {served / ran:.0%}")


def run_rate(*words):
    """From the first line of results to the last."""
    command = [*COMMAND, "run", "--stdout", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        times = [time.perf_counter() for _ in process.stdout]
    # Lines come in bursts, and the first burst's photos were done before the clock began.
    later = [moment for moment in times if moment > times[0] + 0.002]
    return len(later) / (times[-1] - times[0])


def soak(folder, options, model):
    photo, cup = PHOTOS[3], ("object", "cup")
    kinds = [  # the weight, the right statuses and the request
        (20, {200}, ("POST", "/v1/predict", form(photo, cup))),
        (15, {200}, ("POST", "/v1/predict", form(*PHOTOS[1:3]))),
        (10, {200}, ("POST", "/v1/predict", form(photo, ("photos", "half.jpg", photo[2][:5000])))),
        (10, {200}, ("POST", "/v1/predict", form(("photos", "noise.jpg", random.Random(0).randbytes(9000))))),
        (2, {200, 201}, ("PUT", "/v1/objects/other", form(photo, ("boxes", "37,73,165,157")))),
        (2, {204, 404}, ("DELETE", "/v1/objects/other", None)),
        (3, {400}, ("PUT", "/v1/objects/cup", form(("photos", "empty.jpg", b"")))),
        (6, {400}, ("POST", "/v1/predict", form(photo)[:-500])),
        (6, {400}, ("POST", "/v1/predict", form(("photos", "photo.jpg")))),
        (6, {404}, ("POST", "/v1/predict", form(photo, ("object", "nothing")))),
        (2, {413}, ("POST", "/v1/predict", form(*[("photos", "a", b"")] * 300))),
        (1, {413}, ("POST", "/v1/predict", form(("photos", "large.jpg", bytes(5_000_000))))),
        (5, {404}, ("GET", "/nowhere", None)),
        (8, {200}, ("GET", "/health", None)),
        (4, {200}, ("GET", "/metrics", None)),
    ]
    chosen = random.Random(0).choices(kinds, [kind[0] for kind in kinds], k=options.requests)
    with started("serve", "--port", 0, "--objects", folder / "objects", "--max-upload-mb", 4, *model) as (process, url):
        list(send_all(url, [("PUT", "/v1/objects/cup", form(*PHOTOS[:4]))], 1))
        statuses, wrong, memory, began = Counter(), 0, [], time.perf_counter()
        answers = send_all(url, [request for _, _, request in chosen], 32)
        for count, ((_, right, _), (status, body)) in enumerate(zip(chosen, answers, strict=True), start=1):
            statuses[status] += 1
            wrong += status not in right and not (status == 503 and b"busy" in body)
            if count in (len(chosen) // 5, len(chosen)):
                memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    print(f"{len(chosen)} requests in {time.perf_counter() - began:.0f} s: {dict(sorted(statuses.items()))}")
    print(f"{wrong} wrong; memory {memory[0]:.0f} MB, then {memory[1]:.0f} MB: {memory[1] / memory[0] - 1:+.1%}")


def drag(folder, options, model):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with (
        camera((1280, 720), 30) as source,
        started("run", "--video", source, "--preview-port", 0, "--out", folder / "out", *model) as (_, url),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        page, lags = browser.new_page(), []
        page.goto(url)
        page.wait_for_selector("canvas[data-picture]", timeout=600_000)
        page.wait_for_timeout(3000)
        place = page.locator("canvas").bounding_box()
        for index in range(options.drags):
            number = int(page.locator("canvas").get_attribute("data-picture").rpartition("-")[2])
            left = min((0.62 + number / 300) % 1, 0.64)  # the cup, unless the pan is carrying it over the edge
            page.evaluate(TIME_THE_DRAG, str(index))
            page.mouse.move(place["x"] + left * place["width"], place["y"] + 0.06 * place["height"])
            page.mouse.down()
            page.wait_for_timeout(800)
            page.mouse.move(place["x"] + (left + 0.35) * place["width"], place["y"] + 0.52 * place["height"])
            page.mouse.up()
            lags.append(page.evaluate("window.lag"))
            page.get_by_text("Remove").click()
            page.wait_for_selector("#objects li", state="detached")
    print(f"drag to picture: first {lags[0]:.0f} ms, median {statistics.median(lags):.0f} ms, worst {max(lags):.0f} ms")


if __name__ == "__main__":
    measures = {"speed": speed, "soak": soak, "drag": drag}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--drags", type=int, default=10)
    parsed, rest = parser.parse_known_args()
    for name in [word for word in rest if word in measures] or measures:
        with tempfile.TemporaryDirectory() as scratch:
            measures[name](Path(scratch), parsed, [word for word in rest if word not in measures])
