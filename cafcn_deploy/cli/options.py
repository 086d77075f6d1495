"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy import choices

Model = Annotated[str, typer.Option(help="edge, large, or a folder from `export` or `build-engine --out`.")]
Backend = Annotated[choices.BackendName, typer.Option(help="The runtime. auto takes the fastest that passes.")]
Precision = Annotated[choices.Precision, typer.Option(help="auto takes the fastest that agrees with FP32.")]
Refine = Annotated[bool, typer.Option("--refine", help="Redraw outlines at a higher resolution, and tidy the masks.")]
MinScore = Annotated[float, typer.Option(help="The score below which an object is absent.")]
Threshold = Annotated[float, typer.Option(help="The probability above which a pixel is in `area` and `box`.")]
Bank = Annotated[int | None, typer.Option(help="The most references a picture is compared with.")]
Threads = Annotated[int | None, typer.Option(help="Worker threads. [default: the usable cores, up to 16]")]
Reference = Annotated[
    list[Path] | None, typer.Option(help="A photo or a folder of an object to find. Repeat it for several objects.")
]
Token = Annotated[
    str | None,
    typer.Option(envvar="CAFCN_TOKEN", help="The secret that clients send. [default: made up, unless on loopback]"),
]
JsonFile = Annotated[Path | None, typer.Option("--json", help="Also write the figures to this file.")]
