import functools
import json
import shutil
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.sources import video_source

pytestmark = pytest.mark.usefixtures("predictor")


def read_all(*paths, fps=None):
    with Feed([video_source(str(path), fps) for path in paths]) as feed:
        return list(feed.steps()), [capture.failure for capture in feed.captures]


@pytest.mark.parametrize("with_references", [False, True])
def test_the_command_and_the_api_agree(
    cli, predictor, video, read_video, read_results, cups, tmp_path, with_references
):
    options = ["--reference", cups] if with_references else []
    done = cli("run", "--video", video, "--out", tmp_path, "--save", "mask", "--stdout", *options)
    assert done.stdout == (tmp_path / "results.jsonl").read_text()
    streamed = predictor.stream(read_video(video), cups if with_references else None)
    for number, (line, result) in enumerate(zip(read_results(tmp_path), streamed, strict=True)):
        assert line.pop("time") == pytest.approx(number / 30, abs=1e-3)
        assert line == json.loads(json.dumps(result.as_record())) | {"source": str(video)}
        assert np.array_equal(Image.open(tmp_path / f"masks/{result.name}.png"), result.mask)


def test_everything_is_saved_on_request_and_moved_aside_by_the_next_run(cli, video, frames, read_video, tmp_path):
    cli("run", "--video", video, "--out", tmp_path, "--save", "mask,overlay,cutout,attention,sheet", "--refine")
    assert [len(list((tmp_path / name).iterdir())) for name in ("masks", "cutouts", "attention")] == [len(frames)] * 3
    assert [frame.shape for frame in read_video(tmp_path / "overlays/000000.mp4")] == [frames[0].shape] * len(frames)
    assert (tmp_path / "sheets/sheet.jpg").exists()
    own_output = cli("run", "--video", tmp_path / "overlays/000000.mp4", "--out", tmp_path, status=2)
    assert "both an input and an output" in own_output.stderr
    cli("run", "--video", video, "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["earlier", "results.jsonl"]
    assert len(list(tmp_path.glob("earlier/*/masks/*"))) == len(frames)


def test_two_files_are_one_group(cli, predictor, video, frames, write_video, read_video, read_results, tmp_path):
    other = write_video(tmp_path / "other.mp4", frames[::-1])
    cli("run", "--video", video, "--video", other, "--out", tmp_path / "out", "--save", "overlay")
    streamed = predictor.stream(zip(read_video(video), read_video(other), strict=True))
    assert [(line["name"], line["score"], line["area"]) for line in read_results(tmp_path / "out")] == [
        (result.name, round(result.score, 4), round(result.area, 6)) for result in streamed
    ]
    assert [len(read_video(tmp_path / f"out/overlays/{view}/000000.mp4")) for view in (0, 1)] == [len(frames)] * 2


def test_files_of_different_rates_and_lengths_meet_by_time(video, frames, write_video, tmp_path):
    steps, failures = read_all(video, write_video(tmp_path / "slow.mp4", frames[:5], fps=10))
    assert [number for number, step in enumerate(steps) if len(step) == 2] == [0, 3, 6, 9, 12]
    assert (len(steps), failures) == (len(frames), [None, None])


@pytest.mark.parametrize(("fps", "count"), [(10, 12), (20, 24), (30, 36), (100, 36)])
def test_fps_thins_a_file(video, fps, count):
    assert len(read_all(video, fps=fps)[0]) == count


@pytest.mark.parametrize(
    ("name", "count", "shape"),
    [("bottle-detection", 1189, (360, 640)), ("car-detection", 377, (432, 768)), ("bottle-rotated", 30, (360, 640))],
)
def test_real_videos_are_read_whole_and_upright(test_data, name, count, shape):
    with Feed([video_source(str(test_data / f"formats/video/{name}.mp4"))]) as feed:
        assert [frame.pixels.shape[:2] for (frame,) in feed.steps()] == [shape] * count
        assert feed.captures[0].failure is None


@pytest.mark.parametrize(("suffix", "codec"), [(".avi", "MJPG"), (".mkv", "mp4v")])
def test_a_cut_off_file_is_told_from_a_whole_one(write_video, frames, tmp_path, suffix, codec):
    path = write_video(tmp_path / f"ü:1%d{suffix}", frames * 2, codec=codec)
    assert read_all(path)[1] == [None]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut off" in read_all(path)[1][0]


def test_a_half_copied_mp4_keeps_its_frames_and_is_reported(cli, test_data, read_results, tmp_path):
    whole = (test_data / "formats/video/car-detection.mp4").read_bytes()
    (tmp_path / "half.mp4").write_bytes(whole[: len(whole) // 4])
    done = cli("run", "--video", tmp_path / "half.mp4", "--out", tmp_path / "out", status=1)
    *lines, last = read_results(tmp_path / "out")
    assert f"{len(lines)} of its 377 frames" in last["error"]
    assert last["error"] in done.stderr


def test_a_file_over_http_ends_and_drops_nothing(video, frames, tmp_path, write_video):
    write_video(tmp_path / "clip.mkv", frames)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        steps, failures = read_all(f"http://127.0.0.1:{server.server_port}/clip.mkv")
        server.shutdown()
    assert (len(steps), failures) == (len(frames), [None])


def test_a_bad_file_gets_one_line_and_spares_the_last_results(cli, video, tmp_path):
    cli("run", "--video", video, "--out", tmp_path)
    before = (tmp_path / "results.jsonl").read_bytes()
    (tmp_path / "bad.mp4").write_bytes(video.read_bytes()[:2000])
    done = cli("run", "--video", tmp_path / "bad.mp4", "--out", tmp_path, status=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert "bad.mp4: not a video" in done.stderr
    assert (tmp_path / "results.jsonl").read_bytes() == before


def test_a_users_own_file_is_not_overwritten(cli, video, tmp_path):
    (tmp_path / "overlays").mkdir()
    mine = shutil.copy(video, tmp_path / "overlays/000000.mp4")
    cli("run", "--video", video, "--out", tmp_path, "--save", "overlay", status=2)
    assert mine.read_bytes() == video.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--video", "gone.mp4"], "gone.mp4: no such file"),
        (["--video", "."], ".: no photos here"),
        (["--video", "a.mp4", "--watch", "."], "give one of"),
        (["--video", "a.mp4", "--fps", "0"], "above 0"),
        (["--video", "a.mp4", "--resume"], "--resume needs"),
        (["--group", ".", "--preview"], "--preview needs"),
        (["--camera", "front"], "--camera takes"),
        (["--camera", "999", "--camera-size", "big"], "WIDTHxHEIGHT"),
        (["--camera", "999"], "camera 999: no picture came"),
        (["--watch", "gone"], "gone: No such file"),
    ],
)
def test_wrong_options_get_one_line_and_write_nothing(cli, tmp_path, arguments, message):
    (line,) = cli("run", *arguments, status=2, cwd=tmp_path).stderr.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())


def test_ctrl_c_leaves_a_playable_video_and_whole_lines(start, frames, write_video, read_video, tmp_path):
    long = write_video(tmp_path / "long.mp4", [frame[:96, :128] for frame in frames] * 100)
    running = start("--video", long, "--save", "overlay")
    running.until(lambda: len(running.results) > 10)
    assert running.stop(signal.SIGINT) == 130
    assert (running.out / "results.jsonl").read_text().endswith("\n")
    assert len(read_video(running.out / "overlays/000000.mp4")) == len(running.results) < 100 * len(frames)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_a_trimmed_mp4_is_not_taken_for_a_cut_off_one(video, frames, tmp_path):
    subprocess.run(["ffmpeg", "-nostdin", "-ss", "0.25", "-i", video, "-c", "copy", tmp_path / "trim.mp4"], check=True)
    steps, failures = read_all(tmp_path / "trim.mp4")
    assert (len(steps) < len(frames) - 2, failures) == (True, [None])


def test_a_file_is_read_past_damage_in_its_middle(test_data, tmp_path):
    data = bytearray((test_data / "formats/video/car-detection.mp4").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 100_000] = bytes(100_000)
    (tmp_path / "damaged.mp4").write_bytes(data)
    with Feed([video_source(str(tmp_path / "damaged.mp4"))]) as feed:
        assert max(frame.stamp.seconds for (frame,) in feed.steps()) > 29
        assert "damaged" in feed.captures[0].failure
