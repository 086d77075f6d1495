"""`cafcn-deploy eval`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.terminal import needs_extra, print_table, printable, progress, say
from cafcn_deploy.errors import InputError, OutputError
from cafcn_deploy.files import write_report

if TYPE_CHECKING:
    from cafcn_deploy.datasets.videos import LabelledVideo
    from cafcn_deploy.evaluation.scores import Scored
    from cafcn_deploy.predictor import Predictor


def command(
    data: Annotated[Path, typer.Option(help="A labelled dataset.")],
    predictions: Annotated[
        list[Path] | None, typer.Option(help="Score these <group>/<stem>.png, not a model. May repeat.")
    ] = None,
    protocol: Annotated[
        Literal["group", "paper"], typer.Option(help="Whole groups, or as CA-FCN's paper: fives on iCoseg, else pairs.")
    ] = "group",
    references: Annotated[
        int | None, typer.Option(min=0, help="Compare each photo with only this many others, or references.")
    ] = None,
    refine: options.Refine = False,
    per_group: Annotated[bool, typer.Option("--per-group", help="Print each group's scores too.")] = False,
    plots: Annotated[Path | None, typer.Option(help="Draw pr.png, roc.png and f.png in this folder.")] = None,
    json_file: options.JsonFile = None,
    model: Annotated[list[str] | None, typer.Option(help="edge (the default), large, or a folder. May repeat.")] = None,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Score models or folders of predictions at full size, side by side."""
    with needs_extra("eval"):
        from cafcn_deploy.evaluation.predictions import require_predictions, score_folder, score_model
        from cafcn_deploy.evaluation.protocols import plan
        from cafcn_deploy.evaluation.scores import mean_curves

        if plots:
            from cafcn_deploy.evaluation.plots import PLOTS, draw
    from cafcn_deploy.bundle import open_bundle
    from cafcn_deploy.bundle.manifest import ENGINE_FOLDER, MANIFEST
    from cafcn_deploy.datasets import open_dataset, without_boxes
    from cafcn_deploy.datasets.videos import open_videos
    from cafcn_deploy.predictor import Predictor

    folders, models = predictions or [], model or ([] if predictions else ["edge"])
    if references is not None and protocol == "paper":
        raise InputError("--protocol paper sets the number of references itself; leave out --references")
    if not models and (refine or references is not None):
        raise InputError("--refine and --references change how a model predicts, so they need --model")
    inputs: list[Path] = []
    engines: dict[str, str] = {}
    for bundle in map(open_bundle, models):
        inputs += [bundle.folder / name for name in (MANIFEST, *bundle.manifest.files)]
        inputs += bundle.folder.glob(f"{ENGINE_FOLDER}/**/*")

    def open_predictor(name: str) -> Predictor:
        predictor = Predictor(name, backend=backend, precision=precision, refine=refine)
        engines[name] = str(predictor.engine.record.variant)
        say(f"Scoring {name} with {engines[name]}.")
        return predictor

    if videos := open_videos(data):
        if folders or plots or references is not None or protocol == "paper":
            raise InputError(f"{data}: videos take none of --predictions, --plots, --references and --protocol")
        _prepare_outputs([json_file] if json_file else [], inputs + [path for one in videos for path in one.files])
        _print({name: _follow(videos, open_predictor(name)) for name in models}, engines, per_group, json_file)
        return
    dataset = without_boxes(open_dataset(data))
    photo_sets = plan(dataset, protocol == "paper", references)
    samples = [sample for photo_set in photo_sets for sample in photo_set.scored]
    inputs += [path for sample in dataset.samples for path in (sample.photo, sample.mask_file) if path]
    inputs += dataset.references.glob("*/*") if dataset.references else []
    inputs += [path for folder in folders for path in require_predictions(samples, folder)]
    plot_files = [plots / name for name in PLOTS] if plots else []
    _prepare_outputs([*plot_files, *([json_file] if json_file else [])], inputs)

    results = {}
    for name in models:
        with open_predictor(name) as predictor:
            results[name] = _collect(score_model(photo_sets, predictor), len(samples))
    for folder in folders:
        results[f"{folder}/" if str(folder) in models else str(folder)] = _collect(
            score_folder(samples, folder), len(samples)
        )
    _print({name: _summary(scored) for name, scored in results.items()}, engines, per_group, json_file)
    for path in plot_files:
        write_report(path, draw(path.name, {printable(name): mean_curves(one) for name, one in results.items()}))


def _prepare_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Before the work, so that a wrong path costs nothing."""
    existing = [path for path in outputs if path.exists()]
    for path in existing:
        if path.is_dir():
            raise OutputError(f"{path}: a folder, where a file is to be written")
        if any(source.exists() and source.samefile(path) for source in inputs):
            raise OutputError(f"{path}: one of the inputs, which writing there would replace")
    for path in outputs:
        path.parent.mkdir(parents=True, exist_ok=True)


def _collect(scores: Iterator["Scored"], total: int) -> list["Scored"]:
    scored = []
    with progress(total) as show:
        for one in scores:
            scored.append(one)
            show(len(scored), one.sample.group)
    return scored


def _summary(scored: list["Scored"]) -> dict[str, Any]:
    from cafcn_deploy.evaluation.scores import summarise, summarise_groups

    return {**summarise(scored), "photos": len(scored), "groups": summarise_groups(scored)}


def _follow(videos: Sequence["LabelledVideo"], predictor: "Predictor") -> dict[str, Any]:
    from cafcn_deploy.evaluation.following import score_video, summarise_tracks

    tracks = []
    with predictor, progress(len(videos)) as show:
        for done, video in enumerate(videos):
            show(done, video.name)
            tracks += score_video(video, predictor)
    groups = {track.name: summarise_tracks([track]) for track in tracks}
    return {**summarise_tracks(tracks), "videos": len(videos), "groups": groups}


def _print(
    records: dict[str, dict[str, Any]], engines: dict[str, str], per_group: bool, json_file: Path | None
) -> None:
    for name, engine in engines.items():
        records[name]["engine"] = engine
    first = next(iter(records.values()))
    measures = [key for key, value in first.items() if isinstance(value, float)]
    if per_group:
        shown = [key for key in ("s_measure", "max_f", "mae", "iou", "swap_iou", "f", "found", "gone") if key in first]
        rows = [
            [group, name, *(f"{own['groups'][group][key]:.4f}" if key in own["groups"][group] else "" for key in shown)]
            for group in first["groups"]
            for name, own in records.items()
        ]
        print_table(["group", "model", *shown], rows)
    print_table(["measure", *records], [[key, *(f"{own[key]:.4f}" for own in records.values())] for key in measures])
    if json_file:
        document = first | ({"compared": records} if len(records) > 1 else {})
        write_report(json_file, json.dumps(document, indent=2).encode())
