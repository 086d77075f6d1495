"""The training loop. Each step is seeded by its number, so a resumed run repeats an unbroken one."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import distributed, nn

from cafcn_deploy.datasets import Sample, open_dataset
from cafcn_deploy.errors import CafcnError, InputError, OutputError
from cafcn_deploy.files import PARTIAL_SUFFIX, write_whole
from cafcn_training import runs
from cafcn_training.data.batches import make_batch
from cafcn_training.data.gist import GistGrouping, describe_scenes
from cafcn_training.data.grouping import FolderGrouping, LookalikeGrouping, describe
from cafcn_training.data.store import Store
from cafcn_training.models import Network
from cafcn_training.recipe import Recipe
from cafcn_training.train.optimiser import make_optimiser, set_rate
from cafcn_training.train.validation import validate

_CHECKPOINT_SECONDS = 60
_LOG_STEPS = 10
_CALIBRATION_GROUPS = 8
# Emulated BF16 is slower than FP32, so a CPU mixes precisions only where it has the instructions.
_CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class Progress:
    step: int
    done: float
    """From 0 to 1, by steps or by time, whichever ends first."""
    figures: dict[str, float]


def train(
    recipe: Recipe,
    data: Sequence[Path],
    run: Path,
    init: str | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
) -> Iterator[Progress]:
    """Train, or resume the run in that folder. Under torchrun, only the first process yields and writes."""
    deadline = time.monotonic() + 60 * minutes if minutes is not None else float("inf")
    samples = [sample for root in data for sample in open_dataset(root).samples]
    with _processes() as (device, rank), _claimed(run, rank):
        trainer = _Trainer(_starting_state(recipe, samples, run, init), samples, run, device, rank)
        yield from trainer.steps(min(recipe.steps, recipe.steps if max_steps is None else max_steps), deadline)


def has_gpu() -> bool:
    return torch.cuda.is_available()


@contextmanager
def _processes() -> Iterator[tuple[torch.device, int]]:
    device = torch.device("cpu")
    if has_gpu():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield device, 0
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device, distributed.get_rank()
    finally:
        distributed.destroy_process_group()


@contextmanager
def _claimed(run: Path, rank: int) -> Iterator[None]:
    run.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(run / f".lock-{rank}", timeout=0):
            yield
    except Timeout:
        raise OutputError(f"{run}: another `train` is writing here") from None


def _starting_state(recipe: Recipe, samples: Sequence[Sample], run: Path, init: str | None) -> runs.State:
    names = json.dumps([(sample.group, sample.stem) for sample in samples])
    resumed = (run / runs.CHECKPOINT).exists()
    recipe = runs.with_saliency_recorded(recipe, run if resumed else init)
    state = runs.State(recipe=recipe, init=init, data=hashlib.sha256(names.encode()).hexdigest()[:16])
    if not resumed:
        if any(not path.name.startswith(".") for path in run.iterdir()):
            raise OutputError(f"{run}: holds other files; give --out a new folder")
        return state
    stored = runs.read_state(run)
    if changed := [key for key in ("recipe", "init", "data") if getattr(stored, key) != getattr(state, key)]:
        raise InputError(f"{run}: this run began with another {' and '.join(changed)}; give --out a new folder")
    return stored


class _Trainer:
    def __init__(self, state: runs.State, samples: Sequence[Sample], run: Path, device: torch.device, rank: int):
        self.state, self.run, self.device, self.rank = state, run, device, rank
        self.recipe = recipe = state.recipe
        resumed = (run / runs.CHECKPOINT).exists()
        torch.manual_seed(recipe.seed)
        if source := (run if resumed else state.init):
            network, began_with = runs.load_network(source)
            if began_with.network != recipe.network:
                raise InputError(f"{source}: its network is not the one in the recipe's [network] table")
        else:
            network = runs.new_network(recipe.network)
        self.network = self._placed(network)
        self.teacher = self._placed(runs.load_network(recipe.teacher)[0]) if recipe.teacher else None
        self.optimiser = make_optimiser(self.network, recipe.optimiser)
        if resumed:
            runs.restore_optimiser(run, self.optimiser)
        self.store = Store(samples, network.input_size, device, run)
        self.training, self.validation = self._groupings()
        self.wrapped: nn.Module = self.network
        if distributed.is_initialized():
            self.wrapped = nn.parallel.DistributedDataParallel(self.network, find_unused_parameters=True)
        if rank == 0:
            self._save()
            self._prepare_folder()

    def _placed(self, network: Network) -> Network:
        return network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def _groupings(self) -> tuple[FolderGrouping, FolderGrouping | None]:
        parts = [part for part in self.store.split(self.recipe.batches.held_out) if len(part)]
        if self.recipe.batches.grouping == "lookalike":
            # A trained backbone would describe the photos differently after a resume.
            describer = self.teacher or self.network
            if describer is self.network and not describer.downloads:
                raise InputError('grouping = "lookalike" needs a teacher, or a network with a frozen DINOv2')
            descriptors = describe(self.store, describer)
            groupings: list[FolderGrouping] = [LookalikeGrouping(self.store, p, descriptors) for p in parts]
        elif self.recipe.batches.grouping == "gist":
            descriptors = describe_scenes(self.store)
            groupings = [GistGrouping(self.store, part, descriptors) for part in parts]
        else:
            groupings = [FolderGrouping(self.store, part) for part in parts]
        return groupings[0], groupings[1] if len(groupings) > 1 else None

    def _prepare_folder(self) -> None:
        """Keep pictures for `export` to calibrate on, and drop log lines that the checkpoint does not cover."""
        for left_by_a_kill in self.run.glob(f".*{PARTIAL_SUFFIX}"):
            left_by_a_kill.unlink()
        spec = msgspec.structs.replace(self.recipe.batches, groups=_CALIBRATION_GROUPS, group_size=8)
        batch = make_batch(np.random.default_rng(0), self.store, self.training, spec)
        write_whole(self.run / runs.CALIBRATION, save({"pixels": batch.pixels.cpu().unflatten(0, (-1, 8))}))
        log = self.run / runs.LOG
        lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= self.state.step]
        write_whole(log, b"".join(kept))

    def steps(self, last: int, deadline: float) -> Iterator[Progress]:
        step, total = self.state.step, self.recipe.steps
        began = saved = time.monotonic()
        began_at, losses, spent = step / total, [], 0.0
        while step < last and spent < 1:
            # A time limit squeezes the rest of the schedule into the time that there is.
            losses.append(self._step(step, max(step / total, began_at + (1 - began_at) * spent)))
            step += 1
            if deadline < float("inf"):  # agreeing waits for the device
                spent = self._agreed((time.monotonic() - began) / max(deadline - began, 1e-9))
            ended = step == last or spent >= 1
            validating = ended or step % self.recipe.validate_every == 0
            if self.rank or not (validating or step % _LOG_STEPS == 0):
                continue
            figures = {"loss": round(torch.stack(losses).mean().item(), 4)}
            losses.clear()
            if not np.isfinite(figures["loss"]):
                raise CafcnError(f"the loss is not finite at step {step}; lower the recipe's rate")
            if validating and self.validation:
                figures |= validate(self.network, self.store, self.validation, self.recipe.batches)
            with (self.run / runs.LOG).open("a") as log:
                print(json.dumps({"step": step} | figures), file=log)
            if validating or time.monotonic() - saved > _CHECKPOINT_SECONDS:
                self.state = msgspec.structs.replace(self.state, step=step)
                self._save()
                saved = time.monotonic()
            yield Progress(step, min(1, max(step / last, spent)), figures)

    def _step(self, step: int, progress: float) -> torch.Tensor:
        recipe = self.recipe
        rng = np.random.default_rng([recipe.seed, step, self.rank])
        torch.manual_seed(int(rng.integers(2**31)))
        batch = make_batch(rng, self.store, self.training, recipe.batches)
        processes = distributed.get_world_size() if distributed.is_initialized() else 1
        epoch = step * len(batch.pixels) * processes / len(self.training.indices)
        set_rate(self.optimiser, recipe.optimiser, progress, epoch)
        if not self.network.training:
            self._start_training()
        mixed = torch.cuda.is_bf16_supported() if self.device.type == "cuda" else _CPU_HAS_BF16
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            loss: torch.Tensor = self.wrapped(batch, self.teacher)
        self.optimiser.zero_grad()
        loss.backward()
        if recipe.optimiser.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), recipe.optimiser.clip)
        self.optimiser.step()
        return loss.detach()

    def _start_training(self) -> None:
        self.network.train()
        # A bundle's batch norms are folded away, and a few photos would give poor statistics anyway.
        for module in self.network.modules() if self.state.init else ():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()

    def _agreed(self, value: float) -> float:
        """The first process's value, so that all of them stop at the same step."""
        if not distributed.is_initialized():
            return value
        shared = torch.tensor(value, device=self.device)
        distributed.broadcast(shared, 0)
        return shared.item()

    def _save(self) -> None:
        runs.save_checkpoint(self.run, self.state, self.network, self.optimiser)
