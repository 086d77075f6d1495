"""What the matcher learns from, and is validated on."""

import gc
import io
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.types import Array
from cafcn_training import runs
from cafcn_training.data.episodes import Kind, make_episode
from cafcn_training.data.objects import Entry, Objects, list_objects, read_photo
from cafcn_training.data.scripts import Script, Shot, write_script
from cafcn_training.data.store import held_out
from cafcn_training.losses import fit_logistic
from cafcn_training.models import Network
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.recipe import Recipe
from cafcn_training.train.matching import Player

_DESCRIBED_SIDE, _DESCRIBED_AT_ONCE = 128, 32
_VALIDATION_EPISODES = {"cuda": 1024, "cpu": 112}
_REFERENCES = (1, 2, 3, 1, 4, 2, 1, 3)  # of one search after another


class EpisodeLessons:
    epochs_a_step = 0.0

    def __init__(self, network: SimilarityNetwork, samples: Sequence[Sample], recipe: Recipe, run: Path) -> None:
        self.network, spec = network, recipe.episodes
        counts: dict[Kind, int] = {"clip": spec.clips, "search": spec.searches, "close-up": spec.close_ups}
        self._kinds = [kind for kind, count in counts.items() for _ in range(count)]
        if recipe.compiled and spec.searches % len(_REFERENCES):
            raise InputError(f"compiled = true needs episodes.searches to be a multiple of {len(_REFERENCES)}")
        self._player, self._device = Player(network, recipe.compiled), network.saliency.weight.device
        forks = self._device.type == "cuda" and "fork" in multiprocessing.get_all_start_methods()
        self.composers = torch.get_num_threads() if forks else 0
        """The other processes that compose episodes. Without a GPU, the network needs the cores."""
        entries = list_objects(samples)
        # Kept, since an encoder that has trained on would describe the objects differently after a resume.
        if not (run / runs.DESCRIPTORS).exists():
            named = recipe.batches.described_by
            describer = runs.load_network(named)[0].to(self._device) if named else network
            np.save(buffer := io.BytesIO(), _describe(describer, entries))
            write_whole(run / runs.DESCRIPTORS, buffer.getvalue())
        described = np.load(run / runs.DESCRIPTORS)
        held = held_out([entry.sample for entry in entries], recipe.batches.held_out)
        self.training = Objects(entries, described[:, :-1], described[:, -1], ~held)
        self.validation = Objects(entries, described[:, :-1], described[:, -1], held) if held.any() else None

    def calibration_pictures(self) -> Tensor:
        """Groups of eight: the views of an episode, or whole photos, which the group's head is calibrated on too."""
        rng, objects, side = np.random.default_rng(0), self.training, self.network.input_size
        kinds: list[Kind] = ["clip", "search", "clip", "search"]
        episodes = [make_episode(rng, objects, side, kind, 2) for kind in kinds]
        groups = [(one.references + 2 * one.frames)[:8] for one in episodes]
        for anchor in objects.draw(rng, 4).tolist():
            members = np.resize([anchor, *objects.mates(rng, anchor, 6), *objects.draw(rng)], 8)
            groups.append([shrink(read_photo(objects.entries[index].sample.photo), side) for index in members])
        return torch.from_numpy(np.array(groups))

    def draw(self, seeds: Sequence[Sequence[int]]) -> Iterator[Script]:
        return self._scripts(self.training, [[*seed, 1] for seed in seeds])

    def loss(self, script: Script) -> Tensor:
        return self._player.play(script).loss

    @torch.no_grad()
    def validate(self, steps: int) -> dict[str, float]:
        """Scores on held-out objects, which also calibrate presence."""
        if self.validation is None or (matcher := self.network.matcher) is None:
            return {}
        enough = math.ceil(_VALIDATION_EPISODES[self._device.type] / len(self._kinds))
        rounds = min(enough, len(self.validation.entries), steps)
        scripts = self._scripts(self.validation, [[number] for number in range(rounds)])
        played = [self._player.play(script)[1:] for script in scripts]
        present, iou, presence = (torch.cat(column) for column in zip(*played, strict=True))
        clip, search, close_up = (
            torch.tensor([kind == name for kind in self._kinds], device=iou.device)
            for name in ("clip", "search", "close-up")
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

    def _scripts(self, objects: Objects, seeds: Any) -> Iterator[Script]:
        def compose(seed: Any) -> tuple[Any, ...]:
            rng, side = np.random.default_rng(seed), self.network.input_size
            counts = np.resize(np.roll(_REFERENCES, rng.integers(len(_REFERENCES))), len(self._kinds)).tolist()
            episodes = [make_episode(rng, objects, side, *one) for one in zip(self._kinds, counts, strict=True)]
            script = write_script(rng, episodes)
            return script.pixels, script.labels, script.owners, script.chosen, script.shots

        options: dict[str, Any] = {}
        if self.composers:
            cv2.setNumThreads(0)  # its threads do not survive a fork
            gc.collect()  # nor may a child free the GPU's memory
            options = {
                "num_workers": self.composers,
                "multiprocessing_context": "fork",
                "pin_memory": self._device.type == "cuda",
            }
        for *tensors, shots in DataLoader(seeds, None, collate_fn=compose, generator=torch.Generator(), **options):
            pixels, labels, owners, chosen, *shots = (
                one.to(self._device, non_blocking=True) for one in (*tensors, *shots)
            )
            yield Script(pixels, labels, owners, chosen, Shot(*shots))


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
