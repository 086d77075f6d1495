"""The kernel and the plugin's run-time half on a GPU. PyTorch only holds the memory."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")
pytest.importorskip("torch")

import torch

from cafcn_kernels.errors import KernelError
from cafcn_kernels.launch import Kernel
from cafcn_kernels.plugin import Runner
from cafcn_kernels.problem import Problem
from cafcn_kernels.tiles import Tile

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
both_types = pytest.mark.parametrize("half", [True, False], ids=["fp16", "fp32"])


def upload(inputs):
    tensors = [torch.from_numpy(array).cuda() for array in inputs]
    shape = (max(map(len, inputs)), inputs[0].shape[1], inputs[2].shape[3])
    return tensors, torch.full(shape, torch.nan, dtype=tensors[0].dtype, device="cuda")


def run(problem, inputs, tile=None):
    tensors, out = upload(inputs)
    stream = torch.cuda.current_stream().cuda_stream
    addresses = [tensor.data_ptr() for tensor in tensors]
    Kernel(problem, len(out), tile).launch(addresses, list(map(len, inputs)), out.data_ptr(), stream)
    return out.cpu().numpy()


@both_types
@pytest.mark.parametrize(
    ("sizes", "batches", "tile"),
    [
        ((256, 1, 32, 128, 128), (1, 1, 1, 1, 1), None),
        ((256, 1, 32, 128, 128), (32, 1, 1, 32, 1), None),
        ((49, 1, 49, 32, 256), (2, 1, 1, 1, 2), None),
        ((49, 8, 49, 32, 256), (8, 1, 1, 1, 8), None),
        ((49, 64, 49, 32, 256), (2, 1, 1, 1, 2), None),
        ((49, 16, 49, 32, 256), (2, 1, 1, 1, 2), None),
        ((49, 37, 49, 32, 256), (8, 1, 1, 1, 8), None),
        ((37, 1, 49, 32, 136), (2, 1, 1, 1, 2), Tile(64, wide=True)),
        ((784, 1, 49, 32, 256), (1, 8, 8, 8, 1), None),
        ((37, 5, 13, 7, 19), (3, 3, 3, 3, 3), Tile(32, 2, 3)),
        ((17, 3, 150, 40, 72), (1, 2, 2, 1, 2), None),
        ((256, 1, 256, 192, 8), (2, 1, 1, 1, 2), None),
        ((1024, 1, 384, 32, 8), (1, 1, 1, 1, 1), None),
        ((1, 1, 1, 1, 1), (1, 1, 1, 1, 1), None),
    ],
    ids=str,
)
def test_matches_the_reference(sizes, batches, tile, half, draw, assert_right):
    problem = Problem(*sizes, half)
    for masking in ("none", "padded", "infinite", "weightless", "large"):
        inputs = draw(problem, batches, masking)
        assert_right(run(problem, inputs, tile), inputs)


@both_types
def test_a_result_does_not_depend_on_the_batch(half, draw):
    problem = Problem(49, 64, 49, 32, 256, half)
    q, *shared = draw(problem, (8, 1, 1, 1, 1))
    np.testing.assert_array_equal(run(problem, [q[5:6], *shared])[0], run(problem, [q, *shared])[5])


def test_refuses_a_misaligned_tensor():
    address = torch.zeros(64, device="cuda").data_ptr()
    with pytest.raises(ValueError, match="multiple of 16"):
        Kernel(Problem(1, 1, 1, 1, 1, True)).launch([address] * 5, [1] * 5, address + 2, 0)


def test_a_thread_without_a_context_is_told_so():
    torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as pool, pytest.raises(KernelError, match="no current CUDA context"):
        pool.submit(Kernel, Problem(1, 1, 1, 1, 1, True)).result()


@both_types
def test_the_plugin_enqueues_into_a_graph(half, draw, assert_right):
    """A capture fails on any allocation or wait. This runs the plugin's code, not TensorRT's."""
    problem, runner = Problem(256, 1, 32, 128, 128, half), Runner()
    for batch in (1, 32):
        inputs = draw(problem, (batch, 1, 1, batch, 1), "padded")
        tensors, out = upload(inputs)
        descriptions = [
            SimpleNamespace(dims=x.shape, type=SimpleNamespace(name="HALF" if x.itemsize == 2 else "FLOAT"))
            for x in inputs
        ]
        runner.on_shape_change(descriptions, [])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            stream = torch.cuda.current_stream().cuda_stream
            runner.enqueue(descriptions, [], [x.data_ptr() for x in tensors], [out.data_ptr()], 0, stream)
        assert out.isnan().all()
        graph.replay()
        assert_right(out.cpu().numpy(), inputs)
