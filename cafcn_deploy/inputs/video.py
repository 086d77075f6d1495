"""Video files and URLs, read with PyAV. Its errors quote the URL, so none of them leaves this module."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.hdr import HLG, PQ, tone_map
from cafcn_deploy.inputs.photos import SIDEWAYS, turn_upright
from cafcn_deploy.inputs.reader import Decoded, Reader, plausible_rate
from cafcn_deploy.types import Pixels

OPEN_TIMEOUT, READ_TIMEOUT = 10.0, 5.0
_LATE_START = 0.25  # seconds by which the picture may start after the sound and still count from 0
_REORDERING, _LONGEST_GAP = 0.5, 10.0  # seconds back or forward, beyond which two streams were joined
_LEAST_STEP = 0.001
_SHORTFALL = 0.5  # seconds by which a whole file may end before its stated length
_STATE_THEIR_LENGTH = ("mov", "matroska", "flv", "asf", "mxf", "hls", "dash")  # FFmpeg estimates that of the others
_BROADCAST = ("mpegts", "mpeg", "hls", "rtsp")  # their clocks may jump, and their counters skip at every join
_FRAGMENTED_BRANDS = ("iso5", "iso6", "dash", "cmf")
# A title in another encoding than UTF-8 must not stop a video. From PyAV 19 on it does not, and the option is gone.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
# The signs of a display matrix's first two rows, and the EXIF orientation that does the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def read_frames(path: str | os.PathLike[str]) -> Iterator[Pixels]:
    """Yield a video file's frames as upright RGB arrays. After the last frame of a damaged one, raise `InputError`."""
    try:
        reader = VideoReader(Path(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    with closing(reader):
        for pixels, _ in reader.frames:
            yield pixels
    if reader.damage:
        raise InputError(f"{path}: {reader.damage}")


class VideoReader(Reader):
    """`target` is a file's path, or a URL."""

    def __init__(self, target: Path | str) -> None:
        self._container = _open(target)
        pictures = [one for one in self._container.streams.video if not one.disposition & one.disposition.attached_pic]
        if not pictures or pictures[0].codec_context is None:
            self._container.close()
            raise InputError("it holds no video that can be decoded")
        self._stream = max(pictures, key=lambda one: bool(one.disposition & one.disposition.default))
        self._format = self._container.format.name.split(",")[0]
        self._has_size = (self._container.size or 0) > 0
        self.live = isinstance(target, str) and not self._is_recording()
        self.rate = plausible_rate(self._stream.guessed_rate or self._stream.average_rate)
        self._set_threads()
        self._converter = VideoReformatter()
        self._count, self._faulty, self._packets, self._reached = 0, False, 0, 0.0
        self.frames = self._frames()

    def read(self) -> Decoded | None:
        for pixels, seconds in self.frames:
            return Decoded(pixels, (pixels.shape[1], pixels.shape[0]), seconds)
        return None

    def close(self) -> None:
        self._container.close()

    def _is_recording(self) -> bool:
        if self._format in ("hls", "dash", "rtsp"):
            return bool(self._container.duration)
        if self._has_size:
            return True
        # Without a length from the server, only a finished file's header tells.
        if self._format == "mov":
            brands = self._container.metadata.get("compatible_brands", "")
            return bool(self._stream.frames) and not any(brand in brands for brand in _FRAGMENTED_BRANDS)
        return self._format == "matroska" and bool(self._container.duration)

    def _set_threads(self) -> None:
        """Each thread that decodes a frame of its own holds the picture back by one."""
        asked = os.environ.get("CAFCN_VIDEO_THREADS", "")
        codec = self._stream.codec_context
        if asked.isdecimal():
            codec.thread_count = int(asked)
        codec.thread_type = "SLICE" if self.live and not asked else "AUTO"

    def _frames(self) -> Iterator[tuple[Pixels, float]]:
        clock = _Clock(self.rate, (self._container.start_time or 0) / av.time_base, self._format in _BROADCAST)
        orientation = 1
        for frame in self._decode():
            if not self._count:
                orientation = _orientation(frame)
                aspect = Fraction(self._stream.sample_aspect_ratio or 1)
                self.pixel_aspect = 1 / aspect if orientation in SIDEWAYS else aspect
            self._count += 1
            # AVI has no presentation times, but its frames come out in step with its decoding times.
            stamp = frame.dts if self._format == "avi" else frame.pts
            yield turn_upright(self._rgb(frame), orientation), clock.tick(self._seconds(stamp))
        if self._faulty or not self._count or self._is_short():
            stated = f" of its {self._stream.frames}" if self._stream.frames > self._count else ""
            self.damage = f"cut off or damaged; {self._count}{stated} frames could be read"

    def _decode(self) -> Iterator[av.VideoFrame]:
        """A damaged packet is passed over. One before the first frame is no fault: recordings start mid-stream."""
        last_frame = time.monotonic()
        for packet in self._demux():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                frames, self._faulty = [], self._faulty or self._count > 0
            for frame in frames:
                self._faulty |= frame.is_corrupt and self._count > 0
                yield frame
                last_frame = time.monotonic()
            if self.live and time.monotonic() - last_frame > 2 * OPEN_TIMEOUT:  # data comes, but no picture
                return

    def _demux(self) -> Iterator[Any]:
        """The picture's packets, then None to drain the decoder. The others show where the file ends."""
        try:
            for packet in self._container.demux(self._stream) if self.live else self._container.demux():
                if not packet.size:
                    continue
                self._faulty |= packet.is_corrupt and self._format not in _BROADCAST
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None:
                    self._reached = max(self._reached, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index == self._stream.index:
                    self._packets += 1
                    yield packet
        except (av.FFmpegError, IndexError):  # PyAV raises the second for a stream that appears midway
            self._faulty |= self._has_size  # a download of unknown size ends with an error too
        yield None

    def _is_short(self) -> bool:
        slack = 2 / self.rate
        if self._format == "avi":  # its header counts frames, those that were dropped included
            return self._reached < (self._seconds(self._stream.frames) or 0) - slack
        if self._format not in _STATE_THEIR_LENGTH or not self._container.duration:
            return False
        # A file trimmed without encoding again lacks packets too, but lasts as long as it says.
        lacks_packets = self._packets < self._stream.frames
        stated: float = self._container.duration / av.time_base
        return self._reached < stated - max(slack, 0 if lacks_packets else _SHORTFALL)

    def _seconds(self, stamp: int | None) -> float | None:
        return None if stamp is None or not self._stream.time_base else float(stamp * self._stream.time_base)

    def _rgb(self, frame: av.VideoFrame) -> Pixels:
        pixels = np.ascontiguousarray(self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray(), np.uint8)
        return tone_map(pixels, frame.color_trc) if frame.color_trc in (PQ, HLG) else pixels


class _Clock:
    """Seconds into a recording, which always go forward, whatever its stamps do."""

    def __init__(self, rate: float, start: float, may_jump: bool) -> None:
        self._interval, self._origin, self._may_jump = 1 / rate, start, may_jump
        self._last: float | None = None

    def tick(self, stamp: float | None) -> float:
        expected = 0.0 if self._last is None else self._last + self._interval
        seconds = expected if stamp is None else stamp - self._origin
        if self._starts_anew(seconds):
            self._origin += seconds - expected
            seconds = expected
        self._last = seconds if self._last is None else max(seconds, self._last + _LEAST_STEP)
        return self._last

    def _starts_anew(self, seconds: float) -> bool:
        if self._last is None:
            return seconds < _LATE_START
        return seconds < self._last - _REORDERING or (self._may_jump and seconds > self._last + _LONGEST_GAP)


def _open(target: Path | str) -> Any:
    try:
        if isinstance(target, Path):
            # Without the protocol, FFmpeg would take a colon in the name for one.
            return av.open(f"file:{target.absolute()}", **_ANY_TAGS)
        # UDP loses packets under load.
        options = {"rtsp_flags": "prefer_tcp"} if target.lower().startswith("rtsp") else {}
        return av.open(target, container_options=options, timeout=(OPEN_TIMEOUT, READ_TIMEOUT), **_ANY_TAGS)
    except (av.FFmpegError, ValueError) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else "not a valid address"
        if isinstance(target, str):
            cause = "no answer" if isinstance(error, av.error.ExitError) else cause
            raise InputError(f"no video came ({cause}); check the address, the user and the password") from None
        if isinstance(error, PermissionError | FileNotFoundError):
            raise InputError(cause) from None
        raise InputError(
            "not a video that can be read; if it is still being copied or recorded, wait until it is whole"
        ) from None


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)
