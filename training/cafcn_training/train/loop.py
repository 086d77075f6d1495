"""The training loop. Each step is seeded by its number, so a resumed run repeats an unbroken one."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import distributed, nn

from cafcn_deploy.datasets import UNGROUPED, Sample, open_dataset
from cafcn_deploy.errors import CafcnError, InputError, OutputError
from cafcn_deploy.files import PARTIAL_SUFFIX, cache_folder, write_whole
from cafcn_training import runs
from cafcn_training.data.labelling import Labeller
from cafcn_training.models import Network
from cafcn_training.models.norms import unfold_batch_norms
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.precision import mixed
from cafcn_training.recipe import Recipe
from cafcn_training.train.episode_lessons import EpisodeLessons
from cafcn_training.train.group_lessons import GroupLessons
from cafcn_training.train.optimiser import freeze, make_optimiser, set_rate
from cafcn_training.train.replay import WARM_UP_STEPS, Replay, compile_if

_CHECKPOINT_SECONDS = 60
_LOG_STEPS = 10


@dataclass(frozen=True)
class Progress:
    step: int
    done: float
    """From 0 to 1, by steps or by time, whichever ends first."""
    figures: dict[str, float]
    """Empty while boxes are being labelled, before the first step."""


def train(
    recipe: Recipe,
    data: Sequence[Path],
    run: Path,
    init: str | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
) -> Iterator[Progress]:
    """Train, or resume the run in that folder. Under torchrun, only the first process yields and writes."""
    datasets = [open_dataset(root, training=True).samples for root in data]
    samples = join_datasets(datasets)
    with _processes() as (device, rank), _claimed(run, rank):
        state = _starting_state(recipe, [sample for dataset in datasets for sample in dataset], run, init)
        for done in Labeller(cache_folder() / "labels", device).complete(samples):
            if rank == 0:
                yield Progress(state.step, done, {})
        deadline = time.monotonic() + 60 * minutes if minutes is not None else float("inf")
        trainer = _Trainer(state, samples, run, device, rank)
        yield from trainer.steps(min(recipe.steps, recipe.steps if max_steps is None else max_steps), deadline)


def has_gpu() -> bool:
    return torch.cuda.is_available()


def join_datasets(datasets: Sequence[Sequence[Sample]]) -> list[Sample]:
    """Two datasets may mean different things by one group's name, so their groups stay apart."""
    samples: list[Sample] = []
    for number, dataset in enumerate(datasets):
        taken = {sample.group for sample in samples} - {UNGROUPED}
        samples += [replace(one, group=f"{one.group}/{number}") if one.group in taken else one for one in dataset]
    return samples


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
    recipe = runs.with_parts_kept(recipe, run if resumed else init)
    labels = hashlib.sha256()
    for path in dict.fromkeys(sample.mask_file for sample in samples):
        labels.update(path.read_bytes() if path else b"")
    data = hashlib.sha256(names.encode()).hexdigest()[:16]
    state = runs.State(recipe=recipe, init=init, data=data, labels=labels.hexdigest()[:16])
    if not resumed:
        if any(not path.name.startswith(".") and path.name != runs.DESCRIPTORS for path in run.iterdir()):
            raise OutputError(f"{run}: holds other files; give --out a new folder")
        return state
    stored = runs.read_state(run)
    if changed := [key for key in ("recipe", "init", "data") if getattr(stored, key) != getattr(state, key)]:
        raise InputError(f"{run}: this run began with another {' and '.join(changed)}; give --out a new folder")
    if stored.labels not in (None, state.labels):
        raise InputError(f"{run}: its masks have changed since it began; to learn from them, give --out a new folder")
    return msgspec.structs.replace(stored, format=runs.FORMAT, labels=state.labels)


class _Objective(nn.Module):
    """Lets DistributedDataParallel see a loss that takes several passes through the network as one call."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


class _Trainer:
    def __init__(self, state: runs.State, samples: Sequence[Sample], run: Path, device: torch.device, rank: int):
        self.state, self.run, self.device, self.rank = state, run, device, rank
        compiles = device.type == "cuda" and not distributed.is_initialized() and not state.recipe.batches.cached
        self.recipe = recipe = msgspec.structs.replace(state.recipe, compiled=state.recipe.compiled and compiles)
        resumed = (run / runs.CHECKPOINT).exists()
        torch.manual_seed(recipe.seed)
        source = run if resumed else state.init
        network = runs.continued_network(source, recipe.network) if source else runs.new_network(recipe.network)
        self.network = self._placed(network)
        teacher = self._placed(runs.load_network(recipe.teacher)[0]) if recipe.teacher else None
        freeze(self.network, recipe)
        self.optimiser = make_optimiser(self.network, recipe)
        if resumed:
            runs.restore_optimiser(run, self.optimiser)
        self.lessons: list[GroupLessons | EpisodeLessons] = []
        if recipe.trains != "matcher":
            self.lessons.append(GroupLessons(network, teacher, samples, recipe, run))
        if recipe.trains != "head" and isinstance(network, SimilarityNetwork) and network.matcher:
            self.lessons.append(EpisodeLessons(network, samples, recipe, run))
        if recipe.live_norms and state.init and not resumed and isinstance(first := self.lessons[0], GroupLessons):
            unfold_batch_norms(network, lambda: network.predict(first.calibration_batch()))
        self._trunk = compile_if(recipe.compiled, lambda pixels: network.trunk(network.normalise(torch.cat(pixels))))
        self._passes = Replay(self._backward) if recipe.compiled else self._backward
        self.wrapped: nn.Module = _Objective(self.network)
        if distributed.is_initialized():
            self.wrapped = nn.parallel.DistributedDataParallel(self.wrapped, find_unused_parameters=True)
        if rank == 0:
            self._save()
            self._prepare_folder()

    def _placed(self, network: Network) -> Network:
        return network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def _prepare_folder(self) -> None:
        """Keep pictures for `export` to calibrate on, and drop log lines that the checkpoint does not cover."""
        for left_by_a_kill in self.run.glob(f".*{PARTIAL_SUFFIX}"):
            left_by_a_kill.unlink()
        write_whole(self.run / runs.CALIBRATION, save({"pixels": self.lessons[0].calibration_pictures()}))
        log = self.run / runs.LOG
        lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= self.state.step]
        write_whole(log, b"".join(kept))

    def steps(self, last: int, deadline: float) -> Iterator[Progress]:
        step, total = self.state.step, self.recipe.steps
        began = saved = time.monotonic()
        began_at, losses, spent = step / total, [], 0.0
        seeds = [(self.recipe.seed, number, self.rank) for number in range(step, last)]
        drawn = zip(*(lessons.draw(seeds) for lessons in self.lessons), strict=True)
        compiled_by = step + WARM_UP_STEPS * self.recipe.compiled
        while step < last and spent < 1:
            # A time limit squeezes the rest of the schedule into the time that there is.
            losses.append(self._step(step, next(drawn), max(step / total, began_at + (1 - began_at) * spent)))
            step += 1
            if step <= compiled_by:
                began = time.monotonic()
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
            for lessons in self.lessons if validating else ():
                self.network.eval()
                with torch.compiler.set_stance("force_eager") if self.recipe.compiled else nullcontext():
                    figures |= lessons.validate(step)
            with (self.run / runs.LOG).open("a") as log:
                print(json.dumps({"step": step} | figures), file=log)
            if validating or time.monotonic() - saved > _CHECKPOINT_SECONDS:
                self.state = msgspec.structs.replace(self.state, step=step)
                self._save()
                saved = time.monotonic()
            yield Progress(step, min(1, max(step / last, spent)), figures)

    def _step(self, step: int, drawn: tuple[Any, ...], progress: float) -> torch.Tensor:
        recipe = self.recipe
        torch.manual_seed(int(np.random.default_rng([recipe.seed, step, self.rank]).integers(2**31)))
        processes = distributed.get_world_size() if distributed.is_initialized() else 1
        epoch = step * processes * self.lessons[0].epochs_a_step
        set_rate(self.optimiser, recipe.optimiser, progress, epoch)
        if not self.network.training:
            self._start_training()
        loss = self._passes(drawn)
        if recipe.optimiser.clip:
            nn.utils.clip_grad_norm_(self.network.parameters(), recipe.optimiser.clip)
        self.optimiser.step()
        return loss

    def _backward(self, drawn: tuple[Any, ...]) -> torch.Tensor:
        self.optimiser.zero_grad()
        with mixed(self.device):
            loss: torch.Tensor = self.wrapped(lambda: self._loss(drawn))
        loss.backward()
        return loss.detach()

    def _loss(self, drawn: tuple[Any, ...]) -> torch.Tensor:
        if len(drawn) > 1:  # in one pass, so that the trunk's batch norms always meet the same mixture
            pixels = [one.pixels for one in drawn]
            trunks = zip(*(maps.split([len(part) for part in pixels]) for maps in self._trunk(pixels)), strict=True)
            drawn = tuple(replace(one, trunk=trunk) for one, trunk in zip(drawn, trunks, strict=True))
        return torch.stack([lessons.loss(one) for lessons, one in zip(self.lessons, drawn, strict=True)]).sum()

    def _start_training(self) -> None:
        self.network.train()
        # A bundle's batch norms are folded away, and a few photos would give poor statistics anyway.
        for module in self.network.modules() if self.state.init and not self.recipe.live_norms else ():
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
