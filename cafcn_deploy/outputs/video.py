"""One source's overlay video: H.264 in MP4, with each frame at its own time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from cafcn_deploy.errors import OutputError
from cafcn_deploy.types import Pixels

LIVE_SECONDS = 600
"""How long each file of a live source is."""
_TICK = Fraction(1, 90_000)
_USUAL_TICKS = 3000
_LONGEST_SIDE = 16_384  # the encoder's limit
# Written in fragments, so that a killed run's file plays. Closing it makes it an ordinary MP4, which seeks faster.
_CONTAINER = {"movflags": "hybrid_fragmented+frag_every_frame+default_base_moof", "flush_packets": "1"}
# The colours are tagged as OpenCV converts them: sRGB, through BT.601's matrix.
_ENCODER = {"preset": "ultrafast", "tune": "zerolatency", "crf": "21", "g": "60"}
_ENCODER |= {"colorspace": "smpte170m", "color_primaries": "bt709", "color_trc": "iec61966-2-1", "color_range": "tv"}


class OverlayVideo:
    """`claim` gives the path for a file that starts at the named frame. A new frame size starts a new file."""

    def __init__(self, claim: Callable[[str], Path], live: bool) -> None:
        self._claim, self._live = claim, live
        self._file: _File | None = None

    def add(self, name: str, overlay: Pixels, seconds: float, pixel_aspect: Fraction | int = 1) -> None:
        file, size = self._file, (overlay.shape[1], overlay.shape[0])
        if file is None or size != file.size or (self._live and seconds - file.start >= LIVE_SECONDS):
            start = seconds if self._live or file else 0  # a recording's overlay keeps the recording's times
            self.close()
            file = self._file = _File(self._claim(name), size, start, Fraction(pixel_aspect))
        file.add(overlay, seconds)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


class _File:
    def __init__(self, path: Path, size: tuple[int, int], start: float, pixel_aspect: Fraction) -> None:
        self.size, self.start, self._path = size, start, path
        self._ticks, self._interval = -1, _USUAL_TICKS
        if max(size) > _LONGEST_SIDE:
            raise OutputError(f"{path}: cannot write a {size[0]}×{size[1]} video")
        with self._writing():
            self._container = av.open(f"file:{path.absolute()}", "w", "mp4", container_options=_CONTAINER)
            self._stream = self._container.add_stream("libx264", 30, dict(_ENCODER))
            # Browsers play only 4:2:0, whose sides are even.
            self._stream.codec_context.width, self._stream.codec_context.height = (side + side % 2 for side in size)
            self._stream.time_base = self._stream.codec_context.time_base = _TICK
            self._stream.codec_context.sample_aspect_ratio = pixel_aspect

    def add(self, overlay: Pixels, seconds: float) -> None:
        ticks = 0 if self._ticks < 0 else max(self._ticks + 1, round((seconds - self.start) / _TICK))
        self._ticks, self._interval = ticks, ticks - self._ticks if ticks else _USUAL_TICKS
        width, height = self.size
        padded = cv2.copyMakeBorder(overlay, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes = np.asarray(cv2.cvtColor(padded, cv2.COLOR_RGB2YUV_I420), np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.pts, frame.time_base = ticks, _TICK
        with self._writing():
            self._mux(frame)

    def close(self) -> None:
        with self._writing(), self._container:
            self._mux(None)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._interval  # a guess, which the next frame's time corrects
            self._container.mux(packet)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise OutputError(f"{self._path}: {error.strerror}") from error
