"""What one training step sees."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Whole groups of R pictures, one after another: B pictures in all."""

    pixels: Tensor
    """uint8 [B, side, side, 3]."""
    common: Tensor
    """[B, 1, side, side] in 0..1: the group's object."""
    salient: Tensor
    """[B, 1, side, side] in 0..1: every object, distractors included."""
    references: Tensor
    """[B, R] of 0 and 1: the pictures of its group that each one is decoded against."""
    banked: Tensor
    """[B, R]: the references, and at times the picture itself, as in a folder that is its own group."""
    unchanged: tuple[tuple[int, bool] | None, ...]
    """For a picture that is a whole photo: that photo's number, and whether it is mirrored."""
    cluttered: Tensor
    """[B]: whether `salient` marks everything that is labelled, prominent or not."""
    unlabelled: Tensor
    """[B]: whether `common` only says that there is an object, and a teacher knows better which."""
    trunk: tuple[Tensor, ...] = ()
    """The trunk's features, where they are at hand."""
    taught: tuple[Tensor, ...] = ()
    """A teacher's semantic features, embedding and mask, to imitate."""

    @property
    def present(self) -> Tensor:
        return self.common.mean((1, 2, 3)) > 0.001
