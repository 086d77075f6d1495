"""Time the co-attention kernel against PyTorch's attention routes, all under CUDA graphs."""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from cafcn_kernels.compile import cached_cubin
from cafcn_kernels.launch import Kernel, current_device
from cafcn_kernels.problem import Problem
from cafcn_kernels.tiles import Tile, candidate_tiles, default_tile

CALLS_PER_GRAPH = 40
REPLAYS = 9
TOLERANCE = {True: 1e-3, False: 5e-5}  # on the relative error's norm, by `half`


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    batches: tuple[int, ...]

    @property
    def batch(self) -> int:
        return max(self.batches)


def cases() -> list[Case]:
    found = []
    for half in (True, False):
        found += [Case("shipped", Problem(256, 1, 32, 128, 128, half), (b, 1, 1, b, 1)) for b in (1, 8, 32)]
        found += [Case("cafcn", Problem(49, 16, 49, 32, 256, half), (b, 1, 1, 1, b)) for b in (1, 8)]
        found += [Case("back", Problem(784, 1, 49, 32, 64, half), (1, b, 1, 1, b)) for b in (1, 8)]
        for r in (1, 8, 64):
            found += [Case("paper", Problem(49, r, 49, 32, 256, half), (b, 1, 1, 1, b)) for b in (1, 8)]
        found += [Case("second", Problem(784, 1, 49, 32, 256, half), (1, b, b, 1, 1)) for b in (1, 8)]
        found += [Case("match", Problem(256, 1, 256, 192, 8, half), (1, 1, 1, 1, 1))]
        found += [Case("match-fine", Problem(1024, 1, 384, 32, 8, half), (1, 1, 1, 1, 1))]
    return found


def draw(case: Case) -> list[Tensor]:
    problem = case.problem
    r, m, d = problem.references, problem.keys, problem.depth
    shapes = [(problem.queries, d), (r, m, d), (r, m, problem.channels), (r, m), (r,)]
    q, k, v, bias, weights = (
        torch.randn(batch, *shape, device="cuda") for batch, shape in zip(case.batches, shapes, strict=True)
    )
    dtype = torch.float16 if problem.half else torch.float32
    return [(q * 2 / d**0.5).to(dtype), k.to(dtype), v.to(dtype), bias, weights.abs() + 0.1]


def torch_routes(inputs: Sequence[Tensor]) -> dict[str, Callable[[], Tensor]]:
    """PyTorch's routes. Casting the bias, aligning it and normalising the weights are left untimed."""
    q, k, v, bias, weights = inputs
    batch, (_, p, _), (_, r, m, c) = max(map(len, inputs)), q.shape, v.shape
    q, bias = q[:, None], bias.to(q.dtype)[:, :, None]
    shares = (weights / weights.sum(1, keepdim=True)).to(q.dtype).expand(batch, r)[:, None].contiguous()
    mask = pad(bias, (0, -m % 16))[..., :m].expand(batch, r, p, m)
    wide_q, wide_k, wide_v = (x.expand(batch, r, -1, -1) for x in (q, k, v))

    def matmul() -> Tensor:
        if len(k) > 1:
            attended = (q @ k.mT + bias).softmax(-1) @ v
        else:  # One product for the whole batch, so that shared K and V are not copied.
            logits = (q[:, 0] @ k.flatten(0, 2).T).view(-1, p, r, m) + bias.transpose(1, 2)
            attended = logits.softmax(-1).view(-1, r, m).transpose(0, 1) @ v[0]
            if r > 1:
                return (shares @ attended.view(r, batch, p * c).transpose(0, 1)).view(batch, p, c)
        return attended.view(batch, p, c)

    def sdpa() -> Tensor:
        attended = scaled_dot_product_attention(wide_q, wide_k, wide_v, mask, scale=1.0)
        if r == 1:
            return attended[:, 0]
        if attended.is_contiguous():
            return (shares @ attended.flatten(2)).view(batch, p, c)
        # The fused kernels store the references inside the positions.
        return (shares[:, None] @ attended.transpose(1, 2))[:, :, 0]

    return {"matmul": matmul, "sdpa": sdpa}


def kernel_route(case: Case, inputs: Sequence[Tensor], tile: Tile) -> Callable[[], Tensor]:
    kernel = Kernel(case.problem, tile=tile)
    out = inputs[0].new_full((case.batch, case.problem.queries, case.problem.channels), torch.nan)
    addresses = [tensor.data_ptr() for tensor in inputs]

    def launch() -> Tensor:
        kernel.launch(addresses, case.batches, out.data_ptr(), torch.cuda.current_stream().cuda_stream)
        return out

    return launch


def microseconds(route: Callable[[], object]) -> float:
    """The median time of one call, in a graph of many. Inputs stay in L2, as after a layer before."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(CALLS_PER_GRAPH):
        route()
    graph.capture_end()
    marks: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = map(torch.cuda.Event.elapsed_time, marks, marks[1:])
    return float(statistics.median(times)) * 1000 / CALLS_PER_GRAPH


def measure_case(case: Case, tiles: Sequence[Tile]) -> dict[str, Any]:
    """Check every route against float64, then time it. The first tile is the default one."""
    inputs = draw(case)
    expected = torch_routes([tensor.double() for tensor in inputs])["matmul"]()

    def timed(name: str, route: Callable[[], Tensor], tolerance: float) -> tuple[float, float]:
        error = float((route() - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise RuntimeError(f"{name} is wrong for {case}: relative error {error:.1e}")
        return microseconds(route), error

    routes = torch_routes(inputs)
    theirs = {"matmul": timed("matmul", routes["matmul"], 1e-2)[0]}
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        theirs["sdpa"] = timed("SDPA", routes["sdpa"], 1e-2)[0]
    with suppress(RuntimeError):  # PyTorch's own choice may be cuDNN, which does not take every layout
        theirs["sdpa"] = min(theirs["sdpa"], timed("SDPA", routes["sdpa"], 1e-2)[0])
    tolerance = TOLERANCE[case.problem.half]
    ours = {str(tile): timed(f"Tile {tile}", kernel_route(case, inputs, tile), tolerance) for tile in tiles}
    time, error = ours[str(tiles[0])]
    return {
        "shape": case.name,
        "type": "fp16" if case.problem.half else "fp32",
        "references": case.problem.references,
        "batch": case.batch,
        "tile": str(tiles[0]),
        "kernel_us": time,
        "matmul_us": theirs["matmul"],
        "sdpa_us": theirs["sdpa"],
        "speedup": min(theirs.values()) / time,
        "error": error,
        "tiles_us": {tile: figures[0] for tile, figures in ours.items()},
    }


def measure(*, sweep: bool = False) -> dict[str, Any]:
    """The figures for every shape that the models export. `sweep` times the other tiles too."""
    torch.manual_seed(0)
    one = torch.ones(1, device="cuda").neg_()  # also makes the primary context current
    device = current_device()
    tiles = {}
    for case in cases():
        default = default_tile(case.problem, case.batch, device.multiprocessors, device.architecture)
        others = candidate_tiles(case.problem, device.architecture) if sweep else []
        tiles[case] = list(dict.fromkeys([default, *others]))
    builds = {(case.problem, tile) for case in tiles for tile in tiles[case]}
    with ThreadPoolExecutor() as pool:  # NVRTC runs without the GIL
        list(pool.map(partial(cached_cubin, architecture=device.architecture), *zip(*builds, strict=True)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = [measure_case(case, tiles[case]) for case in tiles]
        floor = microseconds(one.neg_)
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "floor_us": floor, "rows": rows}


def print_table(report: dict[str, Any]) -> None:
    print(f"{report['gpu']}, torch {report['torch']}. A one-element kernel takes {report['floor_us']:.2f} us.")
    print("shape   type  R  B        tile  kernel  matmul    sdpa  ratio    error")
    for row in report["rows"]:
        print(
            "{shape:7} {type} {references:2} {batch:2} {tile:>11} {kernel_us:7.2f} {matmul_us:7.2f} "
            "{sdpa_us:7.2f} {speedup:6.2f} {error:8.1e}".format(**row)
        )
        if len(row["tiles_us"]) > 1:
            ranked = sorted(row["tiles_us"].items(), key=lambda item: item[1])
            print("   ", "  ".join(f"{tile}={time:.2f}" for tile, time in ranked[:6]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="time every sensible tile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    report = measure(sweep=options.sweep)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    print_table(report)


if __name__ == "__main__":
    main()
