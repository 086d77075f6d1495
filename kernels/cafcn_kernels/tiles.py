"""How the work is cut into blocks and warps."""

from dataclasses import dataclass
from itertools import product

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
    # Independent of the batch, so that a picture's result is too, bit for bit.
    splits = min(problem.references, 8)
    row_warps = (1, 2, 4) if splits == 1 else (1,)
    for rows, channels in [(1, 16), *((rows, 32) for rows in row_warps), (row_warps[-1], 64)]:
        tile = Tile(channels, rows, splits)
        across, down, _ = tile.grid(problem, batch)
        if across * down * batch <= multiprocessors:
            return tile
    widest = Tile(128, row_warps[-1], splits)
    return widest if problem.half and splits == 1 and problem.channels > 64 else tile


def candidate_tiles(problem: Problem) -> list[Tile]:
    """The tiles worth timing."""
    if problem.references == 1:
        blocks = [(1, 1), (2, 1), (4, 1), (8, 1)]
    else:
        splits = sorted({min(problem.references, limit) for limit in (4, 8, 16)})
        blocks = [(rows, split) for rows, split in product((1, 2), splits) if rows * split <= 8 or rows == 1]
    tiles = (Tile(channels, *block) for channels, block in product(CHANNEL_CHOICES, blocks))
    return [tile for tile in tiles if tile.fits(problem)]
