"""`cafcn-deploy run`: its options, and the job that they make. `run_jobs` shows how the job goes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cafcn_deploy.choices import SINKS
from cafcn_deploy.cli import options
from cafcn_deploy.errors import InputError
from cafcn_deploy.jobs.options import Output, require_positive
from cafcn_deploy.process import use_one_opencv_thread

if TYPE_CHECKING:
    from cafcn_deploy.predictor import Predictor


def command(
    group: Annotated[Path | None, typer.Option(help="A folder of photos that share an object.")] = None,
    groups: Annotated[Path | None, typer.Option(help="A folder of such folders.")] = None,
    video: Annotated[list[str] | None, typer.Option(help="A video file, or an RTSP or HTTP URL. May repeat.")] = None,
    camera: Annotated[
        list[str] | None, typer.Option(help="A number, a /dev path, csi, csi:N or a GStreamer pipeline. May repeat.")
    ] = None,
    watch: Annotated[Path | None, typer.Option(help="A folder in which each new subfolder is a group.")] = None,
    reference: options.Reference = None,
    follow: Annotated[
        list[str] | None,
        typer.Option(metavar="X,Y,W,H|MASK", help="Follow what this box or mask marks in the first frame. May repeat."),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where results go. Earlier ones move to its earlier/.")] = Path("cafcn-out"),
    save: Annotated[
        str | None, typer.Option(help=f"Any of {', '.join(SINKS)}, or none. [default: mask; none for streams]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the earlier results in --out.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the groups that the last run finished.")] = False,
    refine: options.Refine = False,
    min_score: options.MinScore = 0.5,
    threshold: options.Threshold = 0.5,
    bank: options.Bank = None,
    no_smooth: Annotated[bool, typer.Option("--no-smooth", help="Do not average a stream over time.")] = False,
    stdout: Annotated[bool, typer.Option("--stdout", help="Also print the lines of results.jsonl.")] = False,
    camera_size: Annotated[str | None, typer.Option(metavar="WxH", help="The frame size to ask cameras for.")] = None,
    fps: Annotated[float | None, typer.Option(help="The most frames a second to take from each source.")] = None,
    wait: Annotated[float, typer.Option(help="The seconds to wait for a camera that is late; inf has no limit.")] = 0,
    preview: Annotated[bool, typer.Option("--preview", help="Serve a page that shows and steers the stream.")] = False,
    preview_host: Annotated[str | None, typer.Option(help="The page's address. [default: 127.0.0.1]")] = None,
    preview_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The page's port; 0 takes a free one. [default: 8765]")
    ] = None,
    preview_token: options.Token = None,
    rotate_mb: Annotated[float, typer.Option(help="The size at which a live source's results are compressed.")] = 64,
    keep_rotated: Annotated[int | None, typer.Option(help="How many of those files to keep. [default: all]")] = None,
    settle: Annotated[float, typer.Option(help="The seconds that a watched subfolder must stay unchanged.")] = 2,
    threads: options.Threads = None,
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
        ("--follow", bool(follow), streams, "--video or --camera"),
        ("--fps", fps is not None, streams, "--video or --camera"),
        ("--no-smooth", no_smooth, streams, "--video or --camera"),
        ("--preview", previews, streams, "--video or --camera"),
        ("--wait", wait != 0, streams, "--video or --camera"),
        ("--resume", resume, not streams, "--group, --groups or --watch"),
    ]:
        if given and not fits:
            raise InputError(f"{option} needs {needed}")
    require_positive("--settle", settle)
    output = Output(out, save or None, overwrite, rotate_mb, keep_rotated)
    size = None if camera_size is None else _parse_size(camera_size)
    marks = [_parse_mark(text) for text in follow or []]

    from cafcn_deploy.cli import run_jobs
    from cafcn_deploy.jobs.targets import named_by_path

    def open_predictor() -> "Predictor":
        from cafcn_deploy.predictor import Predictor

        use_one_opencv_thread()
        return Predictor(
            model,
            backend=backend,
            precision=precision,
            threshold=threshold,
            min_score=min_score,
            refine=refine,
            bank=bank,
            threads=threads,
        )

    references, report = named_by_path(reference or []), run_jobs.Report(out, stdout)
    if streams:
        from cafcn_deploy.jobs.stream import StreamJob

        job = StreamJob(
            video or [],
            output,
            references,
            follow=marks,
            cameras=camera or [],
            camera_size=size,
            fps=fps,
            smooth=not no_smooth,
            paced=previews,
            wait=wait,
        )
        if not previews:
            raise typer.Exit(run_jobs.run_stream(job, open_predictor(), report))
        from cafcn_deploy.serve.server import Server

        port = 8765 if preview_port is None else preview_port
        with Server(preview_host or "127.0.0.1", port, preview_token, "--preview-") as server:
            raise typer.Exit(run_jobs.run_stream(job, open_predictor(), report, server))
    if watch is not None:
        from cafcn_deploy.jobs.watch import WatchJob

        watching = WatchJob(watch, output, references, settle=settle, resume=resume)
        raise typer.Exit(run_jobs.run_watch(watching, open_predictor(), report))
    from cafcn_deploy.jobs.photos import PhotoJob

    photos = PhotoJob(group or groups or "", output, references, subfolders=groups is not None, resume=resume)
    raise typer.Exit(run_jobs.run_photos(photos, open_predictor(), report))


def _parse_mark(text: str) -> tuple[int, int, int, int] | Path:
    number = r"\s*(-?[0-9]{1,7}(?:\.[0-9]*)?)\s*"
    if box := re.fullmatch(",".join([number] * 4), text):
        x, y, width, height = (round(float(value)) for value in box.groups())
        if width < 1 or height < 1:
            raise InputError(f"--follow {text}: the width and the height must be at least 1 pixel")
        return x, y, width, height
    if not Path(text).is_file():
        raise InputError(f"--follow takes X,Y,WIDTH,HEIGHT in pixels, or a mask file; {text} is neither")
    return Path(text)


def _parse_size(text: str) -> tuple[int, int]:
    size = re.fullmatch(r"([1-9][0-9]{0,4})[xX×]([1-9][0-9]{0,4})", text)
    if not size:
        raise InputError(f"--camera-size takes WIDTHxHEIGHT, such as 1280x720, not {text}")
    return int(size[1]), int(size[2])
