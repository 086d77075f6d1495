"""Compile the kernel with NVRTC, and keep the result on disk."""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc
from platformdirs import user_cache_dir

from cafcn_kernels.errors import KernelError, checked
from cafcn_kernels.problem import Problem
from cafcn_kernels.tiles import CLUSTER_ARCHITECTURE, Tile

SOURCE = Path(__file__).with_name("coattention.cu")
OLDEST_ARCHITECTURE = 80  # the first with both tensor-core instructions
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str
    """The assembler's report of registers and spills."""


def definitions(problem: Problem, tile: Tile) -> list[str]:
    """The compiler options that specialise the source."""
    if not tile.fits(problem):
        raise ValueError(f"{tile!r} does not fit {problem}")
    values = {
        "SIZE_P": problem.queries,
        "SIZE_R": problem.references,
        "SIZE_M": problem.keys,
        "SIZE_D": problem.depth,
        "SIZE_C": problem.channels,
        "IS_HALF": int(problem.half),
        "TILE_CHANNELS": tile.channels,
        "TILE_ROW_WARPS": tile.row_warps,
        "TILE_SPLITS": tile.splits,
        "TILE_BLOCKS": tile.blocks,
        "TILE_WIDE": int(tile.wide),
    }
    return [f"-D{name}={value}" for name, value in values.items()]


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise KernelError("NVRTC is missing: install the CUDA toolkit or nvidia-cuda-nvrtc") from error
    return major, minor


def build(problem: Problem, tile: Tile, architecture: int) -> Build:
    """Compile for an SM version such as 87. Needs no GPU."""
    if architecture < OLDEST_ARCHITECTURE:
        raise KernelError(f"The kernel needs SM {OLDEST_ARCHITECTURE} or later, not SM {architecture}")
    if tile.blocks > 1 and architecture < CLUSTER_ARCHITECTURE:
        raise KernelError(f"A cluster needs SM {CLUSTER_ARCHITECTURE} or later, not SM {architecture}")
    major, minor = nvrtc_version()
    options = [f"-arch=sm_{architecture}", "-std=c++17", "--ptxas-options=-v", *definitions(problem, tile)]
    if (major, minor) >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's cache would come without the report
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], []), "start NVRTC")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw_log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program), "size NVRTC's log"))
        checked(nvrtc.nvrtcGetProgramLog(program, raw_log), "read NVRTC's log")
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise KernelError(f"NVRTC {major}.{minor} could not compile for SM {architecture}:\n{log}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program), "size the cubin"))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin), "read the cubin")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Build(cubin, log)


def cache_folder() -> Path:
    return Path(os.environ.get("CAFCN_CACHE") or user_cache_dir("cafcn-deploy")) / "kernels"


def cached_cubin(problem: Problem, tile: Tile, architecture: int) -> bytes:
    """`build`'s cubin, from disk where an intact copy is there."""
    identity = repr((definitions(problem, tile), architecture, nvrtc_version())).encode()
    path = cache_folder() / f"{hashlib.sha256(SOURCE.read_bytes() + identity).hexdigest()[:32]}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        # The driver is given no length, so a truncated cubin could crash it.
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin = build(problem, tile, architecture).cubin
    with suppress(OSError):  # a read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    return cubin
