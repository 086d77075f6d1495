"""Runs each kind of job in a terminal: its progress, its signals, its last line and its exit status."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from cafcn_deploy.cli.interrupts import INTERRUPTED, stopping_on_signal
from cafcn_deploy.cli.status_line import status_line
from cafcn_deploy.cli.terminal import NOTHING_RAN, SOME_FAILED, progress, say
from cafcn_deploy.outputs.lines import Record, json_line
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.process import keep_until_exit, reserve_stdout

if TYPE_CHECKING:
    from cafcn_deploy.jobs.figures import Meter
    from cafcn_deploy.jobs.photos import PhotoJob
    from cafcn_deploy.jobs.stream import StreamJob
    from cafcn_deploy.jobs.watch import WatchJob
    from cafcn_deploy.serve.server import Server

PIPE_CLOSED = 141  # what a shell reports for any program whose reader has gone


class Report:
    """Prints a job's lines as they come."""

    def __init__(self, out: Path, stdout: bool) -> None:
        self.out, self._prints = out, stdout
        # A terminal shares its screen with the progress bar, which takes `sys.stdout` over.
        self._pipe = reserve_stdout() if stdout and not sys.stdout.isatty() else None

    def record(self, record: Record) -> None:
        if "error" in record:
            say(f"error: {record['error']}")
        if not self._prints:
            return
        try:
            print(json_line(record).decode(), end="", file=self._pipe, flush=True)
        except BrokenPipeError:  # as after `| head`: the job closes its files on the way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), (self._pipe or sys.stdout).fileno())
            say(f"Stopped, since standard output was closed. The results so far are in {self.out}.")
            raise typer.Exit(PIPE_CLOSED) from None


def run_photos(job: "PhotoJob", predictor: Predictor, report: Report) -> int:
    keep_until_exit(predictor)
    began = time.perf_counter()
    with ExitStack() as stack:
        bars: list[Callable[[float, str], None]] = []
        count, last_name = 0, None

        def on_record(record: Record) -> None:
            nonlocal count, last_name
            report.record(record)
            count, last_name = count + (record["name"] != last_name), record["name"]
            bars[0](count, record["name"])

        summary = job.run(predictor, on_record, lambda total: bars.append(stack.enter_context(progress(total))))
    say(
        f"{summary.done} photos in {time.perf_counter() - began:.2f} s with {describe_engine(predictor)}: "
        f"the object is in {summary.present}{_failures(summary.failed)}. Results are in {report.out}."
    )
    if not (summary.done or summary.kept):
        return NOTHING_RAN
    return SOME_FAILED if summary.failed else 0


def run_watch(job: "WatchJob", predictor: Predictor, report: Report) -> int:
    with predictor, stopping_on_signal(job.stop):
        summary = job.run(predictor, report.record)
    say(f"{summary.done} photos{_failures(summary.failed)}. Results are in {report.out}.")
    return SOME_FAILED if summary.failed else 0


def run_stream(job: "StreamJob", predictor: Predictor, report: Report, server: "Server | None" = None) -> int:
    """With a `server`, the live view is served on it."""
    with predictor, ExitStack() as stack:
        view = None
        if server:
            from cafcn_deploy.serve.live import LiveView

            view = LiveView(job, describe_engine(predictor), predictor.capacity, report.out / "references")
            stack.enter_context(server.serving(view.app, view.public, grace=2))
            say(f"Preview: {server.page_url('/')}")

        def on_start(meter: "Meter") -> None:
            stack.enter_context(stopping_on_signal(job.stop))
            stack.enter_context(status_line(lambda: str(meter.read())))

        on_frame, on_session = (view.show, view.attach) if view else (None, None)
        summary = job.run(predictor, report.record, on_frame, on_start, on_session)
    assert job.meter
    figures = job.meter.read()
    engine = describe_engine(predictor)
    say(f"{figures}. With {engine}, the object is in {summary.present}. Results are in {report.out}.")
    return INTERRUPTED if summary.interrupted else SOME_FAILED if summary.failed else 0


def describe_engine(predictor: Predictor) -> str:
    return f"{predictor.bundle.manifest.name} on {predictor.engine.record.variant}"


def _failures(count: int) -> str:
    return f", and {count} more failed" if count else ""
