"""Time a model on a GPU back end in FP16, against the same network in eager FP32 PyTorch.

A frame is pixels on the host to maps on the host: upload, encode, decode against a ready bank, download.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cafcn_deploy.backends import installed, runtime
from cafcn_deploy.backends.base import Backend, Variant, pad_bank, reference_weights
from cafcn_deploy.bundle import Bundle, open_bundle
from cafcn_deploy.engine.build import REFERENCES
from cafcn_deploy.engine.check import compare, predict
from cafcn_deploy.engine.probe import probe_groups
from cafcn_deploy.engine.trial import write_engine
from cafcn_deploy.types import Pixels

SECONDS = 0.7


def milliseconds(call: Callable[[], object]) -> float:
    for _ in range(5):
        call()
    times: list[float] = []
    until = time.perf_counter() + SECONDS
    while len(times) < 10 or time.perf_counter() < until:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def backend_call(backend: Backend, bundle: Bundle, pixels: Pixels) -> Callable[[int], object]:
    bank = backend.make_bank(pad_bank(list(backend.summaries(backend.encode(pixels))), bundle.manifest))
    weights = reference_weights(len(pixels), range(len(pixels)), bundle.manifest)
    return lambda batch: backend.decode(backend.encode(pixels[:batch]), bank, weights[:batch])


def eager_call(bundle: Bundle, pixels: Pixels) -> Callable[[int], object]:
    """With PyTorch's defaults, under which cuDNN may use TF32."""
    import torch

    from cafcn_training.models.similarity import MatcherGraphs
    from cafcn_training.runs import load_network

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = load_network(bundle.folder)[0].requires_grad_(False).to(device)
    network = MatcherGraphs(network) if bundle.prefix else network
    summaries = network.encode(torch.from_numpy(pixels).to(device))[0].cpu().numpy()
    bank = network.make_bank(*(torch.from_numpy(x).to(device) for x in pad_bank(summaries, bundle.manifest).values()))
    weights = torch.from_numpy(reference_weights(len(pixels), range(len(pixels)), bundle.manifest)).to(device)

    @torch.inference_mode()
    def call(batch: int) -> object:
        decoded = network.decode(network.encode(torch.from_numpy(pixels[:batch]).to(device))[1], bank, weights[:batch])
        return decoded.logits.sigmoid().cpu(), decoded.presence.cpu(), decoded.attention.cpu()

    return call


def kernel_profile(call: Callable[[], object]) -> dict[str, Any]:
    """Where one frame's time on the GPU goes."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
    counts: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            counts[event.name[:110]] += 1
            times[event.name[:110]] += event.time_range.elapsed_us()
    longest = [f"{total:6.1f} us in {counts[name]:3} of {name}" for name, total in times.most_common(12)]
    return {"kernels": counts.total(), "busy_us": times.total(), "longest": longest}


def opened(bundle: Bundle, variant: Variant, folder: Path) -> "closing[Backend]":
    folder.mkdir()
    write_engine(bundle, variant, folder)
    return closing(runtime(variant.backend).load(folder, variant, bundle, threads=1))


def measure(name: str, bundle: Bundle, save: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    groups, variants = probe_groups(bundle.manifest.input_size), runtime(name).variants()
    pixels = groups[0]
    variant = max(variants, key=lambda one: (one.precision == "fp16", one.attention == "plugin"))
    exact = next(one for one in REFERENCES if one.backend in installed())
    with tempfile.TemporaryDirectory() as scratch:
        with opened(bundle, exact, Path(scratch, "reference")) as reference:
            expected = predict(reference, bundle.manifest, groups)
        began = time.perf_counter()
        with opened(bundle, variant, Path(scratch, "engine")) as backend:
            report: dict[str, Any] = {"variant": str(variant), "build_and_load_s": time.perf_counter() - began}
            ours = backend_call(backend, bundle, pixels[: backend.batch_size])
            eager = eager_call(bundle, pixels) if find_spec("torch") and find_spec("timm") else None
            report["rows"], report["faults"] = [], []
            for batch in sorted({1, backend.batch_size}):
                agreement = compare(expected, predict(backend, bundle.manifest, groups, batch))
                report["faults"] += agreement.faults()
                row = {"batch": batch, "difference": agreement.difference}
                row["ms"] = milliseconds(partial(ours, batch))
                if eager:
                    row["eager_ms"] = milliseconds(partial(eager, batch))
                    row["speedup"] = row["eager_ms"] / row["ms"]
                report["rows"].append(row)
                print(variant, "  ".join(f"{key} {value:.4g}" for key, value in row.items()), flush=True)
            print(f"build and load: {report['build_and_load_s']:.1f} s", flush=True)
            save(report)  # the figures are kept even if the profiler fails
            if name == "torch" and variant.precision == "fp16":
                routes = json.loads(Path(scratch, "engine/routes.json").read_text())
                report["routes"] = Counter(f"{key.split()[0]} {route}" for key, route in routes.items())
                report["profile"] = found = kernel_profile(partial(ours, 1))
                print(f"{found['kernels']} kernels, busy {found['busy_us']:.0f} us, routes {dict(report['routes'])}")
                print(*found["longest"], sep="\n")
                save(report)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="torch", choices=["torch", "tensorrt", "tensorrt-rtx"])
    parser.add_argument("--model", default="edge")
    parser.add_argument("--matcher", action="store_true", help="time the model's matcher, and not its group graphs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args()
    bundle = open_bundle(options.model).matcher if options.matcher else open_bundle(options.model)
    if bundle is None:
        raise SystemExit(f"{options.model} has no matcher.")
    report = measure(options.backend, bundle, lambda found: options.json and options.json.write_text(json.dumps(found)))
    if report["faults"]:
        raise SystemExit(f"The engine fails its check: {'; '.join(report['faults'])}")


if __name__ == "__main__":
    main()
