"""A Predictor inside a program that runs for a long time, with threads and workers of its own."""

import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from cafcn_deploy import Failure, InputError, Predictor


@pytest.fixture(scope="module")
def photos(cups):
    return [np.asarray(Image.open(path)) for path in sorted(cups.iterdir())]


def test_closing_while_another_thread_predicts_ends_that_call(photos):
    predictor, started = Predictor(threads=2), threading.Event()

    def work():
        while True:
            predictor.predict(photos[:2])
            started.set()
            predictor.predict(photos * 50)

    with ThreadPoolExecutor(1) as other:
        future = other.submit(work)
        assert started.wait(60)
        predictor.close()
        with pytest.raises(InputError, match="closed"):
            future.result(60)


@pytest.mark.parametrize("ending", ["leave", "close"])
def test_a_stream_on_a_quiet_source_can_be_ended(photos, ending):
    wake = threading.Event()

    def quiet():
        yield photos[0]
        wake.wait(60)
        wake.set()

    with Predictor(threads=1) as predictor:
        next(stream := predictor.stream(quiet(), ahead=2))
        if ending == "leave":
            stream.close()
        else:
            predictor.close()
            with pytest.raises(InputError, match="closed"):
                next(stream)
        assert not wake.is_set()
        wake.set()


FORKING = """
import multiprocessing, sys
from cafcn_deploy import CafcnError, Predictor
predictor = Predictor()
predictor.predict(sys.argv[1])
def work():
    try:
        predictor.predict(sys.argv[1])
    except CafcnError as error:
        print(error, flush=True)
    predictor.close()
worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
worker.start()
worker.join(60)
print(worker.exitcode, len(predictor.predict(sys.argv[1])))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_worker_is_told_at_once_and_the_parent_goes_on(predictor, cups):
    done = subprocess.run([sys.executable, "-c", FORKING, cups], capture_output=True, text=True, check=True)
    assert "do not survive a fork" in done.stdout and done.stdout.endswith("0 8\n")


def test_a_generator_may_reuse_its_buffer(predictor, photos):
    def reusing():
        buffer = np.empty_like(photos[0])
        for photo in photos:
            buffer[...] = photo
            yield buffer

    assert [r.as_record() for r in predictor.predict(reusing())] == [r.as_record() for r in predictor.predict(photos)]


def test_references_from_another_predictor_are_refused(predictor, photos):
    with Predictor(threads=1) as other, pytest.raises(InputError, match="another Predictor"):
        other.predict(photos, predictor.encode_references(photos[:1]))


def test_reading_the_measures_keeps_no_full_size_mask(predictor, photos):
    results = predictor.predict([np.asarray(Image.fromarray(photo).resize((2000, 1500))) for photo in photos[1:4]])
    tracemalloc.start()
    assert all(result.as_record()["present"] for result in results)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 100_000


def test_a_bad_photo_can_be_reported_while_the_rest_are_done(predictor, cups):
    files = [path.read_bytes() for path in sorted(cups.iterdir())[:3]]
    first, bad, *rest = predictor.predict([files[0], files[1][:500], files[1], bytearray(files[2])], errors="report")
    assert isinstance(bad, Failure) and bad.name == "1" and "photo 1" in bad.as_record()["error"]
    for result, expected in zip([first, *rest], predictor.predict(sorted(cups.iterdir())[:3]), strict=True):
        assert np.array_equal(result.mask, expected.mask)
