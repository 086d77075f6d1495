"""The back ends, by name. Each is imported only when it is used."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from cafcn_deploy.errors import BackendError, install_hint

if TYPE_CHECKING:
    from cafcn_deploy.backends.base import Runtime


class _Entry(NamedTuple):
    module: str
    needs: str
    """The package whose presence makes `auto` try it."""
    extra: str | None


RUNTIMES = {
    "openvino": _Entry("cafcn_deploy.backends.openvino", "openvino", None),
    "onnxruntime": _Entry("cafcn_deploy.backends.onnxruntime", "onnxruntime", None),
}


def installed() -> list[str]:
    """The back ends that `auto` tries."""
    return [name for name, entry in RUNTIMES.items() if find_spec(entry.needs)]


def runtime(name: str) -> "Runtime":
    if name not in RUNTIMES:
        raise BackendError(f"no back end is called {name!r}; there are {', '.join(RUNTIMES)}")
    try:
        return cast("Runtime", import_module(RUNTIMES[name].module))
    except ImportError as error:
        raise BackendError(f"{name} cannot be imported ({error}); {install_hint(RUNTIMES[name].extra)}") from error
