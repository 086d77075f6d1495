"""The package's failure, and the check that turns CUDA's status codes into it."""

from typing import Any


class KernelError(RuntimeError):
    """The kernel could not be compiled, loaded or launched."""


def checked(result: tuple[Any, ...], action: str) -> Any:
    """Return the value of a cuda-bindings call, which comes after its status."""
    status, *values = result
    if status != 0:
        raise KernelError(f"Could not {action}: {status.name}")
    return values[0] if values else None
