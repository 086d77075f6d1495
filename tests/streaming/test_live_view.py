import io
import json
import re
import signal
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import compose
import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect
from skimage import data
from web_client import call

HOSTILE_NAME = "<img src=x>&amp;"
WIDTH, HEIGHT, SIDE = 480, 360, 110
HELMET = (350, 30, 100, 100)


def cup_box(frame):
    """It slides to and fro."""
    return 20 + 3 * min(frame % 200, 200 - frame % 200), 220, SIDE, 100


def is_on(box, truth):
    centre = np.add(box[:2], np.divide(box[2:], 2))
    return bool((np.abs(centre - np.add(truth[:2], np.divide(truth[2:], 2))) < 25).all())


def shares(box):
    return np.divide(box, [WIDTH, HEIGHT] * 2).tolist()


@pytest.fixture(scope="module")
def scene(write_video, tmp_path_factory):
    """Two minutes of a moving cup and a still helmet."""
    ground, cup = ImageOps.fit(Image.fromarray(data.gravel()).convert("RGB"), (WIDTH, HEIGHT)), compose.cut_out("cup")
    helmet, cup = compose.cut_out("helmet").resize(HELMET[2:]), cup.resize(cup_box(0)[2:])
    ground.paste(helmet, HELMET[:2], helmet)
    frames = []
    for number in range(200):
        frame = ground.copy()
        frame.paste(cup, cup_box(number)[:2], cup)
        frames.append(np.asarray(frame))
    return write_video(tmp_path_factory.mktemp("scene") / f"{HOSTILE_NAME}.mp4", frames * 4, fps=6)


@pytest.fixture
def view(start):
    def open_view(*arguments, port=0):
        running = start(*arguments, "--preview-port", port)
        url = running.until(lambda: re.search(r"Preview: (\S+)\n", running.log))[1]
        return running, url

    return open_view


def last(running, name):
    """The newest line for an object, once there is one."""
    return running.until(lambda: [line for line in running.results if line.get("object") == name])[-1]


def states(url):
    return [source["state"] for source in call(url, "/state.json").json["sources"]]


def test_steering_one_of_two_sources_with_every_sink(view, scene, predictor):
    sinks = "mask,cutout,attention,overlay,sheet,coco,yolo,review"
    running, url = view("--video", scene, "--video", scene, "--save", sinks)
    running.until(lambda: states(url) == ["live", "live"])
    picture = call(url, "/view/1.jpg")
    assert Image.open(io.BytesIO(picture.body)).size == (WIDTH, HEIGHT)
    key = picture.headers["X-Picture"]
    drawn_on = int(key.rpartition("-")[2])
    assert call(url, "/hold", "POST", {"picture": key}).status == 204
    running.until(lambda: running.results[-1]["frame"] > drawn_on + 24)  # by now most of the box is bare gravel
    cup = call(url, "/follow", "POST", {"picture": key, "box": shares(cup_box(drawn_on))}).json
    running.until(lambda: sum(line.get("object") == "1" for line in running.results) > 3)
    line = last(running, "1")
    assert line["name"].startswith("1/") and is_on(line["box"], cup_box(line["frame"]))

    path = f"/follow/{cup['id']}"
    for name in ("", "../x", "000001.png", "x" * 41):
        assert call(url, path, "PATCH", {"name": name}).status == 400
    assert call(url, path, "PATCH", {"name": "cup"}).status == 200
    last(running, "cup")
    kept = running.until(lambda: call(url, f"{path}/keep", "POST").json.get("folder"))
    assert call(url, "/follow", "POST", {"picture": "0-1-0", "box": [0, 0, 1, 1]}).status == 409
    assert call(url, "/follow", "POST", {"picture": key, "box": [0, 0, 2, 1]}).status == 400
    assert [call(url, path, "DELETE").status for _ in range(2)] == [204, 404]
    running.until(lambda: last(running, "cup").get("state") == "removed")
    assert running.stop() == 130

    masks = {f"masks/{line.get('object', '.')}/{line['name']}.png" for line in running.results if "present" in line}
    assert {running.out / mask for mask in masks} == set(running.out.glob("masks/**/*.png"))
    coco = json.loads((running.out / "labels/coco.json").read_text())
    assert [category["name"] for category in coco["categories"]] == ["object", "1", "cup"]
    assert {2, 3} <= {annotation["category_id"] for annotation in coco["annotations"]}
    later, _ = compose.compose(data.grass, [("cup", 300, 200, 160, 0)])
    assert is_on(predictor.predict(later, kept)[0].box, (220, 120, 160, 160))


def test_the_page_in_a_browser(view, scene, video, cups, browser):
    running, url = view("--video", scene)
    page = browser.new_context(has_touch=True, viewport={"width": 900, "height": 640}).new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    canvas, rows = page.locator("canvas"), page.locator("#objects li")
    expect(page.locator("#hint")).to_contain_text("Drag a box")
    expect(page.locator(".source")).to_contain_text(HOSTILE_NAME)
    expect(canvas).to_have_attribute("data-picture", re.compile(".+"))

    def on_screen(x, y):
        place = canvas.bounding_box()
        return {"x": place["x"] + x / WIDTH * place["width"], "y": place["y"] + y / HEIGHT * place["height"]}

    x, y, width, height = HELMET
    page.mouse.move(**on_screen(x + width, y + height))
    page.mouse.down()
    frozen, count = canvas.get_attribute("data-picture"), len(running.results)
    running.until(lambda: len(running.results) > count + 2)
    page.mouse.move(**on_screen(x, y))
    assert canvas.get_attribute("data-picture") == frozen
    page.mouse.up()
    assert is_on(last(running, "1")["box"], HELMET)

    expect(canvas).to_have_attribute("data-objects", "0")
    finger = page.context.new_cdp_session(page)
    x, y, width, height = cup_box(int(canvas.get_attribute("data-picture").rpartition("-")[2]) + 1)
    for kind, points in ("touchStart", [(x, y)]), ("touchMove", [(x + width, y + height)]), ("touchEnd", []):
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [on_screen(*one) for one in points]})
    expect(rows).to_have_count(2)
    rows.last.get_by_label("Name").fill("Ann's & co")
    page.keyboard.press("Enter")
    running.until(lambda: (line := last(running, "Ann's & co"))["box"] and is_on(line["box"], cup_box(line["frame"])))
    rows.last.get_by_text("Keep as reference").click()
    expect(page.locator("#message")).to_contain_text("--reference")
    assert len(list((running.out / "references/Ann's & co").iterdir())) == 2
    page.screenshot(path=running.out.parent / "page.png")
    assert np.asarray(Image.open(running.out.parent / "page.png").convert("L"))[150:400, 50:500].std() > 10
    rows.first.get_by_text("Remove").click()
    expect(rows).to_have_count(1)

    running.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#alert")).to_contain_text("does not answer")
    expect(page.locator("figure.stale .state")).to_have_text("Unknown")
    expect(rows.locator(".verdict")).to_have_text("Unknown")
    running.process.send_signal(signal.SIGCONT)
    expect(page.locator(".state")).to_have_text("Live")
    assert running.stop() == 130

    running, _ = view("--video", video, "--video", scene, "--reference", cups, "--fps", 3, port=urlsplit(url).port)
    expect(page.locator(".state")).to_have_text(["Ended", "Live"])
    expect(page.locator("figure.stale .verdict")).to_have_text("")
    expect(page.locator("#references img")).to_have_count(8)
    expect(rows.get_by_label("Name")).to_have_value("cups")
    assert running.stop() == 130 and not errors


def test_another_sites_page_can_neither_read_nor_steer(view, scene, browser):
    running, url = view("--video", scene, "--follow", ",".join(map(str, HELMET)))
    running.until(lambda: running.results)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert call(url, "/state.json").json["views"]["0"] in running.results
    for host in ("localhost:9000", "[::1]:9000", "127.0.0.1"):
        assert call(url, "/", headers={"Host": host}).status == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com", "["):
        assert {call(url, path, headers={"Host": host}).status for path in ("/", "/state.json", "/view/0.jpg")} == {403}
    for path in ("/view/1.jpg", "/reference/8.jpg", "/../live.py"):
        assert call(url, path).status == 404
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=scene.parent)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        outcomes = page.evaluate(
            """async (url) => (await Promise.allSettled([
                fetch(url + "state.json"),
                Object.assign(new Image(), { src: url + "view/0.jpg" }).decode(),
                fetch(url + "follow/0/keep", { method: "POST", mode: "no-cors" }),
                fetch(url + "follow/0", { method: "DELETE" }),
            ])).map(({ status }) => status)""",
            url,
        )
        site.shutdown()
    assert outcomes == ["rejected"] * 4 and not (running.out / "references").exists()
    assert call(url, "/follow/0/keep", "POST").status == 200


def test_a_late_camera_is_waited_for_behind_a_token(view, rtsp):
    rtsp.kill()
    running, url = view("--video", rtsp.url, "--wait", "inf", "--preview-host", "0.0.0.0")
    assert {call(url, path).status for path in ("/", "/state.json", "/view/0.jpg", "/state.json?token=0")} == {401}
    state = f"/state.json?{urlsplit(url).query}"
    running.until(lambda: "Waiting for it" in running.log)
    assert call(url, state).json["sources"][0]["state"] == "waiting"
    rtsp.switch_on()
    running.until(lambda: call(url, state).json["sources"][0]["state"] == "live")
    rtsp.kill()
    running.until(lambda: call(url, state).json["sources"][0]["state"] == "offline")
    assert call(url, state).json["views"] == {} and rtsp.password not in running.log
    assert running.stop() == 0


def test_a_taken_port_gets_one_line(cli, video, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("run", "--video", video, "--preview-port", port, "--out", tmp_path, status=2)
    assert f"cannot listen on 127.0.0.1, port {port}" in done.stderr
