"""The speed of `run --video`: a 720p file, and a live 720p source at 30 frames a second.

    python benchmarks/stream.py [--soak] [MODEL OPTIONS]

`--soak` instead compares the memory after 1,000 and 100,000 live frames, which takes about ten minutes.
The live source is Motion JPEG over HTTP on loopback, served from this process.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import psutil

CUPS = Path(__file__).parent.parent / "examples/cups"
CUP = 800, 60, 440, 310  # in the first 720p frame
THINGS = CUP, (300, 40, 260, 300), (220, 420, 200, 200), (600, 480, 200, 200)
WARM_UP = 90  # frames; opening a stream queues its first second or two


def pan(size, count):
    scene = cv2.resize(cv2.imread(str(CUPS / "2-astronaut.jpg")), size, interpolation=cv2.INTER_CUBIC)
    return (np.roll(scene, index * size[0] // 300, axis=1) for index in range(count))


@contextmanager
def camera(size, fps):
    pictures = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes() for frame in pan(size, 300)]

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self):
            head = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n"
            with suppress(ConnectionError):
                self.wfile.write(head)
                began = time.perf_counter()
                for number, data in enumerate(itertools.cycle(pictures)):
                    time.sleep(max(0, began + number / fps - time.perf_counter()))
                    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n"
                    self.wfile.write(part % (len(data), data))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def running(video, options):
    """The process, and its results as they come."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "cafcn_deploy", "run", "--video", video, "--out", out, "--stdout", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                yield process, map(json.loads, process.stdout)
            finally:
                process.terminate()
                process.communicate()


def write_720p(folder, count):
    """H.264 if there is an ffmpeg to make it, since it costs more to decode than what OpenCV can write."""
    writer = cv2.VideoWriter(plain := f"{folder}/mpeg4.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
    for frame in pan((1280, 720), count):
        writer.write(frame)
    writer.release()
    if not shutil.which("ffmpeg"):
        return plain, "MPEG-4"
    encode = ["-c:v", "libx264", "-preset", "veryfast", "-b:v", "4M", h264 := f"{folder}/h264.mp4"]
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", plain, *encode], check=True)
    return h264, "H.264"


def following(boxes):
    return [word for box in boxes for word in ("--follow", ",".join(map(str, box)))]


def file_speed(options):
    with tempfile.TemporaryDirectory() as folder:
        video, codec = write_720p(folder, 600)
        others = [word for n in range(3) for word in ("--video", shutil.copy(video, f"{folder}/{n}.mp4"))]
        cases = {
            "rolling bank": [],
            "references": ["--reference", CUPS],
            "references, four sources": ["--reference", CUPS, *others],
            "following": following([CUP]),
        }
        for name, extra in cases.items():
            with running(video, [*options, *extra]) as (_, results):
                times = [time.perf_counter() for _ in results]
            print(f"720p {codec} file, {name}: {(len(times) - 1) / (times[-1] - times[0]):.0f} frames a second")


def live_latency(options, count=600):
    for name, boxes in {"rolling bank": [], "following four things": THINGS}.items():
        with camera((1280, 720), 30) as url, running(url, [*options, *following(boxes)]) as (_, results):
            frames = (result for result in results if result.get("object", "1") == "1")
            seen = [(time.time(), result) for result in itertools.islice(frames, WARM_UP, WARM_UP + count)]
        delays = [1000 * (at - datetime.fromisoformat(result["timestamp"]).timestamp()) for at, result in seen]
        p50, p99 = np.percentile(delays, [50, 99])
        dropped = seen[-1][1]["frame"] - seen[0][1]["frame"] + 1 - len(seen)
        print(f"live 720p, {name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, {dropped} of {len(seen) + dropped} dropped")


def soak(options):
    with camera((320, 240), 300) as url, running(url, options) as (process, results):
        for number, _ in enumerate(itertools.islice(results, 100_000), start=1):
            if number in (1_000, 10_000, 50_000, 100_000):
                memory = psutil.Process(process.pid).memory_info().rss
                print(f"after {number:,} frames: {memory / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--soak", action="store_true")
    arguments, model_options = parser.parse_known_args()
    for measure in [soak] if arguments.soak else [file_speed, live_latency]:
        measure(model_options)
