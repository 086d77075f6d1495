"""Failures that a user can act on. The command line prints each as one line."""


class CafcnError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(CafcnError, ValueError):
    """A photo, array, folder, dataset, stream or option cannot be used."""


class BundleError(CafcnError):
    """A model is missing, damaged or in a newer format."""


class BackendError(CafcnError):
    """A runtime is missing, or cannot build or run the engine asked for."""


class OutputError(CafcnError):
    """A result cannot be written, or would overwrite a file that is not ours."""


def install_hint(extra: str | None) -> str:
    target = f"'.[{extra}]'" if extra else "."
    return f"in a clone of cafcn-deploy, run: pip install {target}"
