"""The runner's plumbing on each device here. On a GPU its work is the co-attention kernel; on the host, NumPy's."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cafcn_deploy.backends.cuda.device import BATCH, BATCH_SIZES, Port, Ports
from cafcn_deploy.backends.cuda.device_runner import DeviceRunner
from cafcn_deploy.backends.cuda.gpu import find_gpu, why_kernel_unavailable
from cafcn_deploy.errors import BackendError
from cafcn_kernels.problem import Problem
from cafcn_kernels.reference import coattention

# pycuda only warns of what it could not free.
pytestmark = pytest.mark.filterwarnings("error:.*could not be cleaned up")
P, R, D = 48, 3, 32
TOKENS, BANK = Port((BATCH, P, D), "float32"), Port((1, R, P, D), "float32")


def on_gpu(*names):
    return pytest.mark.parametrize("kind", [pytest.param(name, marks=pytest.mark.gpu) for name in names])


every_device = pytest.mark.parametrize(
    "kind", ["host", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("pycuda", "torch"))]
)


def open_device(kind):
    if kind != "host" and (reason := why_kernel_unavailable()):
        pytest.skip(reason)
    if kind == "pycuda":
        pytest.importorskip("pycuda")
        from cafcn_deploy.backends.cuda.pycuda_device import PycudaDevice

        return PycudaDevice()
    pytest.importorskip("timm")
    from cafcn_training.torch_backend.devices import CudaDevice, HostDevice

    return HostDevice() if kind == "host" else CudaDevice()


class Attention:
    """A picture's summary is its self-attention, and its mask is its attention to the bank."""

    def __init__(self, device, kind):
        self.ports = {
            "encoder": Ports({"pixels": TOKENS}, {"summary": TOKENS, "features_0": TOKENS}),
            "bank": Ports({"summaries": BANK}, {"bank_0": BANK}),
            "decoder": Ports(
                {"features_0": TOKENS, "bank_0": BANK, "weights": Port((BATCH, R), "float32")},
                {"mask": TOKENS, "presence": Port((BATCH, R), "float32"), "attention": TOKENS},
            ),
        }
        self.device, self.kind = device, kind
        self.zeros, self.one = device.allocate(4 * R * P), device.allocate(256)
        stream, event, pinned = device.stream(), device.event(), device.pinned(4)
        pinned.view(np.float32)[:] = 1
        device.upload(self.one, pinned, stream)
        device.clear(self.zeros, 4 * R * P, stream)
        device.record(event, stream)
        device.finish(event)

    def prepare(self, graph, batch, at, stream):
        def copy(target, source, size):
            return partial(self.device.copy, at[target], at[source], size, stream)

        size = TOKENS.bytes_for(batch)
        if graph == "encoder":
            inputs = [at["pixels"]] * 3 + [self.zeros, self.one]
            steps = [self.attend(1, inputs, [batch, batch, batch, 1, 1], at["summary"], stream)]
            steps += [copy("features_0", "pixels", size)]
        elif graph == "bank":
            steps = [copy("bank_0", "summaries", BANK.bytes_for(1))]
        else:
            inputs = [at["features_0"], at["bank_0"], at["bank_0"], self.zeros, at["weights"]]
            steps = [self.attend(R, inputs, [batch, 1, 1, 1, batch], at["mask"], stream)]
            steps += [copy("presence", "weights", 4 * batch * R), copy("attention", "features_0", size)]

        def enqueue():
            for step in steps:
                step()

        return self.device.capture(enqueue, stream) if self.kind == "pycuda" else enqueue

    def attend(self, references, inputs, batches, out, stream):
        if self.kind != "host":
            from cafcn_kernels.launch import Kernel

            kernel = Kernel(Problem(P, references, P, D, D, half=False))
            handle = stream.handle if self.kind == "pycuda" else stream.cuda_stream
            return partial(kernel.launch, inputs, batches, out, handle)
        from cafcn_training.torch_backend.devices import bytes_at

        def array(address, shape):
            return bytes_at(address, 4 * int(np.prod(shape)), on_gpu=False).numpy().view(np.float32).reshape(shape)

        shapes = [(P, D), (references, P, D), (references, P, D), (references, P), (references,)]
        arrays = [array(address, (n, *shape)) for address, n, shape in zip(inputs, batches, shapes, strict=True)]
        return lambda: np.copyto(array(out, (max(batches), P, D)), coattention(*arrays))

    def close(self):
        pass


def open_runner(kind, threads=16):
    device = open_device(kind)
    return device, DeviceRunner(device, lambda: Attention(device, kind), threads)


def draw(seed, *shape):
    return (np.random.default_rng(seed).standard_normal(shape) * 0.5).astype(np.float32)


def make_bank(runner, seed):
    tokens = draw(seed, 1, R, P, D)
    return runner.make_bank({"summaries": tokens}), tokens


def check(runner, tokens, features, bank):
    held, keys = bank
    weights = np.abs(tokens[:, 0, :R]) + 0.1
    maps = runner.decode(features, held, weights)
    np.testing.assert_array_equal(maps.attention, tokens)
    np.testing.assert_array_equal(maps.presence, weights)
    np.testing.assert_allclose(maps.mask, coattention(tokens, keys, keys, np.zeros((1, R, P)), weights), 0, 2e-4)
    own = coattention(tokens, tokens[:, None], tokens[:, None], np.zeros((1, 1, P)), np.ones((1, 1)))
    np.testing.assert_allclose(runner.summaries(features), own, 0, 2e-4)


def frame(runner, bank, seed):
    tokens = draw(seed, 1 + seed % runner.batch_size, P, D)
    check(runner, tokens, runner.encode(tokens), bank)


@every_device
def test_holds_many_batches_and_banks_at_once(kind):
    with closing(open_runner(kind)[1]) as runner:
        banks = [make_bank(runner, seed) for seed in (100, 101)]
        batches = [draw(seed, 1 + seed % runner.batch_size, P, D) for seed in range(24)]
        encoded = [runner.encode(tokens) for tokens in batches]
        for index in np.random.default_rng(0).permutation(len(batches)):
            check(runner, batches[index], encoded[index], banks[index % 2])


@every_device
def test_sixteen_threads_that_remake_their_banks(kind):
    with closing(open_runner(kind)[1]) as runner, ThreadPoolExecutor(16) as pool:
        shared = make_bank(runner, 0)
        seeds = range(64 if kind == "host" else 600)
        list(pool.map(lambda seed: frame(runner, shared if seed % 3 else make_bank(runner, seed), seed), seeds))


@every_device
def test_a_warm_runner_allocates_nothing(kind):
    device, runner = open_runner(kind)
    with closing(runner):
        counts = []
        for _ in range(3):
            for seed in range(runner.batch_size):
                frame(runner, make_bank(runner, seed), seed)
            counts.append(len(device.allocations))
        assert len(set(counts)) == 1


@every_device
def test_closes_from_any_thread_with_features_still_held(kind):
    device, runner = open_runner(kind)
    features = runner.encode(draw(0, 2, P, D))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runner.close).result()
    runner.close()
    assert not device.allocations
    with pytest.raises(BackendError, match="closed"):
        runner.summaries(features)
    del features, runner
    gc.collect()


@every_device
def test_refuses_too_large_a_batch_and_a_foreign_bank(kind):
    with closing(open_runner(kind)[1]) as runner, closing(open_runner(kind)[1]) as other:
        with pytest.raises(BackendError, match="1 to 8 pictures"):
            runner.encode(draw(0, 9, P, D))
        with pytest.raises(BackendError, match="another Predictor"):
            frame(runner, make_bank(other, 0), 0)
        frame(runner, make_bank(runner, 0), 0)


@on_gpu("pycuda", "torch")
def test_too_little_memory_is_a_clear_error(kind):
    device = open_device(kind)
    with pytest.raises(BackendError, match="out of memory"):
        DeviceRunner(device, lambda: device.allocate(1 << 42), 1)
    with closing(open_runner(kind)[1]) as runner:
        frame(runner, make_bank(runner, 0), 0)


@on_gpu("pycuda")
def test_every_step_is_a_graph(kind):
    device, runner = open_runner(kind)
    with closing(runner):
        assert len(device.graphs) == 2 * len(BATCH_SIZES) + 1
    assert not device.graphs


@on_gpu("pycuda")
def test_work_that_cannot_be_captured_still_runs(kind):
    device = open_device(kind)
    with device.active():
        stream, block, pinned = device.stream(), device.allocate(256), device.pinned(256)

        def enqueue():
            device.clear(block, 256, stream)
            device.download(pinned, block, stream)
            stream.synchronize()

        launch = device.capture(enqueue, stream)
        pinned[:] = 1
        launch()
        assert not device.graphs and not pinned.any()
        device.close()


@on_gpu("pycuda")
def test_a_process_that_never_closes_it_ends_quietly(kind):
    open_device(kind)
    script = (
        f"import runpy; t = runpy.run_path({str(Path(__file__))!r}); runner = t['open_runner']('pycuda')[1];"
        "bank = t['make_bank'](runner, 0); t['ThreadPoolExecutor'](2).submit(t['frame'], runner, bank, 3).result()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "PyCUDA" not in done.stderr and "cleaned up" not in done.stderr, done.stderr


@on_gpu("pycuda")
def test_shares_its_context_with_a_real_network(kind):
    """`edge`'s PyTorch graphs run on pycuda's memory and streams, as TensorRT's would."""
    device = open_device(kind)
    torch = pytest.importorskip("torch")
    pytest.importorskip("timm")
    from cafcn_deploy.backends.base import Variant
    from cafcn_deploy.bundle import open_bundle
    from cafcn_deploy.engine.check import predict
    from cafcn_deploy.engine.probe import probe_pixels
    from cafcn_training.runs import load_network
    from cafcn_training.torch_backend.devices import CudaDevice
    from cafcn_training.torch_backend.programs import NetworkPrograms

    class OnForeignStream(NetworkPrograms):
        def prepare(self, graph, batch, addresses, stream):
            return super().prepare(graph, batch, addresses, torch.cuda.ExternalStream(stream.handle))

    manifest, routes, masks = open_bundle("edge").manifest, {}, []
    for owner, programs in [(CudaDevice(), NetworkPrograms), (device, OnForeignStream)]:
        opener = partial(programs, load_network("edge")[0], Variant("torch", "fp16", "plugin"), routes, True)
        with closing(DeviceRunner(owner, opener, 4)) as runner:
            masks.append(predict(runner, manifest, [probe_pixels(manifest.input_size)], 3).masks)
    np.testing.assert_allclose(*masks, 0, 1e-3, equal_nan=False)


@pytest.mark.skipif(bool(find_gpu()), reason="needs a machine without a GPU")
def test_no_driver_means_no_kernel():
    assert "no NVIDIA GPU" in why_kernel_unavailable()
