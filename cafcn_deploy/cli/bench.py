"""`cafcn-deploy bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.terminal import needs_extra, print_table, printable, say
from cafcn_deploy.errors import BackendError, OutputError

if TYPE_CHECKING:
    from cafcn_deploy.bench.timings import EngineTimings


def command(
    json_file: options.JsonFile = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the figures in this PNG (needs the eval extra).")] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="How long each figure is sampled for.")] = 0.5,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Time every back end and precision that works on this machine."""
    if plot:
        with needs_extra("eval"):
            from cafcn_deploy.bench.plot import plot as draw
    import msgspec

    from cafcn_deploy.bench import bench, describe_hardware
    from cafcn_deploy.bench.timings import EngineTimings
    from cafcn_deploy.bundle import open_bundle
    from cafcn_deploy.engine.record import EngineOptions
    from cafcn_deploy.files import write_report
    from cafcn_deploy.inputs.folders import PHOTO_SUFFIXES

    for path in filter(None, (json_file, plot)):
        if not path.parent.is_dir():
            raise OutputError(f"{path.parent}: no such folder")
    if json_file and json_file.suffix.lower() in PHOTO_SUFFIXES:
        raise OutputError(f"{json_file}: --json must not name a photo")
    bundle, hardware = open_bundle(model), describe_hardware()
    title = f"{bundle.manifest.name} on {hardware['processor']}, {hardware['cores']} cores, GPU: {hardware['GPU']}"
    say("Building and checking the engines.")
    rows, skipped = [], []
    for outcome in bench(bundle, EngineOptions(backend, precision), seconds):
        if isinstance(outcome, EngineTimings):
            rows.append(outcome)
            say(f"{outcome.variant}: timed")
        else:
            skipped.append(outcome)
            say(f"{outcome.variant}: left out: {outcome.reason}")
    if not rows:
        raise BackendError("no engine could be timed")
    print(printable(title))
    _print_tables(rows)
    if json_file:
        report = {"model": bundle.manifest.name, "hardware": hardware, "engines": rows, "left_out": skipped}
        write_report(json_file, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if plot:
        write_report(plot, draw(rows, title))


def _print_tables(rows: "list[EngineTimings]") -> None:
    def table(header: list[str], lines: list[tuple[object, ...]]) -> None:
        print()
        print_table(["engine", *header], [[_cell(value) for value in line] for line in lines])

    table(
        ["batch", "p50 ms", "p90 ms", "p99 ms"],
        [(row.variant, one.batch, one.p50_ms, one.p90_ms, one.p99_ms) for row in rows for one in row.latency],
    )
    table(
        ["group", "photos/s", "W", "J/photo"],
        [
            (row.variant, one.group, one.pictures_per_second, one.watts, one.joules_per_picture)
            for row in rows
            for one in row.throughput
        ],
    )
    table([f"{stage} ms" for stage in rows[0].stages_ms], [(row.variant, *row.stages_ms.values()) for row in rows])
    table(
        ["cold start s", "peak MB", "difference from FP32"],
        [(row.variant, row.cold_start_s, row.peak_memory_mb, row.difference_from_fp32) for row in rows],
    )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return "-" if value is None else str(value)
