"""USB cameras and GStreamer pipelines, read with OpenCV."""

import os

import cv2
import numpy as np

from cafcn_deploy.inputs.reader import Decoded, Reader, plausible_rate


class CameraReader(Reader):
    live = True

    def __init__(self, capture: cv2.VideoCapture) -> None:
        self._capture = capture
        self.rate = plausible_rate(capture.get(cv2.CAP_PROP_FPS))

    def read(self) -> Decoded | None:
        try:
            done, pixels = self._capture.read()
        except cv2.error:  # a USB camera's torn JPEG
            return None
        if not done or pixels is None or not pixels.size:
            return None
        rgb = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB)
        return Decoded(np.asarray(rgb, np.uint8), (rgb.shape[1], rgb.shape[0]))

    def close(self) -> None:
        self._capture.release()


def open_device(device: str | int, size: tuple[int, int] | None, fps: float | None) -> CameraReader:
    _silence_opencv()
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2 if has_backend(cv2.CAP_V4L2) else cv2.CAP_ANY)
    if size:
        # Uncompressed, USB 2 carries 720p at only 10 frames a second.
        capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
    if fps:
        capture.set(cv2.CAP_PROP_FPS, fps)
    return CameraReader(capture)


def open_pipeline(pipeline: str) -> CameraReader:
    """The back end is named: left to choose, OpenCV tries others, whose errors quote the pipeline."""
    _silence_opencv(holds_secret=True)
    return CameraReader(cv2.VideoCapture(pipeline, cv2.CAP_GSTREAMER))


def has_backend(backend: int) -> bool:
    return bool(cv2.videoio_registry.hasBackend(backend))


def _silence_opencv(holds_secret: bool = False) -> None:
    """OpenCV and GStreamer quote pipelines in their logs. Those can be asked for unless there may be a secret."""
    if holds_secret:
        os.environ.pop("GST_DEBUG", None)
    if holds_secret or "OPENCV_LOG_LEVEL" not in os.environ:
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it moved in OpenCV 4.13
