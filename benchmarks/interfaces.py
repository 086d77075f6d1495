"""Times the command and the Python API on small and large inputs, all made from the example photos.

python benchmarks/interfaces.py [PART ...]
"""

import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image
from stream import CUP, pan
from timing import COMMAND, OUT, interleaved, process

from cafcn_deploy import Predictor
from cafcn_deploy.backends.base import pad_bank, reference_weights
from cafcn_deploy.backends.cpu.host import usable_cores
from cafcn_deploy.choices import SINKS
from cafcn_deploy.engine.cache import obtain_engine
from cafcn_deploy.engine.record import EngineOptions
from cafcn_deploy.inputs.photos import read_full, shrink
from cafcn_deploy.outputs.render import encode

EXAMPLES = sorted((Path(__file__).parent.parent / "examples/cups").iterdir())[:7]
USUAL, THUMBNAIL, TWELVE_MP = (500, 375), (96, 72), (4000, 3000)


def make_group(folder, count, size):
    """Large photos get a sensor's grain, without which they would decode far faster than real ones."""
    folder.mkdir(parents=True)
    for index in range(count):
        if index >= len(EXAMPLES):
            (folder / f"{index}.jpg").hardlink_to(folder / f"{index % len(EXAMPLES)}.jpg")
            continue
        pixels = np.asarray(Image.open(EXAMPLES[index]).resize(size))
        if size == TWELVE_MP:
            pixels = (pixels + np.random.default_rng(index).integers(-7, 8, pixels.shape)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg", quality=92)
    return folder


def run(*options):
    return lambda: process(*COMMAND, "run", "--out", OUT, *options).seconds


def timed(work):
    def measure():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return measure


def start(scratch):
    pair = make_group(scratch / "pair", 2, USUAL)
    imported = "import sys; sys.modules['openvino.tools.ovc'] = None; import openvino"  # without its converter
    measures = {"pair": run("--group", pair), "import": lambda: process(sys.executable, "-c", imported).seconds}
    (scratch / "intel").mkdir()
    (scratch / "intel/openvino_telemetry").write_text("0")  # its opt-out
    whole = "env", f"HOME={scratch}", sys.executable, "-c", "import openvino"
    measures["whole"] = lambda: process(*whole).seconds
    medians = interleaved(measures | {"help": lambda: process(*COMMAND, "--help").seconds}, 9)
    print(
        f"a pair, start to exit: {medians['pair']:.3f} s, {medians['pair'] / medians['import']:.2f}× importing OpenVINO"
    )
    print(f"the same against a plain `import openvino`: {medians['pair'] / medians['whole']:.2f}×")
    print(f"--help: {medians['help']:.3f} s")


def large_photos(scratch):
    folder = make_group(scratch / "photos", 28, TWELVE_MP)
    process(*COMMAND, "run", "--group", folder, "--out", scratch / "out")
    masks = {path: Image.open(scratch / f"out/masks/{path.stem}.png").copy() for path in folder.iterdir()}

    def pillow():
        for path, mask in masks.items():
            Image.open(path).load()
            mask.save(scratch / "mask.png")

    medians = interleaved({"ours": run("--group", folder), "pillow": timed(pillow)}, 3)
    print(f"28 photos of 12 MP: {medians['ours']:.2f} s, {medians['ours'] / medians['pillow']:.2f} of Pillow's time")
    print(f"the same with --refine: {run('--group', folder, '--refine')():.2f} s")


def large_cutouts(scratch):
    folder = make_group(scratch / "photos", 14, TWELVE_MP)
    process(*COMMAND, "run", "--group", folder, "--save", "cutout", "--out", scratch / "out")
    cutouts = {path: np.asarray(Image.open(scratch / f"out/cutouts/{path.stem}.png")) for path in folder.iterdir()}

    def copy(path):
        read_full(path)
        (scratch / f"{path.stem}.png").write_bytes(encode(cutouts[path], ".png"))

    with ThreadPoolExecutor(usable_cores()) as pool:
        floor = timed(lambda: list(pool.map(copy, cutouts)))
        medians = interleaved({"ours": run("--group", folder, "--save", "cutout"), "floor": floor}, 2)
    ratio = medians["ours"] / medians["floor"]
    print(f"14 cut-outs of 12 MP: {medians['ours']:.2f} s, {ratio:.2f}× only decoding them and writing the PNGs")


def labels(scratch):
    folder = make_group(scratch / "photos", 1000, USUAL)
    medians = interleaved({kind: run("--group", folder, "--save", kind) for kind in ("mask", "coco,yolo")}, 2)
    print(f"1,000 photos with --save coco,yolo: {medians['coco,yolo'] / medians['mask']:.2f}× the time of masks")


def pushed(scratch):
    frames = [np.ascontiguousarray(frame[..., ::-1]) for frame in pan((1280, 720), 100)]
    with Predictor() as predictor:
        matcher = predictor.bundle.matcher
        with closing(obtain_engine(matcher, EngineOptions()).load(matcher, predictor.threads)) as backend:
            pixels = shrink(frames[0], matcher.manifest.input_size)[None]
            banked = pad_bank([backend.summaries(backend.encode(pixels))[0]], matcher.manifest)

            def alone():
                for _ in frames:
                    backend.decode(backend.encode(pixels), backend.make_bank(banked), np.ones((1, 1), np.float32))

            def push():
                session = predictor.session(follow=CUP)
                for frame in frames:
                    session.push(frame)

            medians = interleaved({"alone": timed(alone), "pushed": timed(push)}, 3)
    over = medians["pushed"] / medians["alone"] - 1
    print(
        f"a pushed 720p frame, following: {1000 * medians['pushed'] / len(frames):.2f} ms, {over:+.0%} on the back end"
    )


def arrays(scratch):
    with Predictor() as predictor, closing(predictor.engine.load(predictor.bundle, predictor.threads)) as backend:
        manifest, count = predictor.bundle.manifest, 320
        sizes = {"the network's size": (manifest.input_size,) * 2, "500×375": USUAL}
        photos = {name: [np.asarray(Image.open(p).resize(size)) for p in EXAMPLES] for name, size in sizes.items()}
        pixels = [photos["the network's size"][index % len(EXAMPLES)][None] for index in range(count)]
        bank = backend.make_bank(pad_bank([backend.summaries(backend.encode(one))[0] for one in pixels[:7]], manifest))
        weights = reference_weights(7, [None], manifest)

        def share(part):
            for one in pixels[part :: predictor.threads]:
                backend.decode(backend.encode(one), bank, weights)

        with ThreadPoolExecutor(predictor.threads) as pool:
            measures = {"alone": timed(lambda: list(pool.map(share, range(predictor.threads))))}
            for name, some in photos.items():
                measures[name] = timed(lambda some=some: predictor.predict([some[i % 7] for i in range(count)]))
            medians = interleaved(measures, 7)
    print(f"the back end alone: {1000 * medians['alone'] / count:.2f} ms a picture")
    for name in sizes:
        print(f"Predictor on arrays of {name}: {medians[name] / medians['alone'] - 1:+.0%}")


def group_sizes(scratch):
    for count in (500, 5000):
        folder = make_group(scratch / str(count), count, USUAL)
        cost = process(*COMMAND, "run", "--group", folder, "--out", OUT, memory=True)
        print(f"a group of {count}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")
    for number in range(2000):
        shutil.copytree(
            make_group(scratch / "pair", 2, USUAL) if not number else scratch / "pair", scratch / f"pairs/{number}"
        )
    print(f"2,000 groups of 2: {run('--groups', scratch / 'pairs')():.2f} s")
    print(f"2,000 thumbnails: {run('--group', make_group(scratch / 'small', 2000, THUMBNAIL))():.2f} s")


def outputs(scratch):
    folder = make_group(scratch / "photos", 500, USUAL)
    for kind in ("none", *SINKS):
        print(f"500 photos with --save {kind}: {run('--group', folder, '--save', kind)():.2f} s")


def refining(scratch):
    for model, count in (("edge", 500), ("large", 50)):
        folder = make_group(scratch / model, count, USUAL)
        seconds = interleaved({model: run("--group", folder, "--model", model, "--refine")}, 1)[model]
        print(f"{count} photos with --model {model} --refine: {seconds:.2f} s")


def main(names):
    parts = {
        part.__name__: part
        for part in (start, large_photos, large_cutouts, labels, arrays, pushed, group_sizes, outputs, refining)
    }
    run("--group", EXAMPLES[0].parent)()  # builds the engine
    for name in names or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
