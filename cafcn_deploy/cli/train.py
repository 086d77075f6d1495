"""`cafcn-deploy train`."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli.terminal import needs_extra, progress, say


def command(
    recipe: Annotated[str, typer.Argument(help="A built-in recipe, such as edge or edge-matcher, or a TOML file.")],
    data: Annotated[list[Path], typer.Option(metavar="DATASET...", help="One or more labelled datasets.")],
    out: Annotated[Path, typer.Option(help="The run's folder. If it holds this run already, training resumes.")],
    more_data: Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")] = None,
    max_steps: Annotated[int | None, typer.Option(min=0, help="Stop after this step, to resume later.")] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="Fit the rest of the schedule into this time.")] = None,
    init: Annotated[str | None, typer.Option(help="Fine-tune this model: edge, large, a bundle or a run.")] = None,
) -> None:
    """Train or fine-tune a model, on a GPU if there is one."""
    with needs_extra("train"):
        from cafcn_training.recipe import built_in_recipes, read_recipe
        from cafcn_training.runs import recipe_to_resume
        from cafcn_training.train.loop import has_gpu, train

    chosen = read_recipe(recipe, fine_tune=init is not None, on_cpu=not has_gpu())
    if recipe in built_in_recipes():
        chosen = recipe_to_resume(chosen, out)
    length = (
        f"for {minutes:g} minutes" if minutes is not None else f"to step {min(chosen.steps, max_steps or chosen.steps)}"
    )
    say(f"Training {out.resolve().name} {length}, on the {'GPU' if has_gpu() else 'CPU'}.")
    steps = []
    with progress(1) as show:
        show(0, "reading the photos")
        for state in train(chosen, [*data, *(more_data or ())], out, init, max_steps, minutes):
            if not state.figures:
                show(state.done, "labelling boxes with SAM 2.1")
                continue
            steps.append(state.step)
            line = f"step {state.step}: " + ", ".join(f"{name} {value}" for name, value in state.figures.items())
            show(state.done, line)
            if len(state.figures) > 1:
                say(line)
    done = f"Trained to step {steps[-1]}." if steps else "No steps were left to take, so nothing changed."
    say(f"{done} The run is in {out}. Next: cafcn-deploy export {out} --out BUNDLE")
