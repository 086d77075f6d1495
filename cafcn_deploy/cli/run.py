"""`cafcn-deploy run`: its options. The work is in run_photos and run_stream."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.run_settings import RunSettings, parse_save
from cafcn_deploy.errors import InputError


def command(
    group: Annotated[Path | None, typer.Option(help="A folder of photos that share an object.")] = None,
    groups: Annotated[Path | None, typer.Option(help="A folder of such folders.")] = None,
    reference: Annotated[Path | None, typer.Option(help="Photos of the object to find; they become the group.")] = None,
    out: Annotated[Path, typer.Option(help="Where results go. An earlier run's are replaced.")] = Path("cafcn-out"),
    save: Annotated[
        str | None,
        typer.Option(help="Any of mask,overlay,cutout,sheet,attention, or none. [default: mask; none for streams]"),
    ] = None,
    refine: Annotated[bool, typer.Option("--refine", help="Fit masks to each photo's own edges.")] = False,
    threshold: Annotated[float, typer.Option(help="The probability above which a pixel is in `area` and `box`.")] = 0.5,
    bank: Annotated[int | None, typer.Option(help="The most references a picture is compared with.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the groups that the last run finished.")] = False,
    stdout: Annotated[bool, typer.Option("--stdout", help="Also print the lines of results.jsonl.")] = False,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Mask the common object in photos or a stream.

    Exit status: 0, all done; 1, some inputs failed and the rest are written; 2, nothing could run.
    """
    if (group is None) == (groups is None):
        raise InputError("give one of --group and --groups")
    settings = RunSettings(
        model, backend, precision, threshold, refine, bank, reference, out, parse_save(save or "mask"), stdout
    )
    from cafcn_deploy.cli.run_photos import one_folder, run_photos, subfolders

    if group:
        raise typer.Exit(run_photos(one_folder(group), settings, resume))
    if groups:
        raise typer.Exit(run_photos(subfolders(groups), settings, resume))
