"""What a user would write over a bundle without this package: Pillow, a stock runtime, and PNG files.

python benchmarks/plain_loop.py onnxruntime|openvino BUNDLE ROOT OUT
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def open_graph(runtime, path):
    if runtime == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_outputs()]
        return lambda values: dict(
            zip(names, session.run(None, {p.name: values[p.name] for p in session.get_inputs()}), strict=True)
        )
    sys.modules["openvino.tools.ovc"] = None  # its import sends telemetry
    import onnx.inliner
    import openvino

    core, graph = openvino.Core(), onnx.inliner.inline_local_functions(onnx.load(path))
    model = core.compile_model(core.read_model(graph.SerializeToString()), "CPU")
    return lambda values: {
        port.any_name: value for port, value in model({p: values[p.any_name] for p in model.inputs}).items()
    }


def main(runtime, bundle, root, out):
    manifest = json.loads(Path(bundle, "manifest.json").read_text())
    side, capacity = manifest["input_size"], manifest["bank_capacity"]
    encoder, bank_maker, decoder = (open_graph(runtime, f"{bundle}/{g}.onnx") for g in ("encoder", "bank", "decoder"))
    for group in sorted(Path(root).iterdir()):
        paths = sorted(group.iterdir())
        photos = [Image.open(path).convert("RGB") for path in paths]
        encoded = [encoder({"pixels": np.array(photo.resize((side, side), Image.BILINEAR))[None]}) for photo in photos]
        slots = np.arange(capacity)
        valid = (slots < len(paths)).astype(np.float32)[None]
        summaries = np.stack([encoded[slot % len(paths)]["summary"] for slot in slots], axis=1)
        bank = bank_maker({"summaries": summaries, "valid": valid})
        Path(out, group.name).mkdir(parents=True)
        for index, (path, photo, features) in enumerate(zip(paths, photos, encoded, strict=True)):
            mask = decoder(features | bank | {"weights": valid * (slots != index)})["mask"][0]
            small = Image.fromarray((mask * 255).round().astype(np.uint8))
            small.resize(photo.size, Image.BILINEAR).save(Path(out, group.name, f"{path.stem}.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
