import gzip
import itertools
import json
import os
import signal
from datetime import datetime

import pytest

from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.sources import video_source

TALKATIVE = {"OPENCV_FFMPEG_DEBUG": "1", "OPENCV_FFMPEG_LOGLEVEL": "56", "OPENCV_LOG_LEVEL": "VERBOSE"} | {
    "OPENCV_VIDEOIO_DEBUG": "1"
}


def test_a_killed_server_is_rejoined_at_its_new_size(start, rtsp, read_video):
    running = start("--video", rtsp.url, "--save", "overlay", "--stdout", env=os.environ | TALKATIVE)
    running.until(lambda: len(running.results) > 5)
    rtsp.kill()
    running.until(lambda: running.results[-1].get("state") == "offline" and '"offline"' in running.log)
    rtsp.switch_on(160, 128)
    running.until(lambda: "back, at 160×128" in running.log)
    count = len(running.results)
    running.until(lambda: len(running.results) > count + 5)
    assert running.stop() == 0

    videos = [read_video(path) for path in sorted((running.out / "overlays").iterdir())]
    assert [video[0].shape for video in videos] == [(240, 320, 3), (128, 160, 3)]
    kinds = [kind for kind, _ in itertools.groupby(line.get("state") or line["width"] for line in running.results)]
    assert kinds == [320, "offline", "online", 160]
    frames = [line for line in running.results if "frame" in line]
    assert sum(map(len, videos)) == len(frames)
    for key in ("frame", "time", "timestamp"):
        assert (values := [line[key] for line in frames]) == sorted(values)
    assert datetime.fromisoformat(running.results[0]["timestamp"]).tzinfo
    written = [path.read_bytes() for path in running.out.rglob("*") if path.is_file()]
    assert not any(rtsp.password.encode() in data for data in [*written, running.log.encode()])


@pytest.mark.parametrize("fault", ["wrong password", "no server"])
def test_a_source_that_never_opens_fails_without_its_password(cli, predictor, rtsp, tmp_path, fault):
    url = rtsp.url.replace("admin:", "admin:x") if fault == "wrong password" else rtsp.url
    if fault == "no server":
        rtsp.kill()
    done = cli("run", "--video", url, "--out", tmp_path, status=2, env=os.environ | TALKATIVE)
    assert "rtsp://127.0.0.1: no video came" in done.stderr
    assert rtsp.password not in done.stdout + done.stderr


def history(out):
    texts = [gzip.decompress(path.read_bytes()) for path in sorted(out.glob("results.*.jsonl.gz"))]
    return [json.loads(line) for text in [*texts, (out / "results.jsonl").read_bytes()] for line in text.splitlines()]


def test_rotation_keeps_every_line_and_a_restart_carries_on(start, rtsp):
    options = ["--video", rtsp.url, "--rotate-mb", "0.001", "--stdout", "--save", "mask"]
    printed, masks = [], {}
    for ending in (signal.SIGKILL, signal.SIGINT):
        running = start(*options)
        running.until(lambda running=running: running.log.count('{"name"') > 15)
        running.stop(ending)
        printed += [json.loads(line) for line in running.log.split("\n")[:-1] if line.startswith("{")]
        now = {path.name: path.read_bytes() for path in (running.out / "masks").iterdir()}
        assert now.items() > masks.items()
        masks = now
    lines = history(running.out)
    numbers = [line["frame"] for line in lines]
    assert all(line in lines for line in printed) and numbers == sorted(set(numbers))
    assert (running.out / "results.jsonl").stat().st_size <= 1000 and not (running.out / "earlier").exists()


def test_by_default_only_results_are_written_and_a_limit_drops_the_oldest(start, rtsp):
    running = start("--video", rtsp.url, "--rotate-mb", "0.001", "--keep-rotated", "2")
    running.until(lambda: any(line["frame"] > 40 for line in running.results))
    assert running.stop(signal.SIGINT) == 0
    assert sorted(path.suffix for path in running.out.glob("[!.]*")) == [".gz", ".gz", ".jsonl"]
    assert history(running.out)[0]["frame"] > 0


def test_a_slow_reader_gets_the_newest_frame_and_the_rest_are_counted(rtsp, until):
    with Feed([video_source(rtsp.url)]) as feed:
        steps = filter(None, feed.steps())
        (first,) = next(steps)
        until(lambda: feed.dropped >= first.stamp.number + 10)
        (second,) = next(steps)
        assert second.stamp.number > first.stamp.number + 10
        assert feed.dropped >= second.stamp.number - 1


def test_a_server_that_hangs_counts_as_lost(rtsp, until, monkeypatch):
    monkeypatch.setattr("cafcn_deploy.inputs.video.READ_TIMEOUT", 0.5)
    with Feed([video_source(rtsp.url)]) as feed:
        next(filter(None, feed.steps()))
        rtsp.process.send_signal(signal.SIGSTOP)
        until(lambda: not feed.captures[0].connected)
        rtsp.process.send_signal(signal.SIGCONT)
        assert until(lambda: feed.captures[0].reconnections)


def test_a_file_beside_a_live_source_drops_nothing(start, rtsp, video, frames):
    running = start("--video", video, "--camera", rtsp.url)
    running.until(lambda: any(line["name"] == f"0/{len(frames) - 1:06d}" for line in running.results))
    assert running.stop() == 0
    assert [line["frame"] for line in running.results if line["name"][0] == "0"] == list(range(len(frames)))
    assert any(line["name"][0] == "1" for line in running.results)
