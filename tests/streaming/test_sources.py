import threading

import cv2
import numpy as np
import pytest

from cafcn_deploy import InputError
from cafcn_deploy.inputs import camera
from cafcn_deploy.inputs.capture import FIRST_PAUSE, LONGEST_PAUSE, Capture
from cafcn_deploy.inputs.sources import Source, camera_source, video_source
from cafcn_deploy.inputs.urls import redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://cam:554/live/secret/1", "rtsp://cam"),
        ("RTSP://admin:se@cret@cam/line", "rtsp://cam"),
        ("rtsp://admin:se@c/r#et@cam/line", "rtsp://..."),
        ("rtsp://admin:sec?ret@cam/line", "rtsp://..."),
        ("rtsp://cam/me@secret/line", "rtsp://..."),
        ("rtsp://admin:secret/line", "rtsp://..."),
        ("http://[::1]:80/video.cgi?user=admin&pwd=secret", "http://[::1]"),
        ("srt://cam:9000?passphrase=secret", "srt://cam"),
        ("rtsp://cam;pwd=secret", "rtsp://..."),
    ],
)
def test_passwords_are_taken_out_of_urls(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    "text", ["admin:secret@cam/line", "10.0.0.9/live/secret", "cam:554/secret", "rtsp:/cam/secret", "'rtsp://a/secret'"]
)
def test_a_mistyped_url_is_not_quoted_either(text):
    with pytest.raises(InputError, match="no such file") as raised:
        video_source(text)
    assert "secret" not in str(raised.value)


def test_a_url_may_be_kept_off_the_command_line(monkeypatch):
    with pytest.raises(InputError, match="DOOR is not set"):
        video_source("env:DOOR")
    monkeypatch.setenv("DOOR", "rtsp://admin:secret@cam/line")
    assert camera_source("env:DOOR") == video_source("rtsp://admin:secret@cam/line")


def test_cameras_are_told_apart(monkeypatch):
    monkeypatch.setattr(camera, "has_backend", lambda _: True)
    assert camera_source("2").target == 2
    assert camera_source("/dev/video2").kind == "device"
    csi = camera_source("csi:1", (1920, 1080), 60).target
    assert all(part in csi for part in ("sensor-id=1", "width=1920,height=1080,framerate=60/1", "appsink"))
    assert "framerate=30/1" in camera_source("csi", fps=2).target
    pipeline = camera_source("rtspsrc location=rtsp://cam user-pw=secret ! decodebin")
    assert "appsink" in pipeline.target
    assert "secret" not in repr(pipeline)


@pytest.mark.skipif(cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER), reason="this OpenCV has GStreamer")
def test_missing_gstreamer_is_explained():
    with pytest.raises(InputError, match=r"no GStreamer.*--system-site-packages"):
        camera_source("csi")


class Unpluggable:
    """Like a V4L2 camera: after one failed read it reports success again, with a frame that is not new."""

    def __init__(self, reads):
        self.reads = iter(reads)

    def read(self):
        side = next(self.reads, 1)
        return bool(side), np.zeros((side, side, 3), np.uint8) if side else None

    def get(self, _):
        return 0

    def release(self):
        pass


def test_an_unplugged_camera_is_reopened_with_growing_pauses(monkeypatch):
    openings, pauses, stop = iter([[8, 8, 0], *[[0]] * 6, [16]]), [], threading.Event()
    monkeypatch.setattr(Source, "open", lambda _: camera.CameraReader(Unpluggable(next(openings))))
    monkeypatch.setattr(stop, "wait", pauses.append)
    capture = Capture(camera_source("0"), None, stop)
    frames = capture.frames(0)
    assert [len(next(frames).pixels) for _ in range(3)] == [8, 8, 16]
    assert pauses == [min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE) for attempt in range(7)]
    assert [(event.state, event.next_frame) for event in capture.events] == [("offline", 2), ("online", 2)]
