"""A recipe: the network to build, and how to train it. docs/training.md lists the keys."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from cafcn_deploy.errors import InputError

BUILT_IN = Path(__file__).parent / "recipes"

Count = Annotated[int, msgspec.Meta(gt=0)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Rate = Annotated[float, msgspec.Meta(ge=0)]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class EdgeSpec(Table, frozen=True, tag_field="kind", tag="edge"):
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    input_size: Annotated[int, msgspec.Meta(ge=64, multiple_of=32)] = 256
    width: Annotated[int, msgspec.Meta(gt=0, multiple_of=16)] = 192
    deep_blocks: int = 3
    context_blocks: int = 2
    voter: bool = False
    matcher: bool = False


class LargeSpec(Table, frozen=True, tag_field="kind", tag="large"):
    detail_backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    input_size: Annotated[int, msgspec.Meta(ge=64, multiple_of=32)] = 256
    width: Annotated[int, msgspec.Meta(gt=0, multiple_of=16)] = 192
    context_blocks: int = 2
    voter: bool = False
    matcher: bool = False


class CafcnSpec(Table, frozen=True, tag_field="kind", tag="cafcn"):
    co_attention: bool = True
    merging: bool = True
    batch_norm: bool = False
    """Normalise conv 1 to 6 while training. `export` folds it away, which leaves the paper's layers."""
    local_start: bool = False
    """Start the 7×7 layers at their centres, and co-attention as what a position and its matches do not share."""
    narrowing: Literal[1, 2, 4, 8] = 1
    """Divides every layer's channels. Above 1, VGG16 starts from random weights."""


class IcnetSpec(Table, frozen=True, tag_field="kind", tag="icnet"):
    saliency_from: str = "edge"
    """The model whose frozen saliency head gives the single-image maps."""
    saliency: EdgeSpec | None = None
    """That model's network. `train` records it, so that a run or a bundle opens without that model."""
    cross_entropy: Rate = 0
    """The weight of a term beside the paper's IoU loss, which alone can stall at a high rate."""
    head_spread: Rate = 0.01
    """The deviation of the mask heads' first weights. A short training cannot grow them from the paper's."""


NetworkSpec = EdgeSpec | LargeSpec | CafcnSpec | IcnetSpec


class Batches(Table, frozen=True):
    groups: Count = 2
    """Groups in one step, in each process."""
    group_size: Annotated[int, msgspec.Meta(ge=2)] = 8
    grouping: Literal["folder", "lookalike", "gist"] = "folder"
    augment: Literal["flip", "composite"] = "composite"
    held_out: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.08
    described_by: str | None = None
    """The model that tells lookalikes, in place of the teacher."""
    clutter: Share = 0
    """The share of groups that are a class of a dataset with instances, such as COCO, drawn evenly."""
    scenes: Share = 0
    """The share that are such photos of much the same scene, whose object the teacher chooses."""
    cached: bool = False
    """Show those photos only whole or mirrored, so that a frozen trunk's features can be kept."""


class Episodes(Table, frozen=True):
    """The matcher's lessons in one step, in each process."""

    clips: Annotated[int, msgspec.Meta(ge=0)] = 0
    searches: Annotated[int, msgspec.Meta(ge=0)] = 0
    close_ups: Annotated[int, msgspec.Meta(ge=0)] = 0


class Optimiser(Table, frozen=True):
    name: Literal["adamw", "adam", "sgd", "soap"] = "adamw"
    rate: Rate = 1e-3
    backbone_rate: Rate = 1e-3
    wide_rate: Rate | None = None
    """For the 7×7 layers of `cafcn`, which at the usual rate soon mix all its positions."""
    weight_decay: Rate = 0.05
    momentum: Share = 0.9
    schedule: Literal["cosine", "constant", "tenths"] = "cosine"
    tenth_every_epochs: Count = 50
    clip: Rate = 0
    """The largest gradient norm, or 0 for no limit."""


class Recipe(Table, frozen=True):
    name: str
    network: NetworkSpec
    steps: Count
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    validate_every: Count = 500
    teacher: str | None = None
    """A model that says what stands out in clutter. An `edge` that trains whole also imitates it."""
    licence: str = "The terms of the training data apply."
    trains: Literal["all", "head", "matcher"] = "all"
    """The rest is frozen. The `head` is what decodes groups."""
    live_norms: bool = False
    """Under `--init`, batch norms follow the batches again, which a long training with large batches needs."""
    compiled: bool = False
    """On one GPU, compile the step and replay it as a CUDA graph. That takes minutes to start."""
    batches: Batches = Batches()
    episodes: Episodes = Episodes()
    optimiser: Optimiser = Optimiser()


class RecipeFile(Recipe, frozen=True, kw_only=True):
    on_cpu: dict[str, object] = {}
    """Keys that replace those above on a machine without a GPU."""
    fine_tune: dict[str, object] = {}
    """Keys that replace all those when training starts from `--init`."""


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_recipe(name_or_path: str, fine_tune: bool = False, on_cpu: bool = False) -> Recipe:
    names = built_in_recipes()
    path = BUILT_IN / f"{name_or_path}.toml" if name_or_path in names else Path(name_or_path)
    if not path.is_file():
        raise InputError(f"{name_or_path}: no such recipe; give a TOML file or one of {', '.join(names)}")
    try:
        keys = msgspec.to_builtins(msgspec.toml.decode(path.read_text("utf-8-sig"), type=RecipeFile))
        for changes, wanted in [(keys.pop("on_cpu"), on_cpu), ({"teacher": None} | keys.pop("fine_tune"), fine_tune)]:
            changed = keys | {k: keys[k] | v if isinstance(v, dict) and k in keys else v for k, v in changes.items()}
            msgspec.convert(changed, Recipe)  # a misspelt key is named even in a table that is not in use
            keys = changed if wanted else keys
        return msgspec.convert(keys, Recipe)
    except (msgspec.DecodeError, UnicodeError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error
