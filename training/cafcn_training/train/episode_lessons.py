"""What the matcher learns from, and is validated on."""

import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import torch
from torch import Tensor

from cafcn_deploy.datasets import Sample
from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.types import Array
from cafcn_training import runs
from cafcn_training.data.episodes import Episode, Kind, make_episode
from cafcn_training.data.objects import Entry, Objects, list_objects, read_photo
from cafcn_training.data.store import held_out
from cafcn_training.losses import fit_logistic
from cafcn_training.models import Network
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.recipe import Recipe
from cafcn_training.train.matching import play

_DESCRIBED_SIDE, _DESCRIBED_AT_ONCE = 128, 32
_VALIDATION_ROUNDS = {"cuda": 128, "cpu": 16}


class EpisodeLessons:
    epochs_a_step = 0.0

    def __init__(self, network: SimilarityNetwork, samples: Sequence[Sample], recipe: Recipe, run: Path) -> None:
        self.network, spec = network, recipe.episodes
        counts: dict[Kind, int] = {"clip": spec.clips, "search": spec.searches, "close-up": spec.close_ups}
        self._kinds = [kind for kind, count in counts.items() for _ in range(count)]
        entries = list_objects(samples)
        # Kept, since an encoder that has trained on would describe the objects differently after a resume.
        if not (run / runs.DESCRIPTORS).exists():
            named = recipe.batches.described_by
            describer = runs.load_network(named)[0].to(network.saliency.weight.device) if named else network
            np.save(buffer := io.BytesIO(), _describe(describer, entries))
            write_whole(run / runs.DESCRIPTORS, buffer.getvalue())
        described = np.load(run / runs.DESCRIPTORS)
        held = held_out([entry.sample for entry in entries], recipe.batches.held_out)
        self.training = Objects(entries, described[:, :-1], described[:, -1], ~held)
        self.validation = Objects(entries, described[:, :-1], described[:, -1], held) if held.any() else None

    def episodes(self, rng: np.random.Generator, objects: Objects) -> list[Episode]:
        return [make_episode(rng, objects, self.network.input_size, kind) for kind in self._kinds]

    def calibration_pictures(self) -> Tensor:
        """Groups of eight: the views of an episode, or whole photos, which the group's head is calibrated on too."""
        rng, objects, side = np.random.default_rng(0), self.training, self.network.input_size
        kinds: list[Kind] = ["clip", "search", "clip", "search"]
        episodes = [make_episode(rng, objects, side, kind) for kind in kinds]
        groups = [(one.references + 2 * one.frames)[:8] for one in episodes]
        for anchor in objects.draw(rng, 4).tolist():
            members = np.resize([anchor, *objects.mates(rng, anchor, 6), *objects.draw(rng)], 8)
            groups.append([shrink(read_photo(objects.entries[index].sample.photo), side) for index in members])
        return torch.from_numpy(np.array(groups))

    def loss(self, rng: np.random.Generator) -> Tensor:
        return play(self.network, self.episodes(rng, self.training), rng).loss

    @torch.no_grad()
    def validate(self, steps: int) -> dict[str, float]:
        """Scores on held-out objects, which also calibrate presence."""
        if self.validation is None or (matcher := self.network.matcher) is None:
            return {}
        rng = np.random.default_rng(0)
        rounds = min(_VALIDATION_ROUNDS[matcher.log_sharpness.device.type], len(self.validation.entries), steps)
        played = [play(self.network, self.episodes(rng, self.validation), rng)[1:] for _ in range(rounds)]
        present, iou, presence = (torch.cat(column) for column in zip(*played, strict=True))
        clip, search, close_up = (
            torch.tensor([kind == name for kind in self._kinds], device=iou.device) for name in get_args(Kind)
        )
        scores = {"close_up_iou": iou[close_up & present]}
        for name, chosen in {"clip": clip, "search": search}.items():
            scores[f"{name}_iou"] = iou[chosen & present]
            scores[f"{name}_absent_rejected"] = presence[chosen & ~present] < 0
            scores[f"{name}_present_rejected"] = presence[chosen & present] < 0
        present, presence = present[:, ~close_up].flatten(), presence[:, ~close_up].flatten()
        if present.any() and not present.all():
            scale, shift = matcher.presence_calibration
            matcher.presence_calibration.copy_(fit_logistic((presence - shift) / scale, present.float()))
        return {name: round(values.float().mean().item(), 4) for name, values in scores.items() if len(values)}


@torch.no_grad()
def _describe(network: Network, entries: Sequence[Entry]) -> Array:
    """For each object, its mean embedding and then its area in pixels. Each photo is encoded once."""
    in_photo = defaultdict(list)
    for index, entry in enumerate(entries):
        in_photo[entry.sample.photo].append(index)
    side = network.input_size if network.downloads else _DESCRIBED_SIDE  # DINOv2's positions fit one size
    photos, rows, grid = list(in_photo), {}, side // 16
    for start in range(0, len(photos), _DESCRIBED_AT_ONCE):
        chunk = photos[start : start + _DESCRIBED_AT_ONCE]
        pixels = torch.from_numpy(np.stack([shrink(read_photo(photo), side) for photo in chunk]))
        embeddings = network.encode(pixels.to(next(network.parameters()).device))[1][0].cpu().numpy()
        for photo, embedding in zip(chunk, embeddings, strict=True):
            for index in in_photo[photo]:
                mask = np.ascontiguousarray(entries[index].read_mask()).view(np.uint8) * np.uint8(255)
                cover = cv2.resize(mask, (grid, grid), interpolation=cv2.INTER_AREA).ravel() + np.float32(1e-3)
                vector = cover @ embedding
                rows[index] = np.append(vector / np.linalg.norm(vector), cv2.countNonZero(mask))
    return np.array([rows[index] for index in range(len(entries))], np.float32)
