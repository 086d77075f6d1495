"""What `--video` and `--camera` name, and which reader opens it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import cv2

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs import camera
from cafcn_deploy.inputs.reader import USUAL_RATE, Reader
from cafcn_deploy.inputs.sequence import SequenceReader
from cafcn_deploy.inputs.urls import is_url, redact, resembles_url

_CSI = re.compile(r"csi:?([0-9]*)", re.IGNORECASE)
_FROM_ENVIRONMENT = "env:"  # every user of a machine can read its command lines
_TO_APPSINK = "videoconvert ! video/x-raw,format=BGR ! appsink drop=true max-buffers=1 sync=false"


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "folder", "url", "device", "pipeline"]
    label: str
    """The only name that may be shown or written."""
    target: str | int = field(repr=False)
    size: tuple[int, int] | None = None
    fps: float | None = None
    """The most frames a second to take. For a folder, the rate of its frames."""

    @property
    def path(self) -> Path | None:
        """The file or the folder, if the source is one."""
        return Path(str(self.target)) if self.kind in ("file", "folder") else None

    def open(self) -> Reader:
        if self.kind == "device":
            return camera.open_device(self.target, self.size, self.fps)
        if self.kind == "pipeline":
            return camera.open_pipeline(str(self.target))
        if self.kind == "folder":
            return SequenceReader(Path(str(self.target)), self.fps)
        from cafcn_deploy.inputs.video import VideoReader

        return VideoReader(self.path or str(self.target))


def video_source(text: str, fps: float | None = None) -> Source:
    if text.startswith(_FROM_ENVIRONMENT):
        name = text.removeprefix(_FROM_ENVIRONMENT)
        text = os.environ.get(name, "")
        if not text:
            raise InputError(f"the environment variable {redact(name) if resembles_url(name) else name} is not set")
    if text.lower().startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(urlsplit(text).path)
    elif is_url(text):
        scheme, rest = text.strip().split(":", 1)
        return Source("url", redact(text), f"{scheme.lower()}:{rest}", fps=fps)
    if not os.path.exists(text):  # noqa: PTH110 (`Path.exists` raises on a long name, quoting it)
        if resembles_url(text):
            raise InputError(f"{redact(text)}: no such file; a URL starts with its scheme, such as rtsp://")
        raise InputError(f"{text}: no such file")
    path = Path(text)
    if path.is_char_device():
        return Source("device", text, _for_opencv(text, text), fps=fps)
    return Source("folder" if path.is_dir() else "file", text, text, fps=fps)


def camera_source(text: str, size: tuple[int, int] | None = None, fps: float | None = None) -> Source:
    if re.fullmatch(r"[0-9]{1,3}", text):
        return Source("device", f"camera {text}", int(text), size, fps)
    if text.startswith("/dev/"):
        return Source("device", text, _for_opencv(text, text), size, fps)
    if is_url(text) or text.startswith(_FROM_ENVIRONMENT):
        return video_source(text, fps)
    if csi := _CSI.fullmatch(text):
        # A sensor that is slowed down lengthens its exposure, so a low rate is reached by skipping frames.
        rate = max(fps or USUAL_RATE, USUAL_RATE)
        label, pipeline = f"CSI camera {csi[1] or 0}", csi_pipeline(int(csi[1] or 0), size or (1280, 720), rate)
    elif element := re.match(r"\s*(\w+)(\s[^!]*)?!", text):
        label = f"{element[1]} pipeline"  # its properties may hold a password
        pipeline = text if "appsink" in text else f"{text} ! {_TO_APPSINK}"
    else:
        raise InputError("--camera takes a number, a /dev path, csi, csi:N or a GStreamer pipeline")
    if not camera.has_backend(cv2.CAP_GSTREAMER):
        raise InputError(
            f"{label}: this OpenCV has no GStreamer, as pip's never does; uninstall opencv-python-headless, "
            "and use the system's (JetPack's on a Jetson) from a venv made with --system-site-packages"
        )
    return Source("pipeline", label, _for_opencv(pipeline, label), size if csi else None, fps)


def csi_pipeline(sensor: int, size: tuple[int, int], fps: float) -> str:
    caps = f"video/x-raw(memory:NVMM),width={size[0]},height={size[1]},framerate={round(fps)}/1"
    return f"nvarguscamerasrc sensor-id={sensor} ! {caps} ! nvvidconv ! video/x-raw,format=BGRx ! {_TO_APPSINK}"


def _for_opencv(text: str, label: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{label}: OpenCV cannot open a name that is not valid UTF-8") from None
    return text
