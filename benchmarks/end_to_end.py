"""From files to masks, the whole process, beside what a user would otherwise run. The rounds are interleaved.

python benchmarks/end_to_end.py ICOSEG/images [--rounds N] [--no-plain-loops]
"""

import argparse
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch
from timing import COMMAND, OUT, interleaved, process

from cafcn_deploy.backends.cpu.host import processor_name, usable_cores
from cafcn_deploy.backends.cpu.openvino import openvino
from cafcn_deploy.bundle import SHIPPED, open_bundle
from cafcn_deploy.engine.probe import probe_pixels
from cafcn_deploy.graphs.int8 import Range, to_int8
from cafcn_deploy.graphs.loading import HEAVY_GRAPHS, inline_attention, load_graphs, tensor_types
from cafcn_deploy.inputs.folders import find_photos
from cafcn_training.models.cafcn import Cafcn

PAPER = "the paper's network alone, eager PyTorch FP32"


def paper_network():
    """Seconds a picture, on pairs already in memory. Its weights are random, which costs the same."""
    network, pair = Cafcn().eval(), torch.from_numpy(probe_pixels(224)[:2])

    @torch.inference_mode()
    def measure():
        began = time.perf_counter()
        for _ in range(10):
            network.pair(pair)
        return (time.perf_counter() - began) / 20

    return measure


def multiply_adds(model):
    """In the convolutions and matrix products, for one picture."""
    model = inline_attention(model)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    graph = model.graph
    shapes = {name: [max(1, d.dim_value) for d in kind.shape.dim] for name, kind in tensor_types(model).items()}
    shapes |= {tensor.name: tensor.dims for tensor in graph.initializer}
    depth = {"Conv": lambda x, w: math.prod(shapes[w][1:]), "MatMul": lambda x, w: shapes[x][-1]}
    return sum(
        math.prod(shapes[n.output[0]]) * depth[n.op_type](*n.input[:2]) for n in graph.node if n.op_type in depth
    )


def arithmetic_limit():
    """INT8 multiply-adds a second, with every core on convolutions that suit it perfectly."""
    body = "\n".join(f"c{n} = Conv <pads = [1, 1, 1, 1]> (x{n}, w)\nx{n + 1} = Relu (c{n})" for n in range(16))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[1,256,32,32] x0) => (float[1,256,32,32] x16) {{ {body} }}'
    )
    weights = np.random.default_rng(0).normal(0, 0.03, (256, 256, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    quantised = to_int8(model, {f"x{n}": Range(False, [4.0] * 256) for n in range(16)}, for_cpu=True)
    core = openvino.Core()
    settings = {"NUM_STREAMS": usable_cores(), "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(quantised.SerializeToString()), "CPU", settings)
    requests = [compiled.create_infer_request() for _ in range(usable_cores())]
    for request in requests:
        request.infer([np.ones((1, 256, 32, 32), np.float32)])
    with ThreadPoolExecutor(len(requests)) as pool:
        began = time.perf_counter()
        list(pool.map(lambda request: [request.infer() for _ in range(50)], requests))
        return multiply_adds(model) * 50 * len(requests) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-plain-loops", action="store_true")
    options = parser.parse_args()
    count = len(find_photos(options.root))

    def per_photo(*words):
        return lambda: process(*words).seconds / count

    measures = {PAPER: paper_network()}
    for model in SHIPPED:
        measures[model] = per_photo(*COMMAND, "run", "--groups", options.root, "--model", model, "--out", OUT)
    loop, edge = Path(__file__).with_name("plain_loop.py"), open_bundle("edge").folder
    for runtime in () if options.no_plain_loops else ("onnxruntime", "openvino"):
        measures[f"edge in a plain loop, stock {runtime}"] = per_photo(
            sys.executable, loop, runtime, edge, options.root, OUT
        )
    medians = interleaved(measures, options.rounds)

    print(f"{processor_name()}, {usable_cores()} cores, {count} photos, torch {torch.__version__}")
    for name, seconds in medians.items():
        print(f"{name:50}{1000 * seconds:8.2f} ms a photo{medians[PAPER] / seconds:7.1f}× the paper's")
    limit = arithmetic_limit()
    print(f"The arithmetic limit is {limit / 1e9:.0f} G multiply-adds a second in INT8.")
    for model in SHIPPED:
        graphs = load_graphs(open_bundle(model))
        work = sum(multiply_adds(graphs[name]) for name in HEAVY_GRAPHS)
        print(f"{model}: {work / 1e9:.2f} G a photo; the whole process is at {work / limit / medians[model]:.0%} of it")


if __name__ == "__main__":
    main()
