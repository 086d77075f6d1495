"""How the work is cut into blocks and warps."""

from dataclasses import dataclass
from itertools import product
from math import prod

from cafcn_kernels.problem import Problem

WARP_QUERIES = 16
CHANNEL_CHOICES = (16, 32, 64, 128)
BLOCK_CHOICES = (1, 2, 4, 8)
MAX_WARPS = 16
MAX_SHARED_BYTES = 48 * 1024
INBOX_BYTES = 8 * 1024  # the most that a cluster sends to one block for 16 queries
CLUSTER_ARCHITECTURE = 90
MANY_REFERENCES = 32  # one for each warp of the default cluster


@dataclass(frozen=True)
class Tile:
    """One block's share. Only `sharers` changes the order of a sum, and so the result's last bits."""

    channels: int
    """Output channels that a warp computes. Fewer fill more of the GPU, but repeat the softmax more."""
    row_warps: int = 1
    """Warps with different queries. They share K and V through the L1 cache."""
    splits: int = 1
    """Warps that share out the references."""
    blocks: int = 1
    """Blocks of a cluster that share them out further. More than one needs SM 90."""
    wide: bool = False
    """Whether a lane reads 16 bytes of V at a time, and not 8."""

    def __str__(self) -> str:
        return f"{self.channels}{'w' * self.wide}/{self.row_warps}/{self.splits}/{self.blocks}"

    @property
    def sharers(self) -> int:
        return self.splits * self.blocks

    @property
    def warps(self) -> int:
        return self.row_warps * self.splits

    def fits(self, problem: Problem) -> bool:
        shared_bytes = 4 * WARP_QUERIES * self.channels * self.warps if self.sharers > 1 else 0
        shared_bytes += INBOX_BYTES * self.row_warps if self.blocks > 1 else 0
        return (
            self.channels in CHANNEL_CHOICES
            and self.blocks in BLOCK_CHOICES
            and (not self.wide or self.channels >= (64 if problem.half else 32))
            and 1 <= self.sharers <= problem.references
            and 1 <= self.warps <= MAX_WARPS
            and shared_bytes <= MAX_SHARED_BYTES
        )

    def grid(self, problem: Problem, batch: int) -> tuple[int, int, int]:
        rows = WARP_QUERIES * self.row_warps
        return -(-problem.channels // self.channels) * self.blocks, -(-problem.queries // rows), batch


def default_tile(problem: Problem, batch: int, multiprocessors: int, architecture: int) -> Tile:
    """The finest tile that runs in one wave: latency is lowest when no warp queues behind another."""

    def warps(tile: Tile, pictures: int) -> int:
        return prod(tile.grid(problem, pictures)) * tile.warps

    # Within each list `sharers` is the same, so that a picture's result does not depend on the batch.
    if problem.references == 1:
        wave = 4 * multiprocessors
        tiles = [Tile(16, 2), Tile(32), Tile(64, wide=True)]
        if not problem.half or problem.depth > 32:  # scoring is dear, so repeat it less
            tiles.append(Tile(128, wide=True))
    else:
        wave = 8 * multiprocessors
        tiles = [Tile(channels, 1, min(problem.references, 8)) for channels in CHANNEL_CHOICES]
        leaves_room = warps(tiles[0], 1) <= wave
        if architecture >= CLUSTER_ARCHITECTURE and problem.references >= MANY_REFERENCES and leaves_room:
            # Two such blocks fit on a multiprocessor, so clusters find room however those are grouped.
            tiles = [Tile(min(128, max(32, 2 ** (problem.channels.bit_length() - 1))), 1, 4, 8, wide=not problem.half)]
    tiles = [tile for tile in tiles if tile.fits(problem) and tile.channels <= max(problem.channels, 32)]
    return next((tile for tile in tiles if warps(tile, batch) <= wave), tiles[-1])


def candidate_tiles(problem: Problem, architecture: int) -> list[Tile]:
    """The tiles worth timing."""
    if problem.references == 1:
        cuts = [(1, 1, 1), (2, 1, 1)]
    elif problem.references < MANY_REFERENCES:
        cuts = [(1, min(problem.references, 8), 1), (1, 16, 1), (1, 8, 2), (1, 4, 4)]
    else:
        cuts = [(1, 8, 1), (1, 16, 1), (1, 4, 4), (1, 8, 4), (1, 4, 8), (1, 8, 8), (1, 16, 4)]
    tiles = (Tile(channels, *cut, wide) for channels, cut, wide in product(CHANNEL_CHOICES, cuts, (False, True)))
    return [
        tile
        for tile in tiles
        if tile.fits(problem)
        and tile.channels <= max(problem.channels, 32)
        and (tile.blocks == 1 or (architecture >= CLUSTER_ARCHITECTURE and tile.channels > 16))
    ]
