"""Videos as FFmpeg's own command writes them: their times, shapes and ends, and the overlays made from them."""

import functools
import io
import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cafcn_deploy.errors import InputError, OutputError
from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.sources import video_source
from cafcn_deploy.inputs.video import read_frames
from cafcn_deploy.outputs.video import OverlayVideo

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")

SCENE = "-f lavfi -i testsrc2=s=160x120:r=10:d=2"
SOUND = "-f lavfi -i sine=d=3:r=8000"
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 5"


def ffmpeg(arguments, path):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *arguments.split(), path], check=True)
    return path


def probe(path, entries):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_entries", entries, path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def read(source, fps=None):
    """The frames, and the source's capture once it has ended."""
    with Feed([video_source(str(source), fps)]) as feed:
        assert not feed.live
        frames = [frame for (frame,) in feed.steps()]
        (event,) = feed.take_events()
    assert (event.state, event.error) == ("ended", feed.captures[0].failure)
    return frames, feed.captures[0]


def times(frames):
    return [frame.stamp.seconds for frame in frames]


def difference(a, b):
    return np.abs(np.asarray(a, int) - b).mean()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return ffmpeg(f"{SCENE} {H264}", tmp_path_factory.mktemp("video") / "plain.mp4")


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()


def sending(body, content_type="application/octet-stream"):
    """A server that does not say how long its answer is."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    return serving(Handler)


@pytest.fixture
def server(tmp_path):
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        yield url


WHOLE = {
    "sound.mkv": f"{SOUND} {H264}",
    "sound.ts": f"{SOUND} {H264}",
    "sound.flv": f"{SOUND} {H264} -c:a aac",
    "sound.avi": f"{SOUND} {H264} -c:a pcm_s16le",
    "sound.wmv": f"{SOUND} -q:v 2",
    "fragments.mp4": f"{SOUND} {H264} -movflags frag_keyframe+empty_moov",
    "late.mkv": f"{H264} -output_ts_offset 5",
    "late.mp4": f"{H264} -output_ts_offset 5",
    "interlaced.mp4": f"{H264} -vf setfield=tff -flags +ildct+ilme",
    "raw.h264": H264,
    "ten bits.mov": "-c:v prores_ks",
    "full range.avi": "-c:v mjpeg -q:v 2",
    "bt709.mp4": f"{H264} -vf scale=in_color_matrix=bt601:out_color_matrix=bt709 -colorspace bt709",
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_gives_every_frame_at_its_time(tmp_path, plain, name):
    frames, capture = read(ffmpeg(f"{SCENE} {WHOLE[name]}", tmp_path / name))
    assert capture.failure is None
    assert np.diff(times(frames)) == pytest.approx([0.1] * 19, abs=0.002)
    assert frames[0].stamp.seconds < 0.4
    assert difference([frame.pixels for frame in frames], list(read_frames(plain))) < 6


@pytest.mark.parametrize("name", ["sound.mkv", "sound.flv", "sound.avi", "fragments.mp4", "late.mkv", "fast.mp4"])
def test_a_cut_off_file_says_so(tmp_path, name):
    path = ffmpeg(f"{SCENE} {WHOLE.get(name, f'{H264} -movflags faststart')}", tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, capture = read(path)
    assert 0 < len(frames) < 20 and "cut off" in capture.failure
    with pytest.raises(InputError, match="cut off"):
        list(read_frames(path))


def test_joined_streams_keep_their_own_sizes_and_go_forward(tmp_path):
    parts = [ffmpeg(f"{SCENE} {H264} -s {size}", tmp_path / f"{size}.ts") for size in ("160x120", "64x96")]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames, capture = read(tmp_path / "both.ts")
    assert [frame.pixels.shape[:2] for frame in frames] == [(120, 160)] * 20 + [(96, 64)] * 20
    assert times(frames) == pytest.approx(np.arange(40) / 10) and capture.failure is None


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_video_is_read_as_ffmpeg_shows_it(tmp_path, plain, degrees):
    path, data = tmp_path / "turned.mp4", bytearray(plain.read_bytes())
    cos, sin = (round(65536 * value) for value in (np.cos(np.radians(degrees)), np.sin(np.radians(degrees))))
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([cos, sin, 0, -sin, cos], ">i4").tobytes()
    path.write_bytes(data)
    shown = Image.open(ffmpeg(f"-i {path} -frames:v 1", tmp_path / "shown.png"))
    assert difference(next(read_frames(path)), shown) < 3


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_looks_like_its_sdr_copy(tmp_path, transfer):
    Image.new("RGB", (64, 64), (170, 110, 60)).save(tmp_path / "a.png")
    convert = f"zscale=tin=iec61966-2-1:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=203,format=yuv420p10le"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    path = ffmpeg(f"-i {tmp_path}/a.png -vf format=gbrp,{convert} {tags} -c:v ffv1", tmp_path / "a.mkv")
    assert difference(next(read_frames(path)), (170, 110, 60)) < 8


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.m3u8"])
def test_a_recording_at_a_url_is_a_file(tmp_path, server, name):
    path = ffmpeg(f"{SCENE} {H264}", tmp_path / name)
    for url in (f"{server}/{name}?key=secret", path.as_uri()):
        frames, capture = read(url)
        assert (len(frames), capture.failure) == (20, None)
    assert capture.source.path == path


@pytest.mark.parametrize(
    ("options", "live"),
    [
        ("-f mpegts", True),
        ("-f matroska -live 1", True),
        ("-f mp4 -movflags frag_keyframe", True),
        ("-f matroska", False),
        ("-f mp4 -movflags faststart", False),
    ],
)
def test_without_a_length_only_a_finished_file_is_a_recording(tmp_path, options, live):
    with sending(ffmpeg(f"{SCENE} {H264} {options}", tmp_path / "a").read_bytes()) as url:
        if live:
            with Feed([video_source(url)]) as feed:
                assert feed.live
        else:
            frames, capture = read(url)
            assert (len(frames), capture.failure) == (20, None)


def test_motion_jpeg_is_live_and_may_change_size():
    body, sizes = b"", [(64, 48)] * 3 + [(32, 64)] * 3
    for size in sizes:
        Image.new("RGB", size).save(file := io.BytesIO(), "JPEG")
        body += b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (file.tell(), file.getvalue())
    with sending(body, "multipart/x-mixed-replace; boundary=f") as url, Feed([video_source(url)]) as feed:
        frames = feed.captures[0].frames(0)
        assert feed.live and [next(frames).pixels.shape[1::-1] for _ in range(7)] == [*sizes, sizes[0]]
        assert [event.state for event in feed.take_events()] == ["offline", "online"]


def test_urls_are_told_apart_by_their_numbers_alone(tmp_path, server, plain):
    ffmpeg(f"-i {plain} -c copy", tmp_path / "secret.mkv")
    with Feed([video_source(f"{server}/secret.mkv?channel={n}") for n in (1, 2)]) as feed:
        assert [frame.stamp.source for frame in next(feed.steps())] == ["http://127.0.0.1 #0", "http://127.0.0.1 #1"]
    with pytest.raises(InputError, match=r"^http://127.0.0.1: no video came \(Server returned 404") as raised:
        read(f"{server}/live/secret")
    assert raised.value.__cause__ is None and raised.value.__suppress_context__


def test_sound_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.m4a: it holds no video"):
        read(ffmpeg(SOUND, tmp_path / "a.m4a"))


def test_a_folder_of_frames_is_a_video(tmp_path):
    for number in (1, 2, 10):
        Image.new("RGB", (8, 6), (number,) * 3).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_text("broken")
    frames, capture = read(tmp_path, fps=5)
    assert [(frame.stamp.number, frame.pixels[0, 0, 0]) for frame in frames] == [(0, 1), (1, 2), (3, 10)]
    assert times(frames) == [0, 0.2, 0.6] and "3.png" in capture.failure


def test_an_overlay_keeps_times_shape_and_colours(tmp_path):
    seconds, picture = [0, 0.04, 0.07, 1.5, 1.6, 4.0], np.full((51, 81, 3), (200, 90, 30), np.uint8)
    video = OverlayVideo(lambda name: tmp_path / f"{name}.mp4", live=False)
    for number, moment in enumerate(seconds):
        video.add(str(number), picture, moment, Fraction(4, 3))
    video.add("6", picture[:20, :20], 5)
    video.close()
    (stream,) = probe(tmp_path / "0.mp4", "stream")["streams"]
    assert (stream["codec_name"], stream["pix_fmt"], stream["sample_aspect_ratio"]) == ("h264", "yuv420p", "4:3")
    frames, capture = read(tmp_path / "0.mp4")
    assert times(frames) == pytest.approx(seconds) and (capture.failure, capture.pixel_aspect) == (None, Fraction(4, 3))
    assert frames[0].pixels.shape == (52, 82, 3) and difference(frames[0].pixels, picture[0, 0]) < 3
    assert len(list(read_frames(tmp_path / "6.mp4"))) == 1


def test_an_overlay_plays_before_it_is_closed(tmp_path):
    video = OverlayVideo(lambda name: tmp_path / f"{name}.mp4", live=True)
    for number in range(60):
        video.add(str(number), np.full((48, 64, 3), number, np.uint8), 100 + number / 30)
    shutil.copy(tmp_path / "0.mp4", tmp_path / "killed.mp4")
    video.add("later", np.zeros((48, 64, 3), np.uint8), 701)
    video.close()
    assert times(read(tmp_path / "killed.mp4")[0])[:58] == pytest.approx(np.arange(58) / 30)
    assert (tmp_path / "later.mp4").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_an_error_at_once():
    video = OverlayVideo(lambda _: Path("/dev/full"), live=False)
    with pytest.raises(OutputError, match="No space left"):
        for number in range(30):
            video.add("0", np.zeros((48, 64, 3), np.uint8), number / 10)


def test_a_title_that_is_not_utf8_does_not_stop_a_video(tmp_path):
    path = ffmpeg(f"{SCENE} {H264} -metadata title=cafe-title", tmp_path / "tagged.mp4")
    path.write_bytes(path.read_bytes().replace(b"cafe-title", "café-title".encode("latin-1")))
    assert len(list(read_frames(path))) == 20
