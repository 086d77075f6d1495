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
    running.until(lambda: "reconnecting" in running.log)
    rtsp.switch_on(160, 128)
    running.until(lambda: "back, at 160×128" in running.log)
    count = len(running.results)
    running.until(lambda: len(running.results) > count + 5)
    assert running.stop() == 0

    videos = [read_video(path) for path in sorted((running.out / "overlays").iterdir())]
    assert [video[0].shape for video in videos] == [(240, 320, 3), (128, 160, 3)]
    assert sum(map(len, videos)) == len(running.results)
    for key in ("frame", "time", "timestamp"):
        assert (values := [line[key] for line in running.results]) == sorted(values)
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


def test_by_default_only_results_are_written_and_they_rotate(start, rtsp):
    running = start("--video", rtsp.url, "--rotate-mb", "0.001")
    running.until(lambda: any(line["frame"] > 40 for line in running.results))
    assert running.stop(signal.SIGINT) == 0
    files = sorted(running.out.glob("[!.]*"))
    assert [path.name for path in files] == ["results.1.jsonl", "results.jsonl"]
    assert all(path.stat().st_size <= 1000 for path in files)
    numbers = [json.loads(line)["frame"] for path in files for line in path.read_text().splitlines()]
    assert numbers == sorted(set(numbers))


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
