"""One source's overlay video."""

from pathlib import Path

import cv2

from cafcn_deploy.choices import SAVE_FOLDERS
from cafcn_deploy.errors import OutputError
from cafcn_deploy.inputs.sources import opencv_path
from cafcn_deploy.outputs.ledger import OutputFolder
from cafcn_deploy.types import Pixels

LIVE_SECONDS = 600
"""An MP4 plays only once it is closed, so this is the most that a power cut can take."""


class OverlayVideo:
    """Each file is named after its first frame. A new one starts when the frame size changes."""

    def __init__(self, out: OutputFolder, rate: float, live: bool) -> None:
        # MPEG-4 counts time in 16 bits, which a rate with more digits overflows.
        self._out, self._rate = out, max(0.01, round(rate, 2 if rate < 600 else 0))
        self._most_frames = LIVE_SECONDS * rate if live else float("inf")
        self._open: tuple[cv2.VideoWriter, Path] | None = None
        self._size, self._count = (0, 0), 0

    def add(self, name: str, overlay: Pixels) -> None:
        size = overlay.shape[1], overlay.shape[0]
        if self._open is None or size != self._size or self._count >= self._most_frames:
            self.close()
            path = self._out.claim(f"{SAVE_FOLDERS['overlay']}/{name}.mp4")
            # The one encoder that every build of OpenCV has.
            writer = cv2.VideoWriter(
                opencv_path(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), self._rate, size
            )
            if not writer.isOpened():
                raise OutputError(f"{path}: cannot write a {size[0]}×{size[1]} video here")
            self._open, self._size, self._count = (writer, path), size, 0
        self._open[0].write(cv2.cvtColor(overlay, cv2.COLOR_RGB2BGR))
        self._count += 1

    def close(self) -> None:
        if self._open is None:
            return
        (writer, path), self._open = self._open, None
        writer.release()
        # The writer reports no errors, so a full disk shows only here.
        written = cv2.VideoCapture(opencv_path(path), cv2.CAP_FFMPEG)
        count = written.get(cv2.CAP_PROP_FRAME_COUNT)
        written.release()
        if count < self._count:
            raise OutputError(f"{path}: could not be written whole; is the disk full?")
