"""Score the very graphs that TensorRT builds from, on a CPU, to see what FP16 and signed INT8 cost in accuracy."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from cafcn_deploy.backends import runtime
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import Bundle, open_bundle
from cafcn_deploy.bundle.manifest import ENGINE_FOLDER
from cafcn_deploy.engine.check import Agreement
from cafcn_deploy.engine.lowering import lower
from cafcn_deploy.engine.record import RECORD, EngineRecord, checksums, fingerprint


def write_model(bundle: Bundle, precision: str, folder: Path) -> None:
    """A model whose engine is ONNX Runtime's, made from TensorRT's graphs. It is marked as checked."""
    shutil.copytree(bundle.folder, folder, ignore=shutil.ignore_patterns(ENGINE_FOLDER))
    (engine := folder / ENGINE_FOLDER).mkdir()
    variant = Variant("onnxruntime", precision)
    runtime("onnxruntime").build(lower(bundle, Variant("tensorrt-rtx", precision)), variant, bundle, engine)
    record = EngineRecord(bundle.digest, variant, fingerprint(variant), checksums(engine), Agreement(0, 0, 1, 0, 0), 0)
    (engine / RECORD).write_bytes(msgspec.json.encode(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__ + " It needs the `eval` and `tensorrt-rtx` extras.")
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--model", default="edge")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("fp32", "fp16", "int8"):
            model, figures = Path(scratch, precision), Path(scratch, "scores.json")
            write_model(open_bundle(options.model), precision, model)
            for dataset in options.datasets:
                command = [sys.executable, "-m", "cafcn_deploy", "eval", "--model", model, "--data", dataset]
                subprocess.run([*command, "--json", figures], check=True, stdout=subprocess.DEVNULL)
                scores = json.loads(figures.read_text()).items()
                shown = "  ".join(f"{name} {value:.4f}" for name, value in scores if isinstance(value, float))
                print(precision, dataset.name, shown, flush=True)


if __name__ == "__main__":
    main()
