import socket
import threading

import pytest

from cafcn_deploy import InputError, Output, StreamJob

CUP = (200, 15, 115, 110)  # in the video's first scene


def test_a_steered_run_is_not_replaced_as_a_repeat(predictor, video, read_results, tmp_path):
    def follow(session):
        session.follow("first", CUP)
        session.rename("first", "cup")
        with pytest.raises(InputError, match="nothing called first"):
            session.rename("first", "other")

    StreamJob(video, Output(tmp_path), fps=3).run(predictor, on_session=follow)
    StreamJob(video, Output(tmp_path), fps=3).run(predictor)
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert {line["object"] for line in read_results(earlier)} == {"cup"}


def test_waiting_for_a_camera_ends_at_its_limit_or_on_stop(predictor, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"rtsp://127.0.0.1:{closed.getsockname()[1]}/late"
        with pytest.raises(InputError, match="rtsp://127"):
            StreamJob(url, Output(tmp_path), wait=0.3).run(predictor)
        job = StreamJob(url, Output(tmp_path), wait=float("inf"))
        threading.Timer(0.5, job.stop).start()
        assert job.run(predictor).interrupted
    assert not list(tmp_path.iterdir())
