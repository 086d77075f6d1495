"""What every model is: an encoder, a bank maker and a decoder, with a loss to train them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from cafcn_deploy.bundle.manifest import Download
from cafcn_training.batch import Batch

Tensors = tuple[Tensor, ...]


class Decoded(NamedTuple):
    logits: Tensor
    """[B, 1, h, w]: the mask, before the sigmoid."""
    presence: Tensor
    """[B]: the log likelihood ratio that the group's object is in the picture."""
    attention: Tensor
    """[B, 1, h', w'] in 0..1: where the picture answers to its references."""
    side_logits: Tensors = ()
    """Coarser masks that only the loss reads."""


class Graphs(Protocol):
    """The three steps that are exported: a `Network`'s own, or its matcher's."""

    @property
    def make_bank(self) -> Callable[..., Tensors]: ...

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensors]: ...

    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded: ...


class Network(nn.Module, ABC):
    input_size: int
    normalise: nn.Module
    backbone: nn.Module
    """The pretrained part, which has a learning rate of its own."""
    bank_capacity: ClassVar[int]
    includes_self: ClassVar[bool] = False
    judges_presence: ClassVar[bool] = False
    downloads: ClassVar[dict[str, Download]] = {}
    """Frozen submodules, by attribute, whose weights are fetched and never stored."""

    @abstractmethod
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensors]:
        """uint8 [B, side, side, 3] to summaries [B, ...] and features, each [B, ...]."""

    @abstractmethod
    def make_bank(self, summaries: Tensor, valid: Tensor) -> Tensors:
        """Summaries [N, R, ...] and 0/1 marks [N, R] to N banks. N is 1 outside training."""

    @abstractmethod
    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded:
        """Features against one shared bank, or one each. Weights [B, R] pick each picture's references."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    def trunk(self, image: Tensor) -> Tensors:
        """The features of a normalised picture that `Batch.trunk` may stand in for."""
        raise NotImplementedError

    def describe(self, pixels: Tensor, masks: Tensor) -> Tensor:
        """A unit vector for the object under each mask, by which lookalikes are grouped."""
        raise NotImplementedError

    def calibrate_presence(self, presence: Tensor, present: Tensor) -> None:
        """Rescale `presence` from held-out pictures, in a model that judges it."""

    def predict(self, batch: Batch, encoded: tuple[Tensor, Tensors] | None = None) -> Decoded:
        """Decode each picture of a training batch against its own references."""
        summaries, features = encoded or self.encode(batch.pixels)
        size = batch.references.shape[1]
        references, banked = batch.references, batch.banked
        if self.includes_self:
            itself = torch.eye(size, device=references.device).repeat(len(references) // size, 1)
            references = banked = references.maximum(itself)
        groups = summaries.unflatten(0, (-1, size)).repeat_interleave(size, dim=0)
        return self.decode(features, self.make_bank(groups, banked), references)

    def stored_state(self) -> dict[str, Tensor]:
        """The weights that a run or a bundle keeps."""
        return {k: v for k, v in self.state_dict().items() if k.split(".")[0] not in self.downloads}

    def load_stored_state(self, state: dict[str, Tensor]) -> None:
        fetched = {k: v for k, v in self.state_dict().items() if k.split(".")[0] in self.downloads}
        self.load_state_dict(state | fetched)
