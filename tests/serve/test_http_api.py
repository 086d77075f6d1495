import io
import json
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
from PIL import Image
from pycocotools.mask import decode
from web_client import FORM, answer_of, call, connect, encode_form

from cafcn_deploy import Reference

CUP_BOX = (37, 73, 165, 157)  # in 4-rocket.jpg


@contextmanager
def serving(objects, *arguments):
    """Yields the real command's process, its address, and what it has printed."""
    command = [sys.executable, "-m", "cafcn_deploy", "serve", "--port", 0, "--objects", objects, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (\S+) \(", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield process, found[1], log
            process.terminate()
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url(predictor, tmp_path_factory):
    limits = "--max-upload-mb", 1, "--max-photos", 10, "--max-megapixels", 2, "--max-queue", 12, "--threads", 1
    with serving(tmp_path_factory.mktemp("objects"), *limits) as (_, address, _):
        yield address


@pytest.fixture(scope="module")
def files(cups):
    return [("photos", path.name, path.read_bytes()) for path in sorted(cups.glob("*.jpg"))]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def predict(url, fields):
    answer = call(url, "/v1/predict", "POST", fields)
    assert answer.status == 200, answer.body
    return answer.json["results"]


def assert_same(lines, results):
    for line, result in zip(lines, results, strict=True):
        expected = json.loads(json.dumps(result.as_record()))
        assert line == expected | {"name": line["name"], "mask": line["mask"]}
        assert np.array_equal(decode(line["mask"]), result.mask > 127)


def metric(url, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", call(url, "/metrics").body.decode(), re.MULTILINE)[1])


def wait_for_queue(url, length):
    deadline = time.monotonic() + 60
    while metric(url, "cafcn_queue_requests") != length:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def begin_upload(url, body):
    connection = connect(url)
    connection.request("POST", "/v1/predict", body[:100], FORM | {"Content-Length": len(body)})
    return connection


def test_a_group_gets_the_librarys_results_and_a_bad_photo_fails_alone(url, files, predictor, cups):
    bad = [("photos", "half.jpg", files[0][2][:5000]), ("photos", "huge.png", png(Image.new("1", (2000, 1001))))]
    half, *lines, huge = predict(url, [bad[0], *files, bad[1]])
    assert [line["name"] for line in lines] == [name for _, name, _ in files]
    assert_same(lines, predictor.predict(cups))
    assert half["error"].startswith("half.jpg: image file is truncated")
    assert "limit of 2 MP" in huge["error"]
    assert predict(url, [("photos", "a.txt", b"text")]) == [
        {"name": "a.txt", "error": "a.txt: not a photo in a known format"}
    ]
    assert metric(url, 'cafcn_photos_total{outcome="failed"}') >= 3


def test_objects_are_marked_and_compete_as_in_the_library(url, files, predictor, views):
    cats, rocket = [png(view) for view in views["cat"]], files[3]
    mask = Image.new("L", (480, 360))
    mask.paste(255, (37, 73, 202, 230))
    assert call(url, "/v1/objects/cat", "PUT", [("photos", "cat.png", cat) for cat in cats]).status == 201
    for fields, reference in [
        ([("boxes", ",".join(map(str, CUP_BOX)))], Reference(rocket[2], box=CUP_BOX)),
        ([("masks", "any.png", png(mask))], Reference(rocket[2], png(mask))),
        ([("photos", "4-rocket.mask.png", png(mask))], Reference(rocket[2], png(mask))),
    ]:
        assert call(url, "/v1/objects/cup", "PUT", [rocket, *fields]).json["photos"] == ["4-rocket.jpg"]
        lines = predict(url, [files[5], ("object", "cup"), ("object", "cat")])
        assert_same(lines, predictor.predict([files[5][2]], {"cup": [reference], "cat": cats}))
    refused = call(url, "/v1/objects/cup", "PUT", [files[1], ("photos", "half.jpg", rocket[2][:5000])])
    assert (refused.status, refused.json["error"][:9]) == (400, "half.jpg:")
    assert call(url, "/v1/objects/cup").json["photos"] == ["4-rocket.jpg"]


def test_concurrent_requests_run_together_and_each_gets_its_own_answer(url, files):
    call(url, "/v1/objects/cups", "PUT", files[:3])
    requests = [[file, ("photos", "bad", b""), ("object", "cups")] for file in files]
    alone = [predict(url, request) for request in requests]
    with ThreadPoolExecutor(8) as clients:
        for _ in range(20):
            assert list(clients.map(lambda request: predict(url, request), requests)) == alone
            if metric(url, "cafcn_batch_requests_sum") > metric(url, "cafcn_batch_requests_count"):
                return
    pytest.fail("no requests were ever merged")


def test_refusals_name_their_cause(url, files, cups):
    for path, method, body, status, cause in [
        ("/v1/predict", "POST", [("photos", str(cups / "1-table.jpg"))], 400, "no path or URL"),
        ("/v1/predict", "POST", {"photos": [f"{url}/health"]}, 415, "multipart"),
        ("/v1/predict", "POST", [("photo", "a.jpg", b"")], 400, "no field 'photo'"),
        ("/v1/predict", "POST", [], 400, "at least one"),
        ("/v1/predict", "POST", [files[0], ("object", "nothing")], 404, "'nothing'"),
        ("/v1/predict", "POST", [("photos", "a", b"")] * 11, 413, "10 photos"),
        ("/v1/predict", "POST", [("photos", "a", b"")] * 500, 413, "10 photos"),
        ("/v1/predict", "POST", [("photos", "a", bytes(3_000_000))], 413, "1 MB"),
        ("/v1/predict", "GET", None, 405, "Not Allowed"),
        ("/v1/objects/new", "PUT", [files[0], ("boxes", "1,2,nan,4")], 400, "a box is"),
        ("/v1/objects/new", "PUT", [files[0], ("boxes", "900,900,5,5")], 400, "1-table.jpg: the box"),
        ("/v1/objects/new", "PUT", [*files[:2], ("boxes", "1,2,3,4")], 400, "each of the 2"),
        ("/v1/objects/%00", "PUT", files[:1], 400, "printable"),
        ("/v1/objects/new", "DELETE", None, 404, "'new'"),
    ]:
        answer = call(url, path, method, body)
        assert answer.status == status and cause in answer.json["error"], answer
    unstated = iter([encode_form([("photos", "a", bytes(3_000_000))])])
    assert call(url, "/v1/predict", "POST", unstated, FORM).status == 413


def test_damaged_forms_never_fail_the_server(url):
    rng, body = (
        random.Random(0),
        encode_form([("photos", "a.png", png(Image.new("RGB", (8, 8)))), ("boxes", "1,1,4,4")]),
    )
    for _ in range(40):
        damaged = bytearray(body[: rng.choice([len(body), rng.randrange(1, len(body))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        assert call(url, "/v1/objects/fuzzed", "PUT", bytes(damaged), FORM).status in (200, 201, 400)


def test_a_cut_off_form_is_refused_and_not_half_done(url, files):
    body = encode_form(files[:3])
    answer = call(url, "/v1/predict", "POST", body[:-3000], FORM)
    assert answer.status == 400 and "cut off" in answer.json["error"]


def test_a_full_queue_says_busy_and_clients_that_leave_free_it(url, files):
    slow = [begin_upload(url, encode_form(files[:1])) for _ in range(12)]
    wait_for_queue(url, 12)
    busy = call(url, "/v1/predict", "POST", files[:1])
    assert (busy.status, busy.headers["Retry-After"], busy.json["error"][:4]) == (503, "1", "busy")
    assert call(url, "/health").json["limits"]["queue"] == 12
    for connection in slow:
        connection.close()
    wait_for_queue(url, 0)


def test_other_sites_are_refused(url, files):
    for headers in [{"Host": "example.com"}, {"Origin": "http://localhost:1"}, {"Sec-Fetch-Site": "same-site"}]:
        assert call(url, "/v1/predict", "POST", files[:1], headers).status == 403
    assert call(url, "/v1/objects", headers={"Origin": url}).status == 200


def test_sigterm_finishes_a_request_and_objects_survive_it(predictor, files, cups, tmp_path):
    name = "..\\ <b>é"
    path, search = f"/v1/objects/{quote(name)}", [files[5], ("object", name)]
    with serving(tmp_path, "--max-objects", 2) as (process, url, _):
        assert urlsplit(url).hostname == "127.0.0.1"
        statuses = [call(url, one, "PUT", files[1:3]).status for one in (path, "/v1/objects/b", "/v1/objects/c", path)]
        assert statuses == [201, 201, 409, 200]
        assert call(url, "/v1/objects/b", "DELETE").status == 204
        body = encode_form(search)
        accepted = begin_upload(url, body)
        wait_for_queue(url, 1)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            for _ in range(1200):
                socket.create_connection(("127.0.0.1", urlsplit(url).port)).close()
                time.sleep(0.05)
        accepted.send(body[100:])
        before = answer_of(accepted).json
        assert before["results"][0]["present"] and process.wait(60) == 0

    (tmp_path / "damaged.object").write_bytes(b"\x01")
    with serving(tmp_path, "--host", "0.0.0.0", "--reference", cups) as (_, url, log):
        assert "damaged.object: this object is left out" in log
        token = {"Authorization": "Bearer " + re.search(r"Token: (\S+)", log)[1]}
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert {call(url, one, headers=headers).status for one in (path, "/metrics", "/v1/predict")} == {401}
        assert call(url, "/health").json == {"status": "ok"}
        assert [one["name"] for one in call(url, "/v1/objects", headers=token).json["objects"]] == [name, "cups"]
        assert call(url, "/v1/predict", "POST", search, token).json == before
        assert_same(
            call(url, "/v1/predict", "POST", files[7:], token).json["results"], predictor.predict(files[7][2], cups)
        )
        assert call(url, "/v1/objects/cups", "DELETE", headers=token).status == 409


def test_the_manual_describes_the_real_answers_and_works_offline(url, files, browser, cups):
    from playwright.sync_api import expect

    document = call(url, "/openapi.json").json
    assert set(predict(url, files[:1])[0]) == set(document["components"]["schemas"]["Result"]["required"])
    page, fetched = browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url)
    expect(page.locator(".opblock")).to_have_count(7)
    page.locator("#operations-Masks-predict .opblock-summary-control").click()
    page.locator("tr[data-property-name=photos] .json-schema-form-item-add").wait_for()
    if not page.locator("input[type=file]").count():
        page.locator("tr[data-property-name=photos] .json-schema-form-item-add").click()
    for _ in range(10):  # the form takes a moment to settle, and sends a placeholder until it has
        page.wait_for_timeout(500)
        page.locator("input[type=file]").first.set_input_files([])
        page.locator("input[type=file]").first.set_input_files(cups / "4-rocket.jpg")
        page.wait_for_timeout(500)
        with page.expect_response(lambda response: "/v1/predict" in response.url) as answer:
            page.get_by_role("button", name="Execute").click()
        if answer.value.ok:
            break
    expect(page.locator(".live-responses-table")).to_contain_text('"present": true')
    assert all(address.startswith((url, "data:")) for address in fetched)


def test_systemd_accepts_the_units(tmp_path):
    if not Path("/usr/bin/systemd-analyze").exists():
        pytest.skip("needs systemd-analyze")
    units = list((Path(__file__).parents[2] / "deploy").glob("*.service"))
    for unit in units:  # it checks that the program exists
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/cafcn-deploy/bin/cafcn-deploy", sys.executable)
        )
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (len(units), done.returncode) == (2, 0) and "cafcn" not in done.stdout + done.stderr
