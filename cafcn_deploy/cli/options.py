"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy import choices

Model = Annotated[str, typer.Option(help="edge, large, or a folder from `export` or `build-engine --out`.")]
Backend = Annotated[choices.BackendName, typer.Option(help="The runtime. auto takes the fastest that passes.")]
Precision = Annotated[choices.Precision, typer.Option(help="auto takes the fastest that agrees with FP32.")]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Also write the figures to this file.")]
