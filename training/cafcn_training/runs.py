"""A training run on disk, and networks rebuilt from runs and bundles. docs/bundle.md gives the formats."""

from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from cafcn_deploy.bundle import SHIPPED, open_bundle
from cafcn_deploy.errors import BundleError
from cafcn_deploy.files import write_whole
from cafcn_deploy.manifest import RECIPE, WEIGHTS
from cafcn_training.models import Network, build_network
from cafcn_training.recipe import Recipe

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"
CALIBRATION = "calibration.safetensors"
LOG = "log.jsonl"


class State(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    recipe: Recipe
    init: str | None
    data: str
    """A digest of the photos' names, since a resume is exact only on the same data."""
    step: int = 0


def save_checkpoint(run: Path, state: State, network: Network, optimiser: torch.optim.Optimizer) -> None:
    """One file holds everything, so that a kill leaves the last checkpoint whole."""
    tensors = {f"network.{name}": value for name, value in network.stored_state().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{name}": value for name, value in moments.items()}
    packed = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    write_whole(run / CHECKPOINT, save(packed, {"state": msgspec.json.encode(state).decode()}))


def read_state(run: Path) -> State:
    try:
        with safe_open(run / CHECKPOINT, "pt") as file:
            keys = msgspec.json.decode((file.metadata() or {})["state"])
        if keys["format"] > FORMAT:
            raise BundleError(f"{run}: made by a newer cafcn-deploy; upgrade to open it")
        return msgspec.convert(keys, State)
    except (OSError, KeyError, SafetensorError, msgspec.DecodeError) as error:
        raise BundleError(f"{run}: not a training run, or a damaged one ({error})") from error


def restore_optimiser(run: Path, optimiser: torch.optim.Optimizer) -> None:
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in _section(run, "optimiser").items():
        index, name = key.split(".")
        # Fused optimisers need each moment laid out in memory as its parameter is.
        parameter = [p for group in optimiser.param_groups for p in group["params"]][int(index)]
        same_shape = value.shape == parameter.shape
        moments.setdefault(int(index), {})[name] = torch.empty_like(parameter).copy_(value) if same_shape else value
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})


def load_network(model: str | Path) -> tuple[Network, Recipe]:
    """Rebuild the network of a run, a bundle or a shipped model, ready for inference."""
    if model not in SHIPPED and Path(model, CHECKPOINT).is_file():
        recipe, state = read_state(Path(model)).recipe, _section(Path(model), "network")
    else:
        bundle = open_bundle(model)
        recipe = msgspec.json.decode(bundle.read(RECIPE), type=Recipe)
        state = load_file(bundle.verified(WEIGHTS))
    network = build_network(recipe.network, pretrained=False)
    network.load_stored_state(state)
    return network.eval(), recipe


def _section(run: Path, name: str) -> dict[str, torch.Tensor]:
    tensors = load_file(run / CHECKPOINT)
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
