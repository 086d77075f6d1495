"""How the work is cut into blocks and warps."""

from dataclasses import dataclass
from itertools import product
from math import prod

from cafcn_kernels.problem import Problem

WARP_QUERIES = 16
CHANNEL_CHOICES = (16, 32, 64, 128)
MAX_WARPS = 16
MAX_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Tile:
    """One block's share. Only `splits` changes the order of a sum, and so the result's last bits."""

    channels: int
    """Output channels that a warp computes. Fewer fill more of the GPU, but repeat the softmax more."""
    row_warps: int = 1
    """Warps with different queries. They share K and V through the L1 cache."""
    splits: int = 1
    """Warps that share out the references."""

    def __str__(self) -> str:
        return f"{self.channels}/{self.row_warps}/{self.splits}"

    @property
    def warps(self) -> int:
        return self.row_warps * self.splits

    def fits(self, problem: Problem) -> bool:
        shared_bytes = 4 * WARP_QUERIES * self.channels * self.warps if self.splits > 1 else 0
        return (
            self.channels in CHANNEL_CHOICES
            and 1 <= self.splits <= problem.references
            and 1 <= self.warps <= MAX_WARPS
            and shared_bytes <= MAX_SHARED_BYTES
        )

    def grid(self, problem: Problem, batch: int) -> tuple[int, int, int]:
        rows = WARP_QUERIES * self.row_warps
        return -(-problem.channels // self.channels), -(-problem.queries // rows), batch


def default_tile(problem: Problem, batch: int, multiprocessors: int) -> Tile:
    """The finest tile that runs in one wave: latency is lowest when no warp queues behind another."""
    # Independent of the batch, so that a picture's result is too, bit for bit. Sixteen warps leave
    # too few registers for FP32.
    splits = min(problem.references, 16 if problem.half else 8)
    if splits == 1:
        tiles = [Tile(16), Tile(32), Tile(32, 2), Tile(32, 4), Tile(64, 4), Tile(128, 4)]
    else:
        tiles = [Tile(channels, 1, splits) for channels in CHANNEL_CHOICES]
    tiles = [tile for tile in tiles if tile.fits(problem) and tile.channels <= max(problem.channels, 32)]
    return next((tile for tile in tiles if prod(tile.grid(problem, batch)) <= multiprocessors), tiles[-1])


def candidate_tiles(problem: Problem) -> list[Tile]:
    """The tiles worth timing."""
    if problem.references == 1:
        blocks = [(1, 1), (2, 1), (4, 1), (8, 1)]
    else:
        splits = sorted({min(problem.references, limit) for limit in (4, 8, 16)})
        blocks = [(rows, split) for rows, split in product((1, 2), splits) if rows * split <= 8 or rows == 1]
    tiles = (Tile(channels, *block) for channels, block in product(CHANNEL_CHOICES, blocks))
    return [tile for tile in tiles if tile.fits(problem)]
