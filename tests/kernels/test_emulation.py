"""The kernel's own source on host threads, under the sanitizers, against the float64 reference."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cafcn_kernels.compile import SOURCE, definitions
from cafcn_kernels.problem import Problem
from cafcn_kernels.tiles import Tile

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulation needs g++")

ASAN, TSAN = "address,undefined", "thread"
MASKINGS = ("none", "padded", "infinite", "weightless", "large")


def compile_for_host(folder, problem, tile, sanitizer, source=SOURCE):
    options = ["-std=c++17", "-pthread", "-fno-strict-aliasing", "-fno-sanitize-recover=all"]
    if platform.machine() == "aarch64":
        options.append("-D_Float16=__fp16")  # g++ before 13 has only this name there
    harness = Path(__file__).with_name("emulation.cpp")
    specialised = [*definitions(problem, tile), f"-fsanitize={sanitizer}", f"-I{source.parent}"]
    subprocess.run(["g++", *options, *specialised, harness, "-o", folder / "emulation"], check=True)


def emulate(folder, problem, tile, inputs):
    batch = max(map(len, inputs))
    for index, tensor in enumerate(inputs):
        tensor.tofile(folder / str(index))
    poison = np.full((batch, problem.queries, problem.channels), np.nan, inputs[0].dtype)
    poison.tofile(folder / "out")
    batched = sum(1 << index for index, tensor in enumerate(inputs) if len(tensor) > 1)
    command = [folder / "emulation", *map(str, (*tile.grid(problem, batch), batched))]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    if run.returncode:
        raise RuntimeError(run.stderr)
    return np.fromfile(folder / "out", poison.dtype).reshape(poison.shape)


@pytest.mark.parametrize(
    ("problem", "tile", "batches", "sanitizer"),
    [
        pytest.param(Problem(16, 1, 32, 128, 128, True), Tile(128), (2, 1, 1, 2, 1), ASAN, id="shipped"),
        pytest.param(Problem(9, 3, 49, 32, 64, True), Tile(64, 1, 3), (1, 1, 1, 1, 1), ASAN, id="paper"),
        pytest.param(Problem(19, 1, 5, 7, 19, True), Tile(16, 2), (1, 2, 2, 1, 2), ASAN, id="odd-fp16"),
        pytest.param(Problem(3, 3, 11, 5, 21, False), Tile(32, 1, 2), (2, 1, 1, 1, 2), ASAN, id="odd-fp32"),
        pytest.param(Problem(1, 2, 130, 8, 8, True), Tile(32), (1, 1, 1, 1, 1), ASAN, id="long-fp16"),
        pytest.param(Problem(2, 1, 90, 12, 12, False), Tile(16), (1, 1, 1, 1, 1), ASAN, id="long-fp32"),
        pytest.param(Problem(17, 1, 256, 192, 8, True), Tile(16, 2), (2, 1, 1, 1, 2), ASAN, id="match"),
        pytest.param(Problem(16, 1, 401, 32, 8, False), Tile(32), (1, 1, 1, 1, 1), ASAN, id="match-fine"),
        pytest.param(Problem(20, 35, 3, 8, 24, True), Tile(32, 2, 2), (1, 1, 1, 1, 1), TSAN, id="race-fp16"),
        pytest.param(Problem(5, 3, 8, 16, 16, False), Tile(16, 1, 3), (1, 2, 2, 2, 2), TSAN, id="race-fp32"),
        pytest.param(Problem(9, 1, 11, 8, 136, True), Tile(128, wide=True), (1,) * 5, ASAN, id="wide-fp16"),
        pytest.param(Problem(9, 5, 3, 8, 70, False), Tile(64, 1, 2, 2, True), (1,) * 5, ASAN, id="wide-cluster"),
        pytest.param(Problem(18, 4, 3, 8, 24, True), Tile(32, 2, 1, 4), (1,) * 5, TSAN, id="race-cluster"),
    ],
)
def test_matches_the_reference(tmp_path, problem, tile, batches, sanitizer, draw, assert_right):
    compile_for_host(tmp_path, problem, tile, sanitizer)
    for masking in MASKINGS:
        inputs = draw(problem, batches, masking)
        assert_right(emulate(tmp_path, problem, tile, inputs), inputs)


def test_tiles_with_as_many_sharers_give_the_same_bits(tmp_path, draw):
    problem, outs = Problem(3, 9, 5, 8, 32, False), []
    for tile in (Tile(16, 1, 4), Tile(32, 1, 2, 2, wide=True)):
        compile_for_host(tmp_path, problem, tile, "undefined")
        outs.append(emulate(tmp_path, problem, tile, draw(problem, (1, 1, 1, 1, 1))))
    np.testing.assert_array_equal(*outs)


@pytest.mark.parametrize(
    ("right", "wrong", "sanitizer", "report"),
    [
        ("__syncthreads();", "", TSAN, "data race"),
        ("sync_cluster();", "", TSAN, "data race"),
        ("min(query + 8 * row, P - 1)", "min(query + 8 * row, P)", ASAN, "heap-buffer-overflow"),
    ],
)
def test_the_sanitizers_see_a_planted_fault(tmp_path, right, wrong, sanitizer, report, draw):
    problem, tile = Problem(3, 4, 8, 8, 16, True), Tile(16, 1, 2, 2)
    faulty = tmp_path / SOURCE.name
    faulty.write_text(SOURCE.read_text().replace(right, wrong))
    compile_for_host(tmp_path, problem, tile, sanitizer, faulty)
    with pytest.raises(RuntimeError, match=report):
        emulate(tmp_path, problem, tile, draw(problem, (1, 1, 1, 1, 1)))
