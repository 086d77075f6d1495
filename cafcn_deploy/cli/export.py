"""`cafcn-deploy export`."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli.terminal import needs_extra, say


def command(
    run: Annotated[Path, typer.Argument(help="A folder that `train` wrote; or edge, large or a bundle, to copy out.")],
    out: Annotated[Path, typer.Option(help="The bundle's folder.")],
) -> None:
    """Turn a training run into a bundle: ONNX graphs and a manifest, checked against PyTorch.

    Given a model instead, copy it out as ONNX files that hold their own weights. That needs no PyTorch.
    """
    from cafcn_deploy.bundle import SHIPPED, open_bundle
    from cafcn_deploy.bundle.manifest import MANIFEST

    if (run / MANIFEST).is_file() or (str(run) in SHIPPED and not (run / "checkpoint.safetensors").exists()):
        from cafcn_deploy.graphs.standalone import write_standalone

        write_standalone(open_bundle(run if (run / MANIFEST).is_file() else str(run)), out)
        say(f"Wrote {out} ({_megabytes(out):.1f} MB). Each ONNX file there runs by itself.")
        return
    with needs_extra("train"):
        from cafcn_training.export.bundle import export

    difference = export(run, out)
    say(f"Wrote {out} ({_megabytes(out):.1f} MB). Its masks differ from PyTorch's by {difference:.6f} on average.")


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6
