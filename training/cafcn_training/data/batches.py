"""Renders batches on the training device. A batch depends on nothing but its random generator."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.types import Array
from cafcn_training.batch import Batch
from cafcn_training.data.grouping import Grouping
from cafcn_training.data.scenes import Scenes, lay_out
from cafcn_training.data.store import Store
from cafcn_training.recipe import Batches


def make_batch(rng: np.random.Generator, store: Store, grouping: Grouping, spec: Batches) -> Batch:
    casts = [grouping.draw(rng, spec.group_size) for _ in range(spec.groups)]
    itself = np.tile(np.eye(spec.group_size, dtype=bool), (spec.groups, 1))
    if spec.augment == "flip":
        members = np.concatenate([cast.members for cast in casts])
        photos, mirrored = store.take(members), rng.random((len(members), 1, 1, 1)) < 0.5
        flipped = _tensor(mirrored, store)
        colour, common, salient = torch.lerp(photos, photos.flip(3), flipped).split([3, 1, 1], 1)
        references, banked = ~itself, ~itself
        shown = zip(store.photos[members].tolist(), mirrored.ravel().tolist(), strict=True)
        unchanged: tuple[tuple[int, bool] | None, ...] = tuple(shown)
    else:
        scenes = lay_out(rng, casts, store.boxes, spec.cached)
        colour, common, salient = _render(scenes, store)
        colour = _as_another_camera(rng, colour, ~scenes.whole, store)
        shown = zip(store.photos[scenes.photos[:, 0]].tolist(), (scenes.warps[:, 0, 0, 0] < 0).tolist(), strict=True)
        unchanged = tuple(key if whole else None for key, whole in zip(shown, scenes.whole, strict=True))
        references = _choose_references(rng, scenes.reliable, itself)
        banked = references | (itself & (rng.random((len(itself), 1)) < 0.5))
        # A picture that is its own only reference gives plain saliency.
        common = torch.lerp(common, salient, _tensor((references & itself).any(1), store)[:, None, None, None])
    pixels = (colour.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    cluttered, unlabelled = np.repeat([(cast.cluttered, cast.unlabelled) for cast in casts], spec.group_size, 0).T
    unlabelled |= cluttered & (references & itself).any(1)
    chosen = _tensor(references, store), _tensor(banked, store)
    return Batch(
        pixels, common, salient, *chosen, unchanged, _tensor(cluttered, store) > 0, _tensor(unlabelled, store) > 0
    )


def _choose_references(rng: np.random.Generator, reliable: Array, itself: Array) -> Array:
    """From one of the others to all of them. Strangers count among them only when they are outnumbered."""
    count, size = itself.shape
    holds_object = np.repeat(reliable.reshape(-1, size), size, axis=0)
    wanted = np.where(rng.random((count, 1)) < 0.5, size, rng.integers(1, size, (count, 1)))
    chosen = ((rng.random((count, size)) + itself).argsort(1).argsort(1) < wanted) & ~itself
    outnumbered = (chosen & holds_object).sum(1) >= 2 * (chosen & ~holds_object).sum(1) + 1
    chosen &= holds_object | outnumbered[:, None]
    alone = ~chosen.any(1) | (rng.random(count) < 0.04)
    return np.where(alone[:, None], itself, chosen)


def _render(scenes: Scenes, store: Store) -> tuple[Tensor, Tensor, Tensor]:
    def per_picture(values: Array) -> Tensor:
        return _tensor(values.reshape(len(values), -1, 1, 1), store)

    photos = store.take(scenes.photos.ravel())
    steps = (torch.arange(photos.shape[-1], device=store.device) + 0.5) * (2 / photos.shape[-1]) - 1
    x, y = steps[None, None, None, :], steps[None, None, :, None]
    along_x, along_y, offset = (per_picture(scenes.warps.reshape(-1, 2, 3)[..., i]) for i in range(3))
    grid = along_x * x + (along_y * y + offset)
    warped = F.grid_sample(photos, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False)
    tint = _tensor(scenes.colours.reshape(-1, 3, 4), store)
    colours = torch.baddbmm(tint[..., 3:], tint[..., :3], warped[:, :3].flatten(2)).view_as(warped[:, :3])
    back, front, back_mask, front_mask = colours[::2], colours[1::2], warped[::2, 3:4], warped[1::2, 3:4]

    backdrop = per_picture(scenes.backdrops)
    back = torch.lerp(back, backdrop[:, :3], backdrop[:, 3:] * (1 - back_mask))
    line = per_picture(scenes.panels)
    in_panel = line[:, :1] * x + line[:, 1:2] * y + line[:, 2:] > 0
    unmirrored = grid[1::2].abs().amax(1, keepdim=True) <= 1
    cover = torch.maximum(in_panel.float(), front_mask * unmirrored * per_picture(scenes.pasted))
    objects = torch.cat([back_mask * (1 - cover), torch.minimum(front_mask, cover)], 1)
    common = (objects * per_picture(scenes.is_member)).sum(1, keepdim=True)
    salient = torch.lerp(warped[::2, 4:], warped[1::2, 4:], cover).maximum(objects.sum(1, keepdim=True))
    return torch.lerp(back, front, cover), common, salient


def _as_another_camera(rng: np.random.Generator, colour: Tensor, chosen: Array, store: Store) -> Tensor:
    """Blur, sharpen and add noise. A mobile network otherwise leans on the training photos' own softness."""
    shape = (len(colour), 1, 1, 1)
    chosen = chosen.reshape(shape)
    sharpening = _tensor(rng.uniform(-1, 2, shape) * (rng.random(shape) < 0.7) * chosen, store)
    grain = _tensor(rng.uniform(0, 0.035, shape) * (rng.random(shape) < 0.35) * chosen, store)
    generator = torch.Generator(store.device).manual_seed(int(rng.integers(2**31)))
    noise = torch.randn(colour.shape, generator=generator, device=store.device)
    soft = F.avg_pool2d(colour, 3, stride=1, padding=1, count_include_pad=False)
    return torch.lerp(colour, soft, -sharpening).addcmul_(noise, grain)


def _tensor(values: Array, store: Store) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(store.device, non_blocking=True)
