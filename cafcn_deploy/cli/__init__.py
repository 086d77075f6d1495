"""The `cafcn-deploy` command. Each subcommand imports what it needs only when it runs."""

import logging
import re
import sys
from itertools import pairwise
from typing import Annotated

import typer

from cafcn_deploy import __version__
from cafcn_deploy.cli import bench, build_engine, doctor, evaluate, export, run, serve, train
from cafcn_deploy.cli.terminal import NOTHING_RAN, Handler, say
from cafcn_deploy.errors import CafcnError, InputError
from cafcn_deploy.inputs.urls import redact
from cafcn_deploy.process import fast_exit, set_up_command

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("run")(run.command)
app.command("serve")(serve.command)
app.command("build-engine")(build_engine.command)
app.command("bench")(bench.command)
app.command("eval")(evaluate.command)
app.command("train")(train.command)
app.command("export")(export.command)
app.command("doctor")(doctor.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cafcn-deploy {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Mask the object that a group of photos or a camera has in common.

    Start with: cafcn-deploy run --group FOLDER
    """


def _refuse_misplaced_urls() -> None:
    """Any other error about an argument would quote it, password and all."""
    for before, argument in pairwise(sys.argv):
        option, url = argument.split("=", 1) if re.match(r"--[\w-]+=", argument) else (before, argument)
        if re.match(r"\s*[A-Za-z][\w+.-]+://.*[@/?]", url) and option not in ("--video", "--camera"):
            raise InputError(f"{redact(url)}: only --video and --camera take a URL")


def main() -> None:
    log = logging.getLogger("cafcn_deploy")
    log.addHandler(Handler())
    log.setLevel(logging.INFO)
    set_up_command()
    with fast_exit():
        try:
            _refuse_misplaced_urls()
            app(prog_name="cafcn-deploy")
        except ImportError:
            from cafcn_deploy.doctor import examine_opencv

            opencv = examine_opencv()  # the one dependency that pip leaves out, on a Jetson
            if opencv.works:
                raise
            say(f"error: {opencv.detail}; {opencv.fix}")
            sys.exit(NOTHING_RAN)
        except (CafcnError, OSError) as error:
            named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
            say(f"error: {named or error}")
            sys.exit(NOTHING_RAN)
