"""`cafcn-deploy export`."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli.terminal import needs_extra, say


def command(
    run: Annotated[Path, typer.Argument(help="A folder that `train` wrote.")],
    out: Annotated[Path, typer.Option(help="The bundle's folder.")],
) -> None:
    """Turn a training run into a bundle: ONNX graphs and a manifest, checked against PyTorch."""
    with needs_extra("train"):
        from cafcn_training.export.bundle import export

    difference = export(run, out)
    size = sum(path.stat().st_size for path in out.iterdir())
    say(f"Wrote {out} ({size / 1e6:.1f} MB). Its masks differ from PyTorch's by {difference:.6f} on average.")
