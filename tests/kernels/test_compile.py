"""NVRTC builds for the Jetsons and the H100, and their cache. No GPU is needed."""

import pytest

pytest.importorskip("cuda.bindings")

from cafcn_kernels.compile import build, cached_cubin, nvrtc_version
from cafcn_kernels.errors import KernelError
from cafcn_kernels.problem import Problem
from cafcn_kernels.tiles import Tile, default_tile

SMALL = Problem(4, 1, 8, 8, 8, True)
EXPORTED = {
    "shipped": (256, 1, 32, 128, 128),
    "cafcn": (49, 16, 49, 32, 256),
    "back": (784, 1, 49, 32, 64),
    "paper-1": (49, 1, 49, 32, 256),
    "paper-8": (49, 8, 49, 32, 256),
    "paper-64": (49, 64, 49, 32, 256),
    "second": (784, 1, 49, 32, 256),
    "match": (256, 1, 256, 192, 8),
    "match-fine": (1024, 1, 384, 32, 8),
}


@pytest.mark.parametrize(("architecture", "multiprocessors"), [(87, 16), (90, 132), (110, 20)])
@pytest.mark.parametrize("half", [True, False], ids=["fp16", "fp32"])
@pytest.mark.parametrize("shape", EXPORTED)
def test_default_tiles_compile_without_spills(shape, half, architecture, multiprocessors):
    if architecture == 110 and nvrtc_version() < (13, 0):
        pytest.skip("SM 110 needs CUDA 13")
    problem = Problem(*EXPORTED[shape], half)
    tiles = {default_tile(problem, batch, multiprocessors, architecture) for batch in range(1, 33)}
    assert len({tile.sharers for tile in tiles}) == 1
    for tile in tiles:
        log = build(problem, tile, architecture).log
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, tile
        assert "warning" not in log


def test_the_cache_is_reused_and_repaired(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFCN_CACHE", str(tmp_path))
    cubin = cached_cubin(SMALL, Tile(16), 87)
    (entry,) = (tmp_path / "kernels").iterdir()
    stored, inode = entry.read_bytes(), entry.stat().st_ino
    assert cubin.startswith(b"\x7fELF")
    assert cached_cubin(SMALL, Tile(16), 87) == cubin
    assert entry.stat().st_ino == inode

    entry.write_bytes(stored[:-100])
    assert cached_cubin(SMALL, Tile(16), 87) == cubin
    assert entry.read_bytes() == stored
    assert cached_cubin(SMALL, Tile(16), 90) != cubin
    assert cached_cubin(SMALL, Tile(32), 87) != cubin


def test_an_unusable_cache_is_not_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CAFCN_CACHE", str(tmp_path / "file"))
    assert cached_cubin(SMALL, Tile(16), 87).startswith(b"\x7fELF")


@pytest.mark.parametrize(("architecture", "message"), [(75, "needs SM 80"), (999, "could not compile")])
def test_an_unsupported_gpu_is_refused(architecture, message):
    with pytest.raises(KernelError, match=message):
        build(SMALL, Tile(16), architecture)


def test_a_cluster_is_refused_on_orin():
    with pytest.raises(KernelError, match="needs SM 90"):
        build(Problem(4, 2, 8, 8, 8, True), Tile(16, blocks=2), 87)


@pytest.mark.parametrize("tile", [Tile(24), Tile(16, 0), Tile(16, 1, 2), Tile(16, 17)], ids=str)
def test_an_unfit_tile_is_refused(tile):
    with pytest.raises(ValueError, match="does not fit"):
        build(SMALL, tile, 87)
