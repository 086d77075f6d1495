"""`cafcn-deploy doctor`."""

import typer

from cafcn_deploy.cli.terminal import NOTHING_RAN, printable


def command() -> None:
    """Show what is installed, which back ends work, and how to fix those that do not."""
    from cafcn_deploy.doctor import OPENCV, describe_machine, examine

    # Plain lines, which survive being pasted into a shell or a bug report.
    for name, value in describe_machine().items():
        print(printable(f"{name:<27} {value}"))
    print(flush=True)
    findings = examine()
    for finding in findings:
        print(printable(f"{finding.name:<20} {'works' if finding.works else 'no':<6} {finding.detail}"))
        if finding.fix:
            print(printable(f"{'':<27} fix: {finding.fix}"))
    working = {finding.name for finding in findings if finding.works}
    if OPENCV not in working or not working & {"openvino", "onnxruntime"}:  # engines are checked against one of those
        raise typer.Exit(NOTHING_RAN)
