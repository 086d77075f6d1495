"""The sizes that one build of the kernel serves, read from the shapes of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

Shapes = Sequence[Sequence[int]]
"""The shapes of Q, K, V, bias and weights, in that order."""

INPUT_RANKS = (3, 4, 4, 3, 2)
MAX_BATCH = 65535  # CUDA's limit on a grid's third dimension


@dataclass(frozen=True)
class Problem:
    """Everything but the batch. In the operator's letters: P, R, M, d and c."""

    queries: int
    references: int
    keys: int
    depth: int
    channels: int
    half: bool

    def __post_init__(self) -> None:
        if min(self.queries, self.references, self.keys, self.depth, self.channels) < 1:
            raise ValueError(f"Every size must be at least 1: {self}")
        if max(self.queries, self.references * self.keys) * max(self.depth, self.channels) >= 2**31:
            raise ValueError(f"One picture's tensors are too large for 32-bit indices: {self}")

    @classmethod
    def from_shapes(cls, shapes: Shapes, *, half: bool) -> "Problem":
        found = [tuple(shape) for shape in shapes]
        if tuple(map(len, found)) == INPUT_RANKS:
            (_, p, d), (_, r, m, c) = found[0], found[2]
            if [shape[1:] for shape in found] == [(p, d), (r, m, d), (r, m, c), (r, m), (r,)]:
                return cls(p, r, m, d, c, half)
        raise ValueError(f"Expected Q[B,P,d], K[B,R,M,d], V[B,R,M,c], bias[B,R,M], weights[B,R]; got {found}")


def batch_size(batches: Sequence[int]) -> int:
    """The output's batch, given the leading dimension of each input."""
    batch = max(batches)
    if not 1 <= batch <= MAX_BATCH or any(size not in (1, batch) for size in batches):
        raise ValueError(f"Each leading dimension must be 1 or the batch, up to {MAX_BATCH}; got {batches}")
    return batch
