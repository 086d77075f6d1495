"""What `--video` and `--camera` name, and how OpenCV opens it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cv2

from cafcn_deploy.errors import InputError

OPEN_TIMEOUT_MS, READ_TIMEOUT_MS = 10_000, 5_000
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_CSI = re.compile(r"csi:?([0-9]*)", re.IGNORECASE)
_TO_APPSINK = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "url", "device", "pipeline"]
    label: str
    """The only name that may be shown or written."""
    target: str | int = field(repr=False)
    size: tuple[int, int] | None = None
    fps: float | None = None
    """The most frames a second to take."""

    def open(self) -> cv2.VideoCapture:
        """The back end is always named: left to choose, OpenCV tries others, whose errors quote the URL."""
        silence_opencv(holds_secret=self.kind in ("url", "pipeline") and self.target != self.label)
        if isinstance(self.target, int) or self.kind == "device":
            return self._open_device()
        if self.kind == "pipeline":
            return cv2.VideoCapture(self.target, cv2.CAP_GSTREAMER)
        settings = []
        if self.kind == "url":
            settings = [
                *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, OPEN_TIMEOUT_MS),
                *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, READ_TIMEOUT_MS),
                # Each further decoding thread holds one frame back.
                *(() if "OPENCV_FFMPEG_THREADS" in os.environ else (cv2.CAP_PROP_N_THREADS, 1)),
            ]
        capture = cv2.VideoCapture(self.target, cv2.CAP_FFMPEG, settings)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        return capture

    def _open_device(self) -> cv2.VideoCapture:
        capture = cv2.VideoCapture(self.target, cv2.CAP_V4L2 if _has_backend(cv2.CAP_V4L2) else cv2.CAP_ANY)
        if self.size:
            # Uncompressed, USB 2 carries 720p at only 10 frames a second.
            capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, self.size[0])
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self.size[1])
        if self.fps:
            capture.set(cv2.CAP_PROP_FPS, self.fps)
        return capture


def video_source(text: str, fps: float | None = None) -> Source:
    if _URL.match(text):
        return Source("url", redact(text), _encodable(text, redact(text)), fps=fps)
    if not os.path.exists(text):  # noqa: PTH110 (`Path.exists` raises on a long name, quoting it)
        raise InputError(f"{redact(text) if ':' in text else text}: no such file")
    if (path := Path(text)).is_dir():
        raise InputError(f"{text}: is a folder; give a video file, or use --group for photos")
    if path.is_char_device():
        return Source("device", text, opencv_path(path), fps=fps)
    return Source("file", text, opencv_path(path), fps=fps)


def camera_source(text: str, size: tuple[int, int] | None = None, fps: float | None = None) -> Source:
    if re.fullmatch(r"[0-9]{1,3}", text):
        return Source("device", f"camera {text}", int(text), size, fps)
    if text.startswith("/dev/"):
        return Source("device", text, opencv_path(Path(text)), size, fps)
    if _URL.match(text):
        return video_source(text, fps)
    if csi := _CSI.fullmatch(text):
        label, pipeline = f"CSI camera {csi[1] or 0}", csi_pipeline(int(csi[1] or 0), size or (1280, 720), fps or 30)
    elif element := re.match(r"\s*(\w+)[^!]*!", text):
        label = f"{element[1]} pipeline"  # its properties may hold a password
        pipeline = text if "appsink" in text else f"{text} ! {_TO_APPSINK}"
    else:
        raise InputError("--camera takes a number, a /dev path, csi, csi:N or a GStreamer pipeline")
    if not _has_backend(cv2.CAP_GSTREAMER):
        raise InputError(
            f"{label}: this OpenCV has no GStreamer, as pip's never does; uninstall opencv-python-headless, "
            "and use the system's (JetPack's on a Jetson) from a venv made with --system-site-packages"
        )
    return Source("pipeline", label, _encodable(pipeline, label), size if csi else None, fps)


def csi_pipeline(sensor: int, size: tuple[int, int], fps: float) -> str:
    caps = f"video/x-raw(memory:NVMM),width={size[0]},height={size[1]},framerate={max(1, round(fps))}/1"
    return f"nvarguscamerasrc sensor-id={sensor} ! {caps} ! nvvidconv ! video/x-raw,format=BGRx ! {_TO_APPSINK}"


def redact(url: str) -> str:
    """The URL without its user, its password and its parameters. People paste passwords unescaped."""
    scheme = found[0] if (found := _URL.match(url)) else ""
    before, _, rest = url[len(scheme) :].rpartition("@")
    if re.search(r"[?=]", before):  # the @ may be part of a parameter's value, and so may what follows
        return f"{scheme}..."
    shown, *hidden = re.split(r"[?#;&=\s]", rest, maxsplit=1)
    return scheme + shown + ("..." if hidden else "")


def opencv_path(path: Path) -> str:
    """Absolute, so that FFmpeg cannot read a colon in the name as a protocol."""
    return _encodable(str(path.absolute()), str(path))


def silence_opencv(holds_secret: bool = False) -> None:
    """OpenCV, FFmpeg and GStreamer quote URLs in their logs. Those can be asked for unless there is a secret."""
    os.environ.setdefault("OPENCV_FFMPEG_IS_THREAD_SAFE", "1")  # else one dead camera blocks every other `open`
    if holds_secret:
        os.environ.pop("OPENCV_FFMPEG_DEBUG", None)
        os.environ.pop("GST_DEBUG", None)
    if holds_secret or "OPENCV_FFMPEG_LOGLEVEL" not in os.environ:
        os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
    if holds_secret or "OPENCV_LOG_LEVEL" not in os.environ:
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it moved in OpenCV 4.13


def _encodable(text: str, label: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{label}: OpenCV cannot open a name that is not valid UTF-8") from None
    return text


def _has_backend(backend: int) -> bool:
    return bool(cv2.videoio_registry.hasBackend(backend))
