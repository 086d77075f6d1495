"""`cafcn-deploy eval`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.terminal import needs_extra, print_table, progress
from cafcn_deploy.files import write_whole


def command(
    data: Annotated[Path, typer.Option(help="A labelled dataset.")],
    predictions: Annotated[Path | None, typer.Option(help="Score these <group>/<stem>.png, not a model.")] = None,
    json_file: options.JsonFile = None,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Score a model or a folder of predictions at full size."""
    with needs_extra("eval"):
        from cafcn_deploy.evaluation.predictions import score_folder, score_model
        from cafcn_deploy.evaluation.scores import summarise
    from cafcn_deploy.datasets import open_dataset
    from cafcn_deploy.predictor import Predictor

    dataset, scored = open_dataset(data), []
    with ExitStack() as stack:
        if predictions:
            scores = score_folder(dataset, predictions)
        else:
            scores = score_model(dataset, stack.enter_context(Predictor(model, backend=backend, precision=precision)))
        show = stack.enter_context(progress(len(dataset.samples)))
        for one in scores:
            scored.append(one)
            show(len(scored), one.sample.group)
    figures = summarise(scored)
    print_table(list(figures), [[f"{value:.4f}" for value in figures.values()]])
    if json_file:
        write_whole(json_file, json.dumps(figures, indent=2).encode())
