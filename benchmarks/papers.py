"""Times `cafcn` on the CPU: eager PyTorch, stock OpenVINO on the plain export, and the engine that was built.

    cafcn-deploy build-engine --model BUNDLE && python benchmarks/papers.py BUNDLE

The figure is throughput with every core busy, as milliseconds a picture. The work is the same for all three: a
pair of 224×224 pictures in memory to their two masks. Each baseline is timed both with all cores on one pair and
with a pair on each core, and is credited with the better. The rounds are interleaved, and the median counts.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch

from cafcn_deploy.backends.base import pad_bank, reference_weights
from cafcn_deploy.backends.cpu.host import HostBackend, processor_name, usable_cores
from cafcn_deploy.backends.cpu.openvino import openvino
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.cache import obtain_engine
from cafcn_deploy.engine.probe import PROBE
from cafcn_deploy.engine.record import EngineOptions
from cafcn_deploy.graphs.loading import inline_attention, load_graphs
from cafcn_deploy.inputs.folders import list_photos
from cafcn_deploy.inputs.photos import read_picture
from cafcn_training.runs import load_network

CORES = usable_cores()
ROUNDS, SECONDS = 5, 1.0


class StockOpenVino(HostBackend):
    """The bundle's FP32 graphs as they are, at the precision that OpenVINO picks for itself."""

    def __init__(self, graphs, workers):
        self.idle = {}
        for name, graph in graphs.items():
            core = openvino.Core()
            model = core.read_model(inline_attention(graph).SerializeToString())
            model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
            compiled = core.compile_model(model, "CPU", {"NUM_STREAMS": workers} if workers > 1 else {})
            self.precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            self.idle[name] = SimpleQueue()
            for _ in range(workers):
                self.idle[name].put(compiled.create_infer_request())

    def run(self, graph, inputs):
        request = self.idle[graph].get()
        outputs = request.infer({port: inputs[port.any_name] for port in request.model_inputs})
        self.idle[graph].put(request)
        return {port.any_name: value for port, value in outputs.items()}

    def close(self):
        self.idle.clear()


def through(backend, manifest):
    def pair(pixels):
        encoded = [backend.encode(picture[None]) for picture in pixels]
        bank = backend.make_bank(pad_bank([backend.summaries(one)[0] for one in encoded], manifest))
        weights = reference_weights(2, range(2), manifest)
        maps = [backend.decode(one, bank, row[None]) for one, row in zip(encoded, weights, strict=True)]
        return np.concatenate([one.mask for one in maps])

    return pair


def eager(network, threads):
    @torch.inference_mode()
    def pair(pixels):
        torch.set_num_threads(threads)
        return network.pair(torch.from_numpy(pixels)).numpy()

    return pair


def milliseconds(pair, workers, pixels):
    def work(_):
        began, pictures = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS:
            pictures += len(pair(pixels))
        return pictures / (time.perf_counter() - began)

    with ThreadPoolExecutor(workers) as pool:
        return 1000 / sum(pool.map(work, range(workers)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", help="an exported cafcn")
    bundle = open_bundle(parser.parse_args().bundle)
    manifest, graphs, network = bundle.manifest, load_graphs(bundle), load_network(bundle.folder)[0]
    pixels = np.stack([read_picture(photo, manifest.input_size).pixels for photo in list_photos(PROBE)[:2]])
    engine = obtain_engine(bundle, EngineOptions())
    ours = f"engine, {engine.record.variant}"
    runs = {(ours, CORES): through(engine.load(bundle, CORES), manifest)}
    for workers in sorted({1, CORES}):
        stock = StockOpenVino(graphs, workers)
        runs[f"stock OpenVINO, {stock.precision}", workers] = through(stock, manifest)
        runs["eager PyTorch, f32", workers] = eager(network, CORES // workers)

    masks = {key: pair(pixels) for key, pair in runs.items()}  # also the warm-up
    rounds = [{key: milliseconds(pair, key[1], pixels) for key, pair in runs.items()} for _ in range(ROUNDS)]
    medians = {key: statistics.median(one[key] for one in rounds) for key in runs}
    print(f"{processor_name()}, {CORES} cores")
    print(f"{'':32}{'pairs at once':>14}{'ms a picture':>14}{'from PyTorch':>14}")
    for (name, workers), median in sorted(medians.items()):
        difference = np.abs(masks[name, workers] - masks["eager PyTorch, f32", 1]).mean()
        print(f"{name:32}{workers:14}{median:14.1f}{difference:14.5f}")
    for baseline in sorted({name for name, _ in runs} - {ours}):
        best = min(median for (name, _), median in medians.items() if name == baseline)
        print(f"The engine is {best / medians[ours, CORES]:.2f}× {baseline}")


if __name__ == "__main__":
    main()
