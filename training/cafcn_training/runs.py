"""A training run on disk, and networks rebuilt from runs and bundles. docs/bundle.md gives the formats."""

from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from cafcn_deploy.bundle import SHIPPED, open_bundle
from cafcn_deploy.bundle.manifest import RECIPE, WEIGHTS
from cafcn_deploy.errors import BundleError, InputError
from cafcn_deploy.files import write_whole
from cafcn_training.models import Network, build_network
from cafcn_training.models.icnet import Icnet
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.recipe import EdgeSpec, Episodes, IcnetSpec, LargeSpec, NetworkSpec, Recipe

FORMAT = 2
CHECKPOINT = "checkpoint.safetensors"
CALIBRATION = "calibration.safetensors"
DESCRIPTORS = "descriptors.npy"
LOG = "log.jsonl"


class State(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    recipe: Recipe
    init: str | None
    data: str
    """A digest of the photos' names, since a resume is exact only on the same data."""
    labels: str | None = None
    """A digest of the masks' files. Format 1 has none."""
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
        # The others are copied too, since a product rounds differently where memory is not aligned.
        like = parameter if value.shape == parameter.shape else value
        moments.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(value)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})


def load_network(model: str | Path) -> tuple[Network, Recipe]:
    """Rebuild the network of a run, a bundle or a shipped model, ready for inference."""
    recipe = stored_recipe(model)
    state = _section(Path(model), "network") if _is_run(model) else load_file(open_bundle(model).verified(WEIGHTS))
    network = build_network(recipe.network, pretrained=False)
    network.load_stored_state(state)
    return network.eval(), recipe


def new_network(spec: NetworkSpec) -> Network:
    """A network to start training from, with its pretrained parts in place."""
    network = build_network(spec, pretrained=True)
    if isinstance(network, Icnet) and isinstance(spec, IcnetSpec):
        network.saliency.adopt(load_network(spec.saliency_from)[0])
    return network


def continued_network(model: str | Path, spec: NetworkSpec) -> Network:
    """A model's network, to train on, at the size of `spec` and with the optional parts that it adds."""
    network, recipe = load_network(model)
    if _bare(stored := recipe.network) != _bare(spec):
        raise InputError(f"{model}: its network is not the one in the recipe's [network] table")
    if isinstance(spec, EdgeSpec | LargeSpec) and spec.input_size != network.input_size:
        weights = network.stored_state()
        network = build_network(msgspec.structs.replace(stored, input_size=spec.input_size), pretrained=False)
        network.load_stored_state(weights)
    if isinstance(spec, EdgeSpec | LargeSpec) and isinstance(network, SimilarityNetwork):
        network.add_parts(spec)
    return network.eval()


def _bare(spec: NetworkSpec) -> NetworkSpec:
    """Without what may change as a model trains on."""
    if isinstance(spec, EdgeSpec | LargeSpec):
        return msgspec.structs.replace(spec, input_size=0, voter=False, matcher=False)
    return spec


def with_parts_kept(recipe: Recipe, continued: str | Path | None) -> Recipe:
    """A model that is continued keeps its voter and its matcher. One without a matcher has no use for episodes."""
    spec, earlier = recipe.network, stored_recipe(continued).network if continued else None
    if isinstance(spec, EdgeSpec | LargeSpec) and isinstance(earlier, EdgeSpec | LargeSpec):
        spec = msgspec.structs.replace(spec, voter=spec.voter or earlier.voter, matcher=spec.matcher or earlier.matcher)
    if isinstance(spec, EdgeSpec | LargeSpec) and spec.matcher:
        # A matcher that was not taught along with its encoder would be lost.
        untaught = recipe.trains != "head" and recipe.episodes == Episodes()
        return msgspec.structs.replace(recipe, network=spec, episodes=Episodes(1, 1) if untaught else recipe.episodes)
    if recipe.trains == "matcher":
        raise InputError('trains = "matcher" needs matcher = true under [network]')
    return msgspec.structs.replace(recipe, network=spec, episodes=Episodes())


def recipe_to_resume(given: Recipe, run: Path) -> Recipe:
    """A run goes on with the settings that it began with, though a later release has tuned its built-in recipe."""
    stored = read_state(run).recipe if _is_run(run) else given
    return stored if (_bare(stored.network), stored.trains) == (_bare(given.network), given.trains) else given


def stored_recipe(model: str | Path) -> Recipe:
    if _is_run(model):
        return read_state(Path(model)).recipe
    try:
        return msgspec.json.decode(open_bundle(model).read(RECIPE), type=Recipe)
    except msgspec.DecodeError as error:
        raise BundleError(f"{model}: this version cannot rebuild its network ({error})") from error


def with_saliency_recorded(recipe: Recipe, continued: str | Path | None) -> Recipe:
    """Write the network of ICNet's saliency model into the recipe. A model that is continued keeps its own."""
    if not isinstance(spec := recipe.network, IcnetSpec):
        return recipe
    earlier = stored_recipe(continued).network if continued else None
    saliency = earlier.saliency if isinstance(earlier, IcnetSpec) else stored_recipe(spec.saliency_from).network
    if not isinstance(saliency, EdgeSpec):
        raise InputError(f'{spec.saliency_from}: saliency_from must name a model of kind "edge"')
    return msgspec.structs.replace(recipe, network=msgspec.structs.replace(spec, saliency=saliency))


def _is_run(model: str | Path) -> bool:
    return model not in SHIPPED and Path(model, CHECKPOINT).is_file()


def _section(run: Path, name: str) -> dict[str, torch.Tensor]:
    tensors = load_file(run / CHECKPOINT)
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
