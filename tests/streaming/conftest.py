import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

RTSP_SERVER = ["/usr/bin/python3", str(Path(__file__).with_name("rtsp_server.py"))]


def wait_for(condition, what):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


class Running:
    """The real command, left running."""

    def __init__(self, folder, arguments, **options):
        self.out, self._log = folder / "out", folder / "log"
        command = [sys.executable, "-m", "cafcn_deploy", "run", "--out", self.out, *arguments]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def results(self):
        try:
            return [json.loads(line) for line in (self.out / "results.jsonl").read_text().split("\n")[:-1]]
        except FileNotFoundError:
            return []

    def until(self, condition):
        def check():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_for(check, "the command")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        status = self.process.wait(60)
        assert "Traceback" not in self.log, self.log
        return status


@pytest.fixture
def start(tmp_path, predictor):
    """`predictor` has built the engine."""
    started = []

    def run(*arguments, **options):
        started.append(Running(tmp_path, arguments, **options))
        return started[-1]

    yield run
    for running in started:
        running.process.kill()
        running.process.wait()


@pytest.fixture(scope="session")
def until():
    return lambda condition: wait_for(condition, "a condition")


class RtspCamera:
    password, port, process = "hunter2secret", 0, None

    @property
    def url(self):
        return f"rtsp://admin:{self.password}@127.0.0.1:{self.port}/line"

    def switch_on(self, width=320, height=240):
        arguments = [str(value) for value in (self.port, width, height, "admin", self.password)]
        self.process = subprocess.Popen([*RTSP_SERVER, *arguments], stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="session")
def _has_rtsp_server():
    if not Path(RTSP_SERVER[0]).exists() or subprocess.run(RTSP_SERVER, capture_output=True).returncode:
        pytest.skip("needs python3-gi, gir1.2-gst-rtsp-server-1.0 and GStreamer's base and good plugins")


@pytest.fixture
def rtsp(_has_rtsp_server):
    camera = RtspCamera()
    camera.switch_on()
    yield camera
    camera.kill()


@pytest.fixture(scope="session")
def photos(cups):
    return [np.asarray(Image.open(path).resize((320, 240))) for path in sorted(cups.glob("*.jpg"))]


@pytest.fixture(scope="session")
def write_video():
    def write(path, frames, fps=30, codec="mp4v"):
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, frames[0].shape[1::-1])
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        return path

    return write


@pytest.fixture(scope="session")
def read_video():
    def read(path):
        capture, frames = cv2.VideoCapture(str(path)), []
        while (frame := capture.read()[1]) is not None:
            frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        return frames

    return read


@pytest.fixture(scope="session")
def frames(photos):
    """Three slow pans, with cuts between them."""
    return [np.roll(photos[scene], 2 * shift, axis=1) for scene in (1, 5, 7) for shift in range(12)]


@pytest.fixture(scope="session")
def video(tmp_path_factory, write_video, frames):
    return write_video(tmp_path_factory.mktemp("video") / "pans.mp4", frames)
