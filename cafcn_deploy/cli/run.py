"""`cafcn-deploy run`: its options. The work is in run_photos, run_stream and run_watch."""

from pathlib import Path
from typing import Annotated

import typer

from cafcn_deploy.cli import options
from cafcn_deploy.cli.run_settings import RunSettings, StreamSettings, parse_save, parse_size
from cafcn_deploy.errors import InputError


def command(
    group: Annotated[Path | None, typer.Option(help="A folder of photos that share an object.")] = None,
    groups: Annotated[Path | None, typer.Option(help="A folder of such folders.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video file, or an RTSP or HTTP URL. May repeat.")] = None,
    camera: Annotated[
        list[str] | None, typer.Option(help="A number, a /dev path, csi, csi:N or a GStreamer pipeline. May repeat.")
    ] = None,
    watch: Annotated[Path | None, typer.Option(help="A folder in which each new subfolder is a group.")] = None,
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
    camera_size: Annotated[str | None, typer.Option(metavar="WxH", help="The frame size to ask cameras for.")] = None,
    fps: Annotated[float | None, typer.Option(help="The most frames a second to take from each source.")] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Serve a page that shows the stream.")] = False,
    preview_host: Annotated[str | None, typer.Option(help="The page's address. [default: 127.0.0.1]")] = None,
    preview_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The page's port; 0 takes a free one. [default: 8765]")
    ] = None,
    rotate_mb: Annotated[float, typer.Option(help="The size at which a live source's results rotate.")] = 64,
    settle: Annotated[float, typer.Option(help="The seconds that a watched subfolder must stay unchanged.")] = 2,
    model: options.Model = "edge",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Mask the common object in photos or a stream.

    Exit status: 0, all done; 1, some inputs failed and the rest are written; 2, nothing could run.
    """
    streams = bool(video or camera)
    if [group is not None, groups is not None, watch is not None, streams].count(True) != 1:
        raise InputError("give one of --group, --groups, --watch, or any number of --video and --camera")
    previews = preview or preview_host is not None or preview_port is not None
    for option, given, fits, needed in [
        ("--camera-size", camera_size is not None, camera, "--camera"),
        ("--fps", fps is not None, streams, "--video or --camera"),
        ("--preview", previews, streams, "--video or --camera"),
        ("--resume", resume, not streams, "--group, --groups or --watch"),
    ]:
        if given and not fits:
            raise InputError(f"{option} needs {needed}")
    for option, value in [("--fps", fps), ("--rotate-mb", rotate_mb), ("--settle", settle)]:
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"{option} must be a number above 0, not {value:g}")
    kinds = parse_save(save or ("none" if streams else "mask"))
    settings = RunSettings(model, backend, precision, threshold, refine, bank, reference, out, kinds, stdout)
    if streams:
        size = None if camera_size is None else parse_size(camera_size)
        address = preview_host or "127.0.0.1", 8765 if preview_port is None else preview_port
        stream = StreamSettings(video or [], camera or [], size, fps, address if previews else None, rotate_mb * 1e6)
        from cafcn_deploy.cli.run_stream import run_stream

        raise typer.Exit(run_stream(stream, settings))
    if watch:
        from cafcn_deploy.cli.run_watch import run_watch

        raise typer.Exit(run_watch(watch, settle, settings, resume))
    from cafcn_deploy.cli.run_photos import one_folder, run_photos, subfolders

    if group:
        raise typer.Exit(run_photos(one_folder(group), settings, resume))
    if groups:
        raise typer.Exit(run_photos(subfolders(groups), settings, resume))
